"""States, features and default actions for a whole batch of observations at once."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.logs.observations import LARGEST_WHOLE_ARRAY, flatten, leaves
from causaltraj.logs.streams import DEFAULT_DRAW
from causaltraj.rollout.defaults import DefaultAction
from causaltraj.states.abstractions import Exact, Rounded, StateAbstraction
from causaltraj.states.bins import Bins
from causaltraj.states.features import Features


def entry(batch: Any, index: int) -> Any:
    """One copy's observation."""
    if isinstance(batch, Mapping):
        return {name: entry(part, index) for name, part in batch.items()}
    if isinstance(batch, tuple) and not isinstance(batch[0], str):
        return tuple(entry(part, index) for part in batch)
    return batch[index]


def _arrays(batch: Any, size: int) -> list[Array] | None:
    """Each part as [copies, numbers]. None if one is text or a large image."""
    arrays = [
        np.asarray(leaf) for _, leaf in leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    ]
    if all(a.dtype.kind in "biuf" and size <= a.size <= size * LARGEST_WHOLE_ARRAY for a in arrays):
        return [array.reshape(size, -1) for array in arrays]
    return None


def feature_rows(features: Features, batch: Any, size: int) -> Array:
    if features.source == "observation" and (arrays := _arrays(batch, size)):
        return np.concatenate(arrays, axis=1, dtype=np.float32)
    rows = [features.row(entry(batch, index), None, {}) for index in range(size)]
    if len(set(map(len, rows))) > 1:
        raise InputError("The features must be equally many at every step.")
    return np.array(rows)


class StateNumbers:
    """Numbers the states as they come up. The abstraction is asked once for each that is new."""

    def __init__(self, abstraction: StateAbstraction) -> None:
        self.keys: dict[str, int] = {}
        self.samples: list[Array] = []  # each state's first observation
        self._abstraction = abstraction
        self._key = abstraction.key_function()
        self._by_hash: dict[int, int] = {}

    def of(self, batch: Any, size: int) -> Array:
        if (hashes := self._hashes(batch, size)) is None:
            return np.array([self._number(entry(batch, index)) for index in range(size)])
        codes, distinct = pd.factorize(hashes)
        numbers = list(map(self._by_hash.get, distinct.tolist()))
        if None in numbers:
            firsts = np.unique(codes, return_index=True)[1]
            for code in (code for code, number in enumerate(numbers) if number is None):
                numbers[code] = self._number(entry(batch, firsts[code]))
                self._by_hash[int(distinct[code])] = numbers[code]  # type: ignore[assignment]
        return np.array(numbers)[codes]

    def _number(self, observation: Any) -> int:
        number = self.keys.setdefault(self._key(observation, None, {}), len(self.keys))
        if number == len(self.samples):
            self.samples.append(flatten(observation))
        return number

    def _hashes(self, batch: Any, size: int) -> Array | None:
        """Equal only where the states are. None if just the abstraction itself can tell."""
        abstraction = self._abstraction
        if not isinstance(abstraction, Bins | Exact | Rounded) or not (
            arrays := _arrays(batch, size)
        ):
            return None
        edges = iter(abstraction.edges or () if isinstance(abstraction, Bins) else ())
        hashes = np.zeros(size, np.uint64)
        for column in (column for array in arrays for column in array.T):
            if column.dtype.kind == "f" and isinstance(abstraction, Bins):
                column = np.searchsorted(next(edges), column, "right")
            elif column.dtype.kind == "f":
                if isinstance(abstraction, Rounded):
                    column = np.rint(column.astype(float) * 10.0**abstraction.argument)
                column = column.astype(float).view(np.uint64)
            hashes = mixed(hashes, column)
        return hashes


def mixed(first: Array, second: Array) -> Array:
    """A hash of each pair of whole numbers (SplitMix64's finalizer)."""
    values = first * np.uint64(0x9E3779B97F4A7C15) + second.astype(np.uint64) + np.uint64(1)
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


def default_actions(
    default: DefaultAction, rng: np.random.Generator, last: Array, has_last: Array, masks: Any
) -> Array:
    """For as many copies as `last` has rows, which are the actions that they took before."""
    space = default.space
    draws = rng.random((len(last), len(space.low)))
    if default.masked:
        drawn = [
            default.draw(
                [0] * DEFAULT_DRAW + own, action if is_known else None, {"action_mask": mask}
            )
            for own, action, is_known, mask in zip(
                draws.tolist(), last, has_last, masks, strict=True
            )
        ]
        return np.reshape(drawn, last.shape)
    if default.rule not in ("random", "repeat"):
        return np.broadcast_to(np.reshape(default.rule, space.shape), last.shape)
    span = np.subtract(space.high, space.low)
    offsets = span * draws if space.is_continuous else np.floor((span + 1) * draws)
    actions = (space.low + offsets).astype(last.dtype).reshape(last.shape)
    if default.rule == "repeat":
        actions[has_last] = last[has_last]
    return actions
