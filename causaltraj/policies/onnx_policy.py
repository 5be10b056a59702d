"""Policies in ONNX files."""

import math
import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from hashlib import sha256
from typing import Any

import numpy as np

from causaltraj.core.caches import fingerprint
from causaltraj.core.checks import check_choice
from causaltraj.core.errors import InputError
from causaltraj.core.files import existing_file
from causaltraj.core.moments import Observations
from causaltraj.core.types import Array
from causaltraj.logs.observations import Keys
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.actors import Actor, Network, cumulative_probabilities
from causaltraj.policies.onnx_graph import (
    Output,
    action_output,
    kind_remedy,
    output_kind,
    read_onnx,
)
from causaltraj.policies.onnx_inputs import (
    MEMORY,
    OBSERVATION,
    START,
    Port,
    Roles,
    extra_input,
    keys_for,
    keys_to,
    observation_batch,
)
from causaltraj.policies.outputs import (
    AMOUNT_KINDS,
    KINDS,
    TANH,
    are_alike,
    check_scores,
    odds,
    top_actions,
    within_bounds,
)

DTYPE_NAMES = {"float": "float32", "double": "float64"}
FEATURES_KEY = "causaltraj.features"  # of an exported program that takes their values
ONNX_SPEC = re.compile(r"(.*\.onnx)(?::([^=]*)(?:=(.*))?)?", re.I | re.S)


