"""Policies in ONNX files."""

import math
import re
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from hashlib import sha256
from typing import Any

import numpy as np

from causaltraj.core.caches import fingerprint
from causaltraj.core.checks import check_choice
from causaltraj.core.errors import InputError
from causaltraj.core.files import existing_file
from causaltraj.core.types import Array
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.actors import Actor, Network, cumulative_probabilities
from causaltraj.policies.onnx_graph import (
    KINDS,
    Output,
    action_output,
    n_scores,
    output_kind,
    read_onnx,
)

DTYPE_NAMES = {"float": "float32", "double": "float64"}
ONNX_SPEC = re.compile(r"(.*\.onnx)(?::([^=]*)(?:=(.*))?)?", re.I | re.S)


class OnnxPolicy(Network):
    """`spec` is FILE, FILE:OUTPUT or FILE:OUTPUT=KIND."""

    def __init__(self, spec: re.Match[str], stochastic: bool, seed: int) -> None:
        self._file = spec[1]
        self._named = spec[2]
        self._kind = spec[3]
        self._model, facts = read_onnx(existing_file(self._file))
        choice = spec[0].removeprefix(self._file).encode()
        super().__init__(spec[0], sha256(self._model + choice).hexdigest(), stochastic, seed)
        self._inputs = {
            node.name: (DTYPE_NAMES.get(node.type[7:-1], node.type[7:-1]), node.shape)
            for node in self._session.get_inputs()
        }
        self._only_input = next(iter(self._inputs)) if len(self._inputs) == 1 else None
        self._outputs = [
            Output(
                node.name,
                node.type[7:].startswith(("float", "double")),
                self._width(node.shape),
                *facts[node.name],
            )
            for node in self._session.get_outputs()
        ]
        if self._named:
            check_choice("ONNX output", self._named, facts)
            self._outputs = [output for output in self._outputs if output.name == self._named]
        if self._kind is not None:
            check_choice("kind of ONNX output", self._kind, KINDS)

    def _width(self, shape: Sequence[Any]) -> int | None:
        sizes = shape[1:] if self._batches else shape
        return math.prod(sizes) if shape and all(isinstance(n, int) for n in sizes) else None

    def _reading(self, space: ActionSpace | None, stochastic: bool) -> tuple[Output, str]:
        output = action_output(self._file, self._outputs, space, stochastic)
        return output, self._kind or output_kind(output, space)

    def doubts(self, space: ActionSpace) -> list[str]:
        output, kind = self._reading(space, False)
        if kind != "squashed" or self._kind:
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
        scores = kind not in ("action", "squashed")
        if space is not None and (scores if space.kind == "Box" else kind == "squashed"):
            raise InputError(f"An output of the kind {kind} does not suit the actions {space}.")
        if stochastic and not (scores and (space is None or space.is_discrete)):
            raise InputError(
                f"Sampling from {self.name} needs logits or probs over Discrete actions. "
                "Leave out stochastic."
            )

        # The graph's own choice may differ from its top score, as where it applies a mask.
        chosen = (o for o in self._outputs if not o.is_float and not o.is_random)
        own = next((o.name for o in chosen if o.name in ("action", "actions")), None)

        def scored(observations: Sequence[Any], contexts: Any) -> tuple[Sequence[Any], Array]:
            values = self._run(output.name, observations).reshape(len(observations), -1)
            self._check_scores(values, space)
            if not stochastic and own is not None:
                return list(self._run(own, observations)), values
            if not stochastic:
                return self._top_actions(values, space, kind), values
            return cumulative_probabilities(_odds(values, kind)), values

        def outputs(observations: Sequence[Any], contexts: Any) -> Sequence[Any]:
            if scores:
                return scored(observations, contexts)[0]
            return list(_within_bounds(self._run(output.name, observations), space, kind))

        first = space.low[0] if space is not None and space.is_discrete else 0
        pure = not output.is_random
        shown = scored if scores else None
        return Actor(outputs, pure, True, stochastic, first, identify=self._identify, scored=shown)

    def _identify(self, observation: Any) -> Hashable:
        """Only what the model reads tells two observations apart."""
        if not isinstance(observation, dict):
            return fingerprint(observation)
        if self._only_input:
            return fingerprint(observation.get(self._only_input))
        return tuple(map(fingerprint, map(observation.get, self._inputs)))

    def _run(self, output: str, observations: Sequence[Any]) -> Array:
        feed = {name: self._batch(name, observations) for name in self._inputs}
        try:
            if all(len(batch) == len(observations) for batch in feed.values()) and self._batches:
                # A lone row takes another kernel, whose last bits differ from a batch's.
                if len(observations) == 1:
                    feed = {name: batch.repeat(2, axis=0) for name, batch in feed.items()}
                return self._session.run([output], feed)[0][: len(observations)]
            rows = (self._row(feed, index) for index in range(len(observations)))
            return np.array([self._session.run([output], row)[0] for row in rows])
        except Exception as error:
            raise InputError(f"{self.name} does not fit the observations: {error}") from error

    @cached_property
    def _batches(self) -> bool:
        return all(shape and not isinstance(shape[0], int) for _, shape in self._inputs.values())

    def _row(self, feed: Mapping[str, Array], index: int) -> dict[str, Array]:
        """One observation for a model whose batch size is fixed at 1, or that has no batch axis."""
        return {
            name: feed[name][index : index + 1].reshape(feed[name].shape[1:])
            if len(shape) < feed[name].ndim
            else feed[name][index : index + 1]
            for name, (_, shape) in self._inputs.items()
        }

    def _batch(self, name: str, observations: Sequence[Any]) -> Array:
        first = observations[0]
        (dtype, shape) = self._inputs[name]
        if isinstance(first, Mapping) and name in first:
            observations = [observation[name] for observation in observations]
        elif isinstance(first, Mapping) or len(self._inputs) > 1:
            has = f"the keys {', '.join(first)}" if isinstance(first, Mapping) else "one array"
            raise InputError(
                f"{self.name} takes the inputs {', '.join(self._inputs)}, but the observation has "
                f"{has}. Name the inputs after a dict observation's keys, or use one for an array."
            )
        batch = np.array(observations, dtype)
        given = list(batch.shape[1:])
        if not given and list(shape[1:]) == [1]:
            return batch[:, None]
        if not (_fits(given, shape[1:]) or _fits(given, shape)):
            remedy = "Check the environment and its wrappers."
            if _fits([*given[-1:], *given[:-1]], shape[1:]):
                remedy = (
                    "The model is channels-first. Move the observation's last axis to the front in "
                    "a wrapper (TransformObservation), or export the model with that step inside."
                )
            raise InputError(
                f"{self.name} expects its input {name!r} in the shape {shape}, but an observation "
                f"has the shape {given}. {remedy}"
            )
        return batch

    def _check_scores(self, scores: Array, space: ActionSpace | None) -> None:
        if np.isnan(scores).any():
            raise InputError(f"{self.name} gave NaN for an observation. Check the export.")
        if space is None:
            return
        if scores.shape[1] != (needed := n_scores(space)):
            raise InputError(
                f"{self.name} scores {scores.shape[1]} actions, but the action space {space} "
                f"needs {needed}. Check that the policy was trained on this environment. If the "
                f"output is the action itself, write {self._file}:=action."
            )

    def _top_actions(self, scores: Array, space: ActionSpace | None, kind: str) -> list[Any]:
        if space is None or space.is_discrete:
            return list((scores.argmax(axis=1) + (space.low[0] if space else 0)).tolist())
        if space.kind == "MultiBinary":
            return list(scores > (0.5 if kind == "probs" else 0))
        ends = np.cumsum(np.subtract(space.high, space.low) + 1)
        tops = [group.argmax(axis=1) for group in np.split(scores, ends[:-1], axis=1)]
        return list(np.transpose(tops) + space.low)


def _odds(scores: Array, kind: str) -> Array:
    """Scores of unknown kind are probabilities where they look like them."""
    if kind == "probs":
        return scores
    odds = np.exp(scores - scores.max(axis=1, keepdims=True), dtype=float)
    are_probabilities = (scores >= 0).all(axis=1) & (np.abs(scores.sum(axis=1) - 1) < 1e-5)
    return np.where(are_probabilities[:, None] & (kind == "scores"), scores, odds)


def _within_bounds(actions: Array, space: ActionSpace | None, kind: str) -> Array:
    """Training libraries clip a network's actions outside of it, so an export lacks that step."""
    if space is None or not space.is_continuous or actions[0].size != len(space.low):
        return actions
    flat = actions.reshape(len(actions), -1)
    low = np.array(space.low)
    high = np.array(space.high)
    flat = low + (flat + 1) / 2 * (high - low) if kind == "squashed" else flat
    return flat.clip(low, high)


def _fits(given: Sequence[int], wanted: Sequence[Any]) -> bool:
    pairs = zip(given, wanted, strict=False)
    return len(given) == len(wanted) and all(g == w or not isinstance(w, int) for g, w in pairs)
