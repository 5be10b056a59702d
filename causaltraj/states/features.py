"""Features: the numbers of a step that gates and rules are learned from, and that a log keeps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.moments import Moment
from causaltraj.core.specs import load_spec, name_of
from causaltraj.core.types import Array
from causaltraj.logs.observations import flat_parts, flatten, leaves
from causaltraj.tasks.coded_features import CODES, Digit, decoded, digits_of, ram

MIN_IMAGE_SIDE = 24
THUMBNAIL_SIDE = 8
UNEVEN = (
    "The features must be equally many at every step. If the observation's size changes, name a "
    "function that gives a fixed set of numbers (--features), or the state (--abstraction)."
)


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

    def values(self, observation: Any, env: Any = None, scores: Any = None) -> Any:
        """Numbers, an array, or a dict of them by name. `scores` are the policy's."""
        if self.function is not None:
            return self.function(observation)
        if self.digits:
            return decoded(self.source, flatten(observation))
        return SOURCES[self.source](observation, env, scores)

    def rows(self, moment: Moment, width: int | None = None) -> Array:
        """[lanes, features] in float32. Given a `width`, a row of any other holds NaN."""
        seen = moment.seen
        is_plain = self.function is None and (self.source == "observation" or self.digits)
        if is_plain and (parts := flat_parts(seen)):
            numbers = np.concatenate(parts, axis=1, dtype=np.float32)
            rows: Any = decoded(self.source, numbers) if self.digits else numbers
            if width in (None, rows.shape[1]):
                return rows
        else:
            scores = moment.scores if self.needs_policy else None
            scores = [None] * len(seen) if scores is None else scores
            rows = seen.each(lambda *one: flatten(self.values(*one)), moment.envs, scores)
        if width is not None:
            rows = [row if len(row) == width else np.full(width, np.nan) for row in rows]
        if len(set(map(len, rows))) > 1:
            raise InputError(UNEVEN)
        return np.array(rows, np.float32)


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


def _outputs(observation: Any, env: Any, scores: Any) -> Any:
    """The policy has already turned its pixels into what matters."""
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


def _ram(observation: Any, env: Any, scores: Any) -> Any:
    if (memory := ram(env)) is None:
        raise InputError("The features 'ram' read an Atari game. Pass that environment (env=).")
    return {"ram": memory}


def _thumbnail(observation: Any, env: Any, scores: Any) -> Any:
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


SOURCES: dict[str, Callable[[Any, Any, Any], Any]] = {
    "observation": lambda observation, env, scores: observation,
    "outputs": _outputs,
    "ram": _ram,
    "thumbnail": _thumbnail,
}
