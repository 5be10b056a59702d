"""What a tree's leaves hold, and how each kind is fitted."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from causaltraj.core.types import Array
from causaltraj.models.trees import Terms

RIDGE = 1e-3  # on standardized features
CENSORING_ROUNDS = 3


@dataclass(frozen=True)
class Choice:
    """For each part of a discrete action, its values. The first that is legal is taken."""

    preferences: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Formulas:
    """For each part of a Box action, a weighted sum and a constant."""

    terms: tuple[Terms, ...]
    constants: tuple[float, ...]

    @cached_property
    def _arrays(self) -> tuple[Array, Array, Array]:
        used = sorted({feature for terms in self.terms for feature, _ in terms})
        weights = [[dict(terms).get(feature, 0) for terms in self.terms] for feature in used]
        matrix = np.array(weights, np.float32).reshape(len(used), len(self.terms))
        return np.array(used, int), matrix, np.array(self.constants, np.float32)

    def __call__(self, values: Array) -> Array:
        """For [features] or [rows, features], before any clipping."""
        used, weights, constants = self._arrays
        return values.take(used, -1) @ weights + constants


class Targets(Protocol):
    """What a tree is to predict for the rows of a dataset."""

    def fit(self, rows: Array, weights: Array) -> Any:
        """A leaf. `weights` has an entry for each of the `rows`."""

    def losses(self, leaf: Any, rows: Array) -> Array: ...

    def signals(self, leaf: Any, rows: Array) -> Array:
        """[rows, outputs] Numbers whose variance a good condition lowers."""


@dataclass(frozen=True, eq=False)
class Means:
    numbers: Array  # [rows, outputs]

    def fit(self, rows: Array, weights: Array) -> tuple[float, ...]:
        return tuple(np.average(self.numbers[rows], axis=0, weights=weights).tolist())

    def losses(self, leaf: tuple[float, ...], rows: Array) -> Array:
        return np.square(self.numbers[rows] - leaf).sum(axis=1)

    def signals(self, leaf: Any, rows: Array) -> Array:
        return self.numbers[rows]


@dataclass(frozen=True, eq=False)
class Choices:
    actions: Array  # [rows, parts]
    ranges: list[range]  # of each part's values
    masks: Array | None  # [rows, the parts' values one after another]

    def fit(self, rows: Array, weights: Array) -> Choice:
        parts = range(len(self.ranges))
        return Choice(tuple(self._preferences(part, rows, weights) for part in parts))

    def _preferences(self, part: int, rows: Array, weights: Array) -> tuple[int, ...]:
        values = self.ranges[part]
        taken = self.actions[rows, part] - values.start
        if self.masks is None:
            return (values[np.bincount(taken, weights).argmax()],)
        # A decision list: next comes the value that is most often right where it is legal.
        legal = self._legal(part, rows)
        order: list[int] = []
        while len(order) < len(values):
            precision = np.bincount(taken, weights, len(values)) / (weights @ legal + 1e-9)
            precision[order] = -1
            order.append(int(precision.argmax()))
            weights = weights * ~legal[:, order[-1]]
        return tuple(values[index] for index in order)

    def _legal(self, part: int, rows: Array) -> Array:
        start = sum(map(len, self.ranges[:part]))
        return np.asarray(self.masks)[rows, start : start + len(self.ranges[part])]

    def chosen(self, leaf: Choice, rows: Array) -> Array:
        """[rows, parts]"""
        if self.masks is None:
            return np.tile([order[0] for order in leaf.preferences], (len(rows), 1))
        columns = []
        for part, order in enumerate(map(np.array, leaf.preferences)):
            legal = self._legal(part, rows)[:, order - self.ranges[part].start]
            columns.append(order[legal.argmax(axis=1)])
        return np.column_stack(columns)

    def losses(self, leaf: Choice, rows: Array) -> Array:
        return (self.chosen(leaf, rows) != self.actions[rows]).sum(axis=1)

    def signals(self, leaf: Choice, rows: Array) -> Array:
        columns = self.actions[rows].T
        return np.hstack([column[:, None] == np.unique(column) for column in columns])


@dataclass(frozen=True, eq=False)
class Linear:
    values: Array  # [rows, features]
    actions: Array  # [rows, parts]
    low: Array
    high: Array

    @property
    def half_ranges(self) -> Array:
        return np.where(self.high > self.low, (self.high - self.low) / 2, 1)

    def fit(self, rows: Array, weights: Array) -> Formulas:
        """Ridge regression. An action at its bound only says that the formula is beyond that."""
        values = self.values[rows].astype(float)
        actions = self.actions[rows].astype(float)
        used = np.flatnonzero(np.ptp(values, axis=0) > 0)
        shares = weights / weights.sum()
        centre = shares @ values[:, used]
        spreads = np.sqrt(shares @ (values[:, used] - centre) ** 2)
        design = np.column_stack([(values[:, used] - centre) / spreads, np.ones(len(rows))])
        penalty = np.diag([RIDGE + 1 / len(rows)] * len(used) + [0])
        solver = np.linalg.solve(design.T * shares @ design + penalty, design.T * shares)
        params = solver @ actions
        for _ in range(CENSORING_ROUNDS):
            fitted = design @ params
            is_beyond = (np.minimum(actions, fitted) >= self.high) | (
                np.maximum(actions, fitted) <= self.low
            )
            params = solver @ np.where(is_beyond, fitted, actions)
        slopes = params[:-1].T / spreads
        terms = (tuple(zip(used.tolist(), row, strict=True)) for row in slopes.tolist())
        return Formulas(tuple(terms), tuple((params[-1] - slopes @ centre).tolist()))

    def chosen(self, leaf: Formulas, rows: Array) -> Array:
        return leaf(self.values[rows]).clip(self.low, self.high)

    def losses(self, leaf: Formulas, rows: Array) -> Array:
        return np.square(self.signals(leaf, rows)).sum(axis=1)

    def signals(self, leaf: Formulas, rows: Array) -> Array:
        return (self.actions[rows] - self.chosen(leaf, rows)) / self.half_ranges