class OnnxPolicy(Network):
    """`spec` is FILE, FILE:OUTPUT or FILE:OUTPUT=KIND."""

    def __init__(self, spec: re.Match[str], stochastic: bool, seed: int) -> None:
        self._file = spec[1]
        self._named = spec[2]
        self._kind = spec[3]
        graph = read_onnx(existing_file(self._file))
        self._model, facts, metadata, self._traced_sizes, self._statistics = graph
        self.scales_observations = bool(self._statistics)
        self.takes_features = FEATURES_KEY in metadata
        self._takes_batches: bool | None = None  # until it has been tried
        choice = spec[0].removeprefix(self._file).encode()
        super().__init__(spec[0], sha256(self._model + choice).hexdigest(), stochastic, seed)
        inputs, outputs = (
            [Port(n.name, DTYPE_NAMES.get(n.type[7:-1], n.type[7:-1]), n.shape) for n in nodes]
            for nodes in (self._session.get_inputs(), self._session.get_outputs())
        )
        self._inputs = {port.name: port for port in inputs}
        self._roles = Roles.of(
            inputs, outputs, {name for *_, used in facts.values() for name in used}
        )
        self.has_memory = bool(self._roles.memories)
        self._observed = [n for n, role in self._roles.of_input.items() if role == OBSERVATION]
        self._outputs = [
            Output(
                p.name,
                p.dtype.startswith("float"),
                self._width(p.shape),
                *facts[p.name],
                len(p.shape),
            )
            for p in outputs
            if p.name not in self._roles.memories.values()
        ]
        self._all_outputs = self._outputs
        if self._named:
            check_choice("ONNX output", self._named, [output.name for output in self._outputs])
            self._outputs = [output for output in self._outputs if output.name == self._named]
        if self._kind is not None:
            check_choice("kind of ONNX output", self._kind, KINDS)

    def keys_read(self, observation: Any) -> list[Keys]:
        """Of a dict's parts, those that the model takes. Empty if that is not known."""
        ports = (self._inputs[name] for name in self._observed)
        found = [keys_for(port, self._observed, observation) for port in ports]
        return found if all(found) else []

    def statistics(self, observation: Any) -> dict[Keys, Array]:
        """By keys, the means and standard deviations that the graph begins by scaling with."""
        return {
            keys_for(self._inputs[name], self._observed, observation): own
            for name, own in self._statistics.items()
            if name in self._observed
        }

    def _width(self, shape: Sequence[Any]) -> int | None:
        is_fixed = len(shape) > 1 and shape[0] == self._fixed_rows
        is_batched = is_fixed or (shape and not isinstance(shape[0], int))
        sizes = shape[1:] if is_batched else shape
        return math.prod(sizes) if shape and all(isinstance(n, int) for n in sizes) else None

    def _reading(self, space: ActionSpace | None, stochastic: bool) -> tuple[Output, str]:
        output = action_output(self._file, self._outputs, space, stochastic)
        others = self._all_outputs
        return output, self._kind or output_kind(self._file, output, others, space, stochastic)

    def doubts(self, space: ActionSpace | None) -> list[str]:
        output, kind = self._reading(space, False)
        if space is None and output.last_operation == TANH and not self._kind:
            return [
                f"{self.name} ends in a tanh, so its actions lie from -1 to 1. If the task's "
                "bounds are others, load it with action_space=env.action_space."
            ]
        if space is None or kind != "squashed" or self._kind:
            return []
        return [
            f"{self.name} ends in a tanh, as an export of SAC or TD3 does, so its actions are "
            f"stretched from -1 to 1 over {space}. Write {self._file}:{output.name}=squashed to "
            "confirm that, or =action to take them as they are."
        ]

    @cached_property
    def _session(self) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4
        try:
            return onnxruntime.InferenceSession(self._model, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise InputError(
                f"{self.name} is not a usable ONNX model ({error}). Export it again."
            ) from error

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_session"}

    def _actor(self, space: ActionSpace | None, stochastic: bool) -> Actor:
        output, kind = self._reading(space, stochastic)
        scores = kind not in AMOUNT_KINDS
        if space is not None and (
            scores if space.kind == "Box" else not scores and kind != "action"
        ):
            raise InputError(f"An output of the kind {kind} does not suit the actions {space}.")
        if stochastic and not (scores and (space is None or space.is_discrete)):
            raise InputError(
                f"Sampling from {self.name} needs logits or probs over Discrete actions. "
                "Leave out stochastic."
            )

        # The graph's own choice may differ from its top score, as where it applies a mask.
        chosen = (o for o in self._outputs if not o.is_float and not o.is_random)
        own = next((o.name for o in chosen if o.name in ("action", "actions")), None)

        remedy = f" If the output is the action itself, write {self._file}:=action."

        def scored(observations: Sequence[Any], contexts: Any) -> tuple[Array, Array]:
            names = [output.name, *[own] * (not stochastic and own is not None)]
            values, *chosen = self._run(names, observations, contexts)
            values = values.reshape(len(observations), -1)
            check_scores(self.name, values, space, remedy)
            if stochastic:
                return cumulative_probabilities(odds(values, kind)), values
            spec = f"{self._file}:{output.name}"
            top = chosen[0] if chosen else top_actions(values, space, kind, spec, kind_remedy(spec))
            return top, values

        def outputs(observations: Sequence[Any], contexts: Any) -> Array:
            if scores:
                return scored(observations, contexts)[0]
            return within_bounds(self._run([output.name], observations, contexts)[0], space, kind)

        first = space.low[0] if space is not None and space.is_discrete else 0
        pure = not (output.is_random or self._roles.needs_context)
        shown = scored if scores else None
        return Actor(outputs, pure, True, stochastic, first, identify=self._identify, scored=shown)

    def _identify(self, observation: Any) -> Hashable:
        """Only what the model reads tells two observations apart."""
        if not isinstance(observation, dict):
            return fingerprint(observation)
        if not observation.keys() >= set(self._observed):  # It reads a key of another name.
            return fingerprint(observation)
        return tuple(map(fingerprint, map(observation.get, self._inputs)))

    def _run(self, names: Sequence[Any], observations: Sequence[Any], contexts: Any) -> list[Array]:
        """Each of these outputs, with a row for each observation."""
        observations = Observations.of(observations)
        first = observations[0]
        given = [
            n
            for n in self._inputs
            if n in self._observed or (isinstance(first, Mapping) and keys_to(n, first))
        ]
        if len(given) == len(self._inputs) and not _is_ragged(observations):
            ports = self._inputs.items()
            feed = {n: observation_batch(self.name, port, given, observations) for n, port in ports}
            if self._takes_batches is None:
                self._takes_batches = self._keeps_rows_apart(names, feed)
            if self._takes_batches:
                return self._run_batch(names, feed)
        contexts = contexts or [None] * len(observations)
        rows = map(partial(self._run_one, names, given), observations, contexts)
        return list(map(np.array, zip(*rows, strict=True)))

    def _run_batch(self, names: Sequence[str], feed: Mapping[str, Array]) -> list[Array]:
        count = len(next(iter(feed.values())))
        # A lone row takes another kernel, whose last bits differ.
        size = self._fixed_rows or max(count, 2)
        if size == count:
            return self._outputs_for(names, feed)
        rows = np.arange(-(-count // size) * size).clip(max=count - 1).reshape(-1, size)
        parts = (self._outputs_for(names, {n: b[own] for n, b in feed.items()}) for own in rows)
        return [np.concatenate(values)[:count] for values in zip(*parts, strict=True)]

    def _keeps_rows_apart(self, names: Sequence[str], feed: Mapping[str, Array]) -> bool:
        """An export may declare a free batch size, and still hold the 1 that it was traced with."""
        if self._fixed_rows or any(len(self._inputs[n].shape) < b.ndim for n, b in feed.items()):
            return self._fixed_rows > 1 and all(
                len(self._inputs[name].shape) == batch.ndim for name, batch in feed.items()
            )
        first = {name: batch[:1] for name, batch in feed.items()}
        three = {
            name: np.concatenate([row, np.zeros_like(row), row]) for name, row in first.items()
        }
        try:
            among_others = self._outputs_for(names, three)
        except InputError:
            return self._finds_traced_size(names, first)
        if any(values.shape[:1] != (3,) for values in among_others):
            return False
        is_random = any(output.is_random for output in self._outputs if output.name in names)
        with suppress(InputError):  # It may need more rows than one.
            pairs = zip(self._outputs_for(names, first), among_others, strict=True)
            return all(are_alike(alone, rows[2], is_random) for alone, rows in pairs)
        return True

    def _finds_traced_size(self, names: Sequence[str], row: Mapping[str, Array]) -> bool:
        for size in (1, *self._traced_sizes):
            with suppress(InputError):
                self._outputs_for(names, {name: own.repeat(size, 0) for name, own in row.items()})
                self._fixed_rows = size
                break
        return self._fixed_rows > 1

    def _run_one(
        self, names: Sequence[str], given: Sequence[str], observation: Any, context: Any
    ) -> list[Array]:
        """Alone, since a memory's batch axis can be anywhere, or be fixed at 1."""
        feed = {}
        size = 1
        for name, port in self._inputs.items():
            if name in given:
                batch = observation_batch(self.name, port, given, [observation])
                is_unbatched = len(port.shape) < batch.ndim
                size = 1 if is_unbatched else self._fixed_rows or 1
                feed[name] = batch[0] if is_unbatched else batch.repeat(size, 0)
            else:
                feed[name] = extra_input(port, self._roles.of_input[name], observation, context)
        memories = self._roles.memories
        found = self._outputs_for([*names, *memories.values()], feed)
        if context is not None and {MEMORY, START} & set(self._roles.of_input.values()):
            context.memory.update(zip(memories, found[len(names) :], strict=True), **{START: False})
        return [own[0] if own.shape[:1] in ((1,), (size,)) else own for own in found[: len(names)]]

    def _outputs_for(self, names: Sequence[str], feed: Mapping[str, Array]) -> list[Array]:
        try:
            return list(self._session.run(names, feed))
        except Exception as error:
            raise InputError(
                f"{self.name} does not fit the observations, or holds a batch size that it does "
                f"not declare: {error}"
            ) from error

    @cached_property
    def _fixed_rows(self) -> int:
        """The batch size, if the observation's input declares one."""
        shape = self._inputs[self._observed[0]].shape if self._observed else ()
        return shape[0] if len(shape) > 1 and isinstance(shape[0], int) else 0


def _is_ragged(observations: Observations) -> bool:
    """Do their sizes differ, as where a model takes any number of things?"""
    if observations.whole is not None:
        return False
    first = observations[0]
    if isinstance(first, dict):
        return any(_is_ragged(observations.part(name)) for name in first)
    is_sized = first.ndim > 0 if isinstance(first, np.ndarray) else isinstance(first, tuple | list)
    return is_sized and len(set(map(len, observations))) > 1
