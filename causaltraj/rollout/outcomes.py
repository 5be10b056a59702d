"""What is kept of an episode that judges a policy, and the arrays of many."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from causaltraj.core.types import Array
from causaltraj.simulators.endings import Ending
from causaltraj.stats.performance import Performance


class Outcome(NamedTuple):
    total_reward: float
    steps: int
    policy_steps: int
    consulted: int  # the switches of a `Switched` controller
    ending: Ending
    last_reward: float
    lowest_reward: float  # before the last; infinite if there was none
    highest_reward: float

    @classmethod
    def of(cls, rewards: Sequence[float], policy_steps: int, consulted: int, end: Ending) -> Self:
        earlier = rewards[:-1]
        extremes = min(earlier, default=math.inf), max(earlier, default=-math.inf)
        return cls(sum(rewards), len(rewards), policy_steps, consulted, end, rewards[-1], *extremes)


@dataclass(frozen=True, eq=False)
class Outcomes:
    """Of one policy. Each array has one entry per episode."""

    episodes: Sequence[Outcome] = ()
    is_flagged: bool = False  # the task flags its successes, so an absent flag is a failure

    @classmethod
    def of(cls, episodes: Sequence[Outcome]) -> Self:
        return cls.side_by_side([episodes])[0]

    @classmethod
    def side_by_side(
        cls, sides: Iterable[Sequence[Outcome]], is_flagged: bool = False
    ) -> list[Self]:
        """Of several policies in one task. One that never succeeds may never see the flag."""
        sides = list(sides)
        is_flagged = is_flagged or any(one.ending.has_flag for side in sides for one in side)
        return [cls(side, is_flagged) for side in sides]

    def __len__(self) -> int:
        return len(self.episodes)

    def first(self, count: int) -> Self:
        return type(self)(self.episodes[:count], self.is_flagged)

    def column(self, name: str) -> Array:
        return np.array([getattr(episode, name) for episode in self.episodes], float)

    @cached_property
    def returns(self) -> Array:
        return self.column("total_reward")

    @cached_property
    def steps(self) -> Array:
        return self.column("steps")

    @cached_property
    def policy_steps(self) -> Array:
        return self.column("policy_steps")

    @cached_property
    def endings(self) -> list[Ending]:
        endings = [episode.ending for episode in self.episodes]
        return list(map(Ending.without_success, endings)) if self.is_flagged else endings

    @cached_property
    def labels(self) -> Array:
        return np.array([ending.label for ending in self.endings], object)

    @cached_property
    def failed(self) -> Array:
        """1 or 0, or NaN where nobody said whether the ending is a failure."""
        return np.array([ending.failed for ending in self.endings], float)

    @property
    def failures(self) -> list[Any]:
        """Each episode's label if it is known to have failed, and else an empty one."""
        return np.where(self.failed == 1, self.labels, "").tolist()

    def performance(self, level: float) -> Performance:
        return Performance.of(self.returns, self.failed, level)
