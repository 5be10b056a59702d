"""Policies in ONNX files."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from causaltraj.core.caches import fingerprint
from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.actors import Actor, Network, cumulative_probabilities

DTYPE_NAMES = {"float": "float32", "double": "float64"}
PREFERRED_OUTPUTS = ("probs", "logits", "action", "actions")


class OnnxPolicy(Network):
    def __init__(self, path: Path, stochastic: bool, seed: int) -> None:
        self._model = path.read_bytes()
        super().__init__(str(path), sha256(self._model).hexdigest(), stochastic, seed)
        self._inputs = {
            node.name: (DTYPE_NAMES.get(node.type[7:-1], node.type[7:-1]), node.shape)
            for node in self._session.get_inputs()
        }
        self._only_input = next(iter(self._inputs)) if len(self._inputs) == 1 else None
        outputs = {node.name: node for node in self._session.get_outputs()}
        self._output = next(name for name in (*PREFERRED_OUTPUTS, *outputs) if name in outputs)
        self._gives_floats = outputs[self._output].type[7:-1].startswith(("float", "double"))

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
                f"{self.name} is not a usable ONNX model ({error}). Export it again, as one file "
                "with its weights inside."
            ) from error

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_session"}

    def _actor(self, space: ActionSpace | None, stochastic: bool) -> Actor:
        scores = self._gives_floats and (space is None or space.kind != "Box")
        if stochastic and not (scores and (space is None or space.is_discrete)):
            raise InputError(
                f"Sampling from {self.name} needs logits or probs over Discrete actions. "
                "Leave out stochastic."
            )

        def scored(observations: Sequence[Any], contexts: Any) -> tuple[Sequence[Any], Array]:
            values = self._run(observations).reshape(len(observations), -1)
            self._check_scores(values, space)
            if not stochastic:
                return self._top_actions(values, space), values
            if self._output == "probs":
                return cumulative_probabilities(values), values
            odds = np.exp(values - values.max(axis=1, keepdims=True), dtype=float)
            return cumulative_probabilities(odds), values

        def outputs(observations: Sequence[Any], contexts: Any) -> Sequence[Any]:
            return scored(observations, contexts)[0] if scores else list(self._run(observations))

        first = space.low[0] if space is not None and space.is_discrete else 0
        shown = scored if scores else None
        return Actor(outputs, True, True, stochastic, first, identify=self._identify, scored=shown)

    def _identify(self, observation: Any) -> Hashable:
        """Only what the model reads tells two observations apart."""
        if not isinstance(observation, dict):
            return fingerprint(observation)
        if self._only_input:
            return fingerprint(observation.get(self._only_input))
        return tuple(map(fingerprint, map(observation.get, self._inputs)))

    def _run(self, observations: Sequence[Any]) -> Array:
        feed = {name: self._batch(name, observations) for name in self._inputs}
        try:
            if all(len(batch) == len(observations) for batch in feed.values()) and self._batches:
                # A lone row takes another kernel, whose last bits differ from a batch's.
                if len(observations) == 1:
                    feed = {name: batch.repeat(2, axis=0) for name, batch in feed.items()}
                return self._session.run([self._output], feed)[0][: len(observations)]
            rows = (self._row(feed, index) for index in range(len(observations)))
            return np.array([self._session.run([self._output], row)[0] for row in rows])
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
        first, (dtype, shape) = observations[0], self._inputs[name]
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
            raise InputError(
                f"{self.name} expects its input {name!r} in the shape {shape}, but an observation "
                f"has the shape {given}. Check the environment and its wrappers."
            )
        return batch

    def _check_scores(self, scores: Array, space: ActionSpace | None) -> None:
        if np.isnan(scores).any():
            raise InputError(f"{self.name} gave NaN for an observation. Check the export.")
        if space is None:
            return
        sizes = np.subtract(space.high, space.low) + 1
        needed = len(sizes) if space.kind == "MultiBinary" else sizes.sum()
        if scores.shape[1] != needed:
            raise InputError(
                f"{self.name} scores {scores.shape[1]} actions, but the action space {space} "
                f"needs {needed}. Check that the policy was trained on this environment."
            )

    def _top_actions(self, scores: Array, space: ActionSpace | None) -> list[Any]:
        if space is None or space.is_discrete:
            return list((scores.argmax(axis=1) + (space.low[0] if space else 0)).tolist())
        if space.kind == "MultiBinary":
            return list(scores > (0.5 if self._output == "probs" else 0))
        ends = np.cumsum(np.subtract(space.high, space.low) + 1)
        tops = [group.argmax(axis=1) for group in np.split(scores, ends[:-1], axis=1)]
        return list(np.transpose(tops) + space.low)


def _fits(given: Sequence[int], wanted: Sequence[Any]) -> bool:
    pairs = zip(given, wanted, strict=False)
    return len(given) == len(wanted) and all(g == w or not isinstance(w, int) for g, w in pairs)
