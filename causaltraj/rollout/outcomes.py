"""What is kept of the episodes that judge a policy."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from causaltraj.core.types import Array
from causaltraj.simulators.endings import Ending
from causaltraj.stats.performance import Performance
from causaltraj.tasks.endings import TIMED_OUT, UNSUCCESSFUL

ALL_SWITCHES = -1
N_SUMS, N_NUMBERS = 6, 12


def end_numbers(ending: Ending, truncated: bool, stopped: bool) -> list[float]:
    failed = math.nan if ending.failed is None else ending.failed
    return [ending.terminated, truncated, stopped, failed, ending.has_flag, ending.lacks_flag]


def _column(place: int, kind: type = float) -> Any:
    return property(lambda outcomes: outcomes.numbers[:, place].astype(kind, copy=False))


@dataclass(frozen=True, eq=False)
class Outcomes:
    """Of one policy. Each array has a row for each episode."""

    numbers: Array = field(default_factory=lambda: np.empty((0, N_NUMBERS)))
    given_labels: Array = field(default_factory=lambda: np.empty(0, object))
    # The switches of a `Switched` controller that bore on the episode.
    consulted: Array = field(default_factory=lambda: np.empty(0, object))
    is_flagged: bool = False  # the task flags its successes, so an absent flag is a failure

    returns = _column(0)
    steps = _column(1)
    policy_steps = _column(2)
    last_rewards = _column(3)
    lowest_rewards = _column(4)  # before the last; infinite if there was none
    highest_rewards = _column(5)
    terminated = _column(6, bool)
    truncated = _column(7, bool)
    stopped = _column(8, bool)  # by the request's horizon, before its real end
    _given_failures = _column(9)
    _has_flag = _column(10, bool)
    _lacks_flag = _column(11, bool)

    @classmethod
    def of_steps(
        cls, rewards: Array, followed: Array, lengths: Array, ends: Array, labels: Array
    ) -> Self:
        """The first two are [steps, episodes], and arbitrary past `lengths`.

        `ends` has the `end_numbers` of each episode.
        """
        numbers = np.empty((len(lengths), N_NUMBERS))
        earlier = rewards[:-1]
        if len(lengths) == 1 or lengths.min() == len(rewards):
            last = rewards[-1]
        else:
            last = rewards[lengths - 1, np.arange(len(lengths))]
            is_played = np.arange(len(rewards))[:, None] < lengths
            earlier = np.where(is_played[1:], earlier, np.nan)
            rewards = np.where(is_played, rewards, 0)
            followed = followed & is_played
        # Both add in the order of a plain loop.
        numbers[:, 0] = rewards.sum(axis=0) if len(lengths) > 1 else rewards.cumsum()[-1]
        numbers[:, 1] = lengths
        numbers[:, 2] = followed.sum(axis=0)
        numbers[:, 3] = last
        numbers[:, 4] = np.fmin.reduce(earlier, initial=math.inf)
        numbers[:, 5] = np.fmax.reduce(earlier, initial=-math.inf)
        numbers[:, N_SUMS:] = ends
        return cls(numbers, labels, np.full(len(lengths), ALL_SWITCHES, object))

    @classmethod
    def joined(cls, parts: Iterable["Outcomes"]) -> Self:
        parts = [cls(), *parts]
        numbers = np.concatenate([part.numbers for part in parts])
        labels = np.concatenate([part.given_labels for part in parts])
        found = cls(numbers, labels, np.concatenate([part.consulted for part in parts]))
        is_flagged = any(part.is_flagged for part in parts) or found._has_flag.any()
        return found.flagged(bool(is_flagged))

    @classmethod
    def side_by_side(cls, sides: Iterable[Sequence["Outcomes"]]) -> list[Self]:
        """Of several policies in one task. One that never succeeds may never see the flag."""
        joined = list(map(cls.joined, sides))
        is_flagged = any(side.is_flagged for side in joined)
        return [side.flagged(is_flagged) for side in joined]

    def flagged(self, is_flagged: bool) -> Self:
        return self if is_flagged == self.is_flagged else replace(self, is_flagged=is_flagged)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Any) -> Self:
        """`rows` is a slice or an array."""
        own = self.numbers[rows], self.given_labels[rows], self.consulted[rows]
        return type(self)(*own, self.is_flagged)

    def first(self, count: int | None) -> Self:
        return self if count is None or count >= len(self) else self[:count]

    @property
    def are_alike(self) -> bool:
        is_alike = np.array_equal(self.numbers[1:], self.numbers[:-1], equal_nan=True)
        return is_alike and len(set(self.given_labels)) == 1 < len(self)

    @cached_property
    def _missed_success(self) -> Array:
        return self.is_flagged & self._lacks_flag & (self._given_failures != 1)

    @cached_property
    def labels(self) -> Array:
        missed = np.array([TIMED_OUT, UNSUCCESSFUL], object)[1 * self.terminated]
        return np.where(self._missed_success, missed, self.given_labels)

    @cached_property
    def failed(self) -> Array:
        """1 or 0, or NaN where nobody said whether the ending is a failure."""
        return np.where(self._missed_success, 1.0, self._given_failures)

    @property
    def failures(self) -> list[Any]:
        """Each episode's label if it is known to have failed, and else an empty one."""
        return np.where(self.failed == 1, self.labels, "").tolist()

    def performance(self, level: float) -> Performance:
        return Performance.of(self.returns, self.failed, level)
