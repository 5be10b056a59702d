"""Features: the numbers of a step that gates and rules are learned from, and that a log keeps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.specs import load_spec, name_of
from causaltraj.core.types import Array
from causaltraj.logs.observations import flatten, leaves
from causaltraj.tasks.coded_features import CODES, Digit, decoded, digits_of

# Where features need it, the policy is asked first, and its answer stands in the info.
POLICY_OUTPUT = "causaltraj.policy_output"
MIN_IMAGE_SIDE = 24
THUMBNAIL_SIDE = 8


class PolicyOutput(NamedTuple):
    action: Any
    scores: Array | None  # logits or Q-values, if the policy shows them
    last_action: Any  # the one taken at the step before


@dataclass(frozen=True)
class Features:
    source: str  # a key of SOURCES, or the name of the user's function
    function: Callable[[Any], Any] | None = None

    @property
    def needs_policy(self) -> bool:
        return self.source == "outputs"

    @property
    def is_readable(self) -> bool:
        """Would a rule over these features mean something to a person?"""
        return self.source == "observation" or self.source not in SOURCES

    @cached_property
    def digits(self) -> Sequence[Digit]:
        """If the features decode a known task's observations."""
        is_code = self.function is None and CODES.fullmatch(self.source)
        return digits_of(self.source) if is_code else ()

    def values(self, observation: Any, env: Any, info: Mapping[str, Any]) -> Any:
        """Numbers, an array, or a dict of them by name."""
        if self.function is not None:
            return self.function(observation)
        if self.digits:
            return decoded(self.source, observation)
        return SOURCES[self.source](observation, env, info)

    def row(self, observation: Any, env: Any, info: Mapping[str, Any]) -> Array:
        return flatten(self.values(observation, env, info))


def load_features(given: Any) -> Features | None:
    if given is None:
        return None
    if isinstance(given, str) and given in SOURCES:
        return Features(given)
    function = load_spec(given) if isinstance(given, str) and ":" in given else given
    if not callable(function):
        raise InputError(
            f"Unknown features {given!r}. Choose one of {', '.join(SOURCES)}, or name a function "
            "of the observation as file.py:name."
        )
    return Features(name_of(given), function)


def features_named(source: str, given: Features | None) -> Features:
    """The features that a stored gate or rule reads. Code must be given again."""
    if source in SOURCES or CODES.fullmatch(source):
        return Features(source)
    if given is None or given.function is None:
        raise InputError(f"The features {source} are code. Name them again (--features).")
    return given


def is_image(shape: Sequence[int]) -> bool:
    return len(shape) > 1 and sorted(shape)[-2] >= MIN_IMAGE_SIDE


def _outputs(observation: Any, env: Any, info: Mapping[str, Any]) -> Any:
    """The policy has already turned its pixels into what matters."""
    scores = info[POLICY_OUTPUT].scores if POLICY_OUTPUT in info else None
    if scores is None:
        raise InputError(
            "The features 'outputs' need a policy that shows logits or Q-values: an ONNX file or "
            "a Stable-Baselines3 model with discrete actions."
        )
    ordered = np.sort(scores)
    mean = scores.mean()
    spreads = ordered[-1] - [ordered[0], mean, ordered[-2:][0]]
    # Spreads range over orders of magnitude.
    logs = np.log(np.append(spreads, scores.std()) + 1e-6)
    summary = {"relative": scores - mean, "mean": mean, "spreads": spreads, "log_spreads": logs}
    others = {name: leaf for name, leaf in leaves(observation) if not is_image(np.shape(leaf))}
    return {"policy": summary, "observation": others}


def _ram(observation: Any, env: Any, info: Mapping[str, Any]) -> Any:
    if not hasattr(getattr(env, "unwrapped", None), "ale"):
        raise InputError("The features 'ram' read an Atari game. Pass that environment (env=).")
    return {"ram": env.unwrapped.ale.getRAM()}


def _thumbnail(observation: Any, env: Any, info: Mapping[str, Any]) -> Any:
    return {
        name: _block_means(np.asarray(leaf)) if is_image(np.shape(leaf)) else leaf
        for name, leaf in leaves(observation)
    }


def _block_means(image: Array) -> Array:
    for axis, side in enumerate(image.shape):
        if side > THUMBNAIL_SIDE:
            starts = np.arange(THUMBNAIL_SIDE) * side // THUMBNAIL_SIDE
            image = np.add.reduceat(image, starts, axis, np.float32) * (THUMBNAIL_SIDE / side)
    return image


SOURCES: dict[str, Callable[[Any, Any, Mapping[str, Any]], Any]] = {
    "observation": lambda observation, env, info: observation,
    "outputs": _outputs,
    "ram": _ram,
    "thumbnail": _thumbnail,
}
