"""A policy's values from steps in which it was sometimes overruled, by returns with traces."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from threadpoolctl import threadpool_limits

from causaltraj.core.types import Array
from causaltraj.models.advantages import Scaling
from causaltraj.models.mlp import HIDDEN, RATE, Trainer

UPDATES_PER_ROW, UPDATES = 0.002, (20, 500)  # in a round: more would learn a small log by heart
ROUNDS, CALMING_ROUNDS = 24, 8  # over the last ones, the learning rate falls
HALF_TRUST_ROWS = 0.5, 20  # of a state's mean, and of a step's
MAX_LEVELS, MAX_FLAGGED = 32, 4
ROWS_AT_ONCE = 8192


@dataclass(frozen=True, eq=False)
class Steps:
    """A row for each. An episode's are adjacent and in order, and a time-out counts as an end."""

    last: Array
    reward: Array
    inputs: Array  # [rows, features], or each row's state as a number

    def take(self, rows: Array) -> Self:
        """Of whole episodes."""
        return type(self)(self.last[rows], self.reward[rows], self.inputs[rows])

    @cached_property
    def episode(self) -> Array:
        return np.cumsum(self.last) - self.last

    @cached_property
    def starts(self) -> Array:
        return np.flatnonzero(np.roll(self.last, 1))

    @cached_property
    def step(self) -> Array:
        return np.arange(len(self.last)) - self.starts[self.episode]

    @cached_property
    def by_step(self) -> list[Array]:
        """The rows of each step number."""
        order = np.argsort(self.step, kind="stable")
        return np.split(order, np.bincount(self.step).cumsum()[:-1])

    def by_episode(self, terms: Array) -> Array:
        return np.bincount(self.episode, terms, len(self.starts))

    def following(self, values: Array) -> Array:
        """The next row's, and 0 at an end."""
        return np.where(self.last, 0, np.roll(values, -1))

    def errors(self, values: Array) -> Array:
        """Temporal differences."""
        return self.reward + self.following(values) - values

    def traced(self, terms: Array, traces: Any) -> Array:
        """Each row's term, and the next row's sum times that row's trace."""
        carried = self.following(traces * np.ones(len(terms)))
        sums = np.append(terms, 0.0)
        for rows in reversed(self.by_step):
            sums[rows] += carried[rows] * sums[rows + 1]
        return sums[:-1]

    def step_means(self, errors: Array, weights: Array) -> Array:
        """By step, what the values lack on average, with 0 after the last step."""
        total, error, going = (
            np.bincount(self.step, weights * own) for own in (1, errors, ~self.last)
        )
        lacks = np.zeros(len(total) + 1)
        for step in reversed(np.flatnonzero(total).tolist()):
            lacks[step] = (error[step] + going[step] * lacks[step + 1]) / total[step]
        return lacks


class Values:
    """A network of the features and the step, or a table of each. A fit goes on from the last."""

    def __init__(self, steps: Steps, learns: Array, seed: int) -> None:
        """It `learns` from these rows of whole episodes, and gives values for all."""
        self._own = own = steps.take(learns)
        self._learns = learns
        self._codes = np.array([steps.inputs, steps.step]) if steps.inputs.ndim == 1 else None
        returns = own.traced(own.reward, 1)
        self._mean, self._scale = returns.mean(), returns.std() or 1.0
        self._bounds = returns.min(), returns.max()  # Bootstrapping can run away beyond them.
        if self._codes is None:
            self._inputs = _network_inputs(steps, learns)
            self._own_inputs = self._inputs[learns]
            sizes = [self._inputs.shape[1], *HIDDEN, 1]
            self._trainer = Trainer(sizes, np.random.default_rng(seed))
        else:
            self._tables = [np.zeros(codes.max() + 1) for codes in self._codes]

    def copy(self) -> "Values":
        other = copy.copy(self)
        if self._codes is None:
            other._trainer = self._trainer.copy()
        else:
            other._tables = copy.deepcopy(self._tables)
        return other

    def fit(self, is_own: Array) -> Array:
        """By Retrace, with traces of 0 and 1. `is_own` marks the rows with the policy's action."""
        with threadpool_limits(1):  # More threads are slower here, and change the rounding.
            return self._fit(is_own)

    def _fit(self, is_own: Array) -> Array:
        own, weights = self._own, 1.0 * is_own[self._learns]
        if not weights.any():
            return self._of(slice(None))
        for left in range(ROUNDS, 0, -1):
            values = self._of(self._learns)
            # A round looks only to the next draw, so what all rows lack is carried back first.
            moved = values + own.step_means(own.errors(values), weights)[own.step]
            moved = moved.clip(*self._bounds)
            targets = moved + own.traced(own.errors(moved), weights)
            targets = targets.clip(*self._bounds)
            self._improve(targets, values, weights > 0, min(1, left / CALMING_ROUNDS))
        return self._of(slice(None))

    def _of(self, rows: Any) -> Array:
        if self._codes is not None:
            return self._mean + sum(
                t[c] for t, c in zip(self._tables, self._codes[:, rows], strict=True)
            )
        inputs = self._own_inputs if rows is self._learns else self._inputs
        blocks = np.array_split(inputs, 1 + len(inputs) // ROWS_AT_ONCE)
        return self._mean + self._scale * np.concatenate(
            [self._trainer.network(b)[:, 0] for b in blocks]
        ).astype(float)

    def _improve(self, targets: Array, values: Array, rows: Array, pace: float) -> None:
        if self._codes is None:
            scaled = (targets[rows, None] - self._mean) / self._scale
            updates = int(np.clip(UPDATES_PER_ROW * rows.sum(), *UPDATES))
            self._trainer.fit_targets(self._own_inputs[rows], scaled, updates, pace * RATE)
            return
        errors = (targets - values)[rows]
        for table, codes, trust in zip(
            self._tables, self._codes[:, self._learns][:, rows], HALF_TRUST_ROWS, strict=True
        ):
            moves = np.bincount(codes, errors, len(table)) / (
                np.bincount(codes, None, len(table)) + trust
            )
            table += moves
            errors -= moves[codes]


def _network_inputs(steps: Steps, learns: Array) -> Array:
    """A feature with a few values, such as an hour, also has a flag for each."""
    values = np.nan_to_num(
        np.column_stack([steps.inputs, steps.step]).astype(np.float32), posinf=0, neginf=0
    )
    columns = [Scaling(values[learns])(values)]
    for column in values.T[:-1]:
        if (
            2 < len(levels := np.unique(column[learns][:ROWS_AT_ONCE])) <= MAX_LEVELS
            and len(columns) <= MAX_FLAGGED
        ):
            columns.append(column[:, None] == levels)
    return np.column_stack(columns).astype(np.float32)
