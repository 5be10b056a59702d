"""Forks of one episode, played from snapshots or by replay, within a budget of steps."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple, cast

import numpy as np

from causaltraj.core.caches import fingerprint
from causaltraj.core.types import Array
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.controllers import Mutating
from causaltraj.rollout.engine import Episode
from causaltraj.rollout.envs.snapshots import (
    Snapshot,
    situation,
)
from causaltraj.rollout.requests import Fork, Reader, Request
from causaltraj.rollout.service import Rollouts


@dataclass(frozen=True, eq=False)
class Trajectory:
    """The episode that is explained. Its lists have an entry per step."""

    seed: EpisodeSeed
    actions: list[Any]
    rewards: Array
    views: list[Hashable]  # fingerprints of the observations
    masks: list[Any]
    discount: float

    def __len__(self) -> int:
        return len(self.actions)

    def value(self, rewards: Any) -> float:
        return discounted(rewards, self.discount)

    def own_result(self, step: int) -> "ForkResult":
        """What a fork at this step gives if nothing changes."""
        return ForkResult(self.value(self.rewards[step:]), (len(self) - step, self.views[-1]))


class ForkPlan(NamedTuple):
    step: int
    prefix: tuple[Any, ...] = ()  # its first actions
    default_steps: int = 0  # up to here, the default acts wherever the prefix does not
    # Forks of one step and replicate share their noise. None keeps the episode's own.
    replicate: int | None = 0
    peeks: bool = False  # it stops after the prefix, and says where that led


class ForkResult(NamedTuple):
    value: float  # the return from the fork's step on
    trace: Hashable  # tells two forks apart. After a peek, the situation; None if it ended.
    mask: Any = None  # after a peek


class Forker:
    """Turns plans into requests. `budget` and `spent` count from its making."""

    def __init__(self, rollouts: Rollouts, trajectory: Trajectory) -> None:
        self.trajectory = trajectory
        self.budget = rollouts.budget.left
        self.n_played = 0
        self.snapshots: dict[int, Snapshot] | None = None  # None where forks are replayed
        self._rollouts = rollouts

    @property
    def spent(self) -> int:
        return self.budget - self._rollouts.budget.left

    def play(self, groups: Sequence[Sequence[ForkPlan]], until: float) -> list[list[ForkResult]]:
        """Whole groups, in order, until that many steps are spent or the budget could be passed."""
        if self.spent >= until:
            return []
        self._take_snapshots({plan.step for group in groups for plan in group})
        requests = ([self._request(plan) for plan in group] for group in groups)
        read = partial(_ForkReader, self.trajectory.discount)
        found = self._rollouts.play_groups(requests, read, max(until - self.spent, 1)).results
        self.n_played += sum(map(len, found))
        return found

    def _take_snapshots(self, steps: set[int]) -> None:
        if self.snapshots is None or not (missing := steps - self.snapshots.keys()):
            return
        if max(missing) < self._rollouts.budget.left:
            seed = self.trajectory.seed
            actions = self.trajectory.actions
            replay = Request(seed, prefix=actions, horizon=max(missing) + 1)
            self.snapshots |= self._rollouts.here().play([replay], partial(_Snapshots, missing))[0]

    def _request(self, plan: ForkPlan) -> Request:
        trajectory = self.trajectory
        seed = trajectory.seed
        noise_seed = None
        if plan.replicate is not None:
            seed = EpisodeSeed(seed.seed, Purpose.FORK, plan.replicate, attempt=plan.step)
            noise_seed = seed.reset_seed()
            seed = replace(seed, reset=trajectory.seed.reset)
        snapshot = (self.snapshots or {}).get(plan.step)
        prefix = [*trajectory.actions[: plan.step], *plan.prefix]
        return Request(
            seed,
            Mutating(range(plan.step, plan.step + plan.default_steps)),
            prefix,
            horizon=len(prefix) + 1 if plan.peeks else None,
            fork=Fork(plan.step, 0, trajectory.views[plan.step], noise_seed, snapshot),
        )


def discounted(rewards: Any, discount: float) -> float:
    return float(np.dot(rewards, discount ** np.arange(len(rewards))))


class _Snapshots(Reader):
    is_lazy = True

    def __init__(self, steps: set[int], request: Request, env: Any) -> None:
        super().__init__(request, env)
        self._wanted = steps
        self._steps = count()
        self._found: dict[int, Snapshot] = {}

    def observe(self, state: Any, observation: Any, info: Any, draws: Any) -> None:
        if (step := next(self._steps)) in self._wanted:
            self._found[step] = Snapshot.of(self.env, observation, info)

    def result(self, episode: Episode) -> dict[int, Snapshot]:
        return self._found


class _ForkReader(Reader):
    """A request with a horizon of its own is a peek."""

    is_lazy = True

    def __init__(self, discount: float, request: Request, env: Any) -> None:
        super().__init__(request, env)
        self._discount = discount
        self._steps = count(request.start)
        self._peeked: tuple[Hashable, Any] = None, None

    def observe(self, state: Any, observation: Any, info: Any, draws: Any) -> None:
        self._last_observation = observation
        if self.request.horizon and next(self._steps) == len(self.request.prefix):
            mask = np.copy(info["action_mask"]) if "action_mask" in info else None
            self._peeked = situation(self.env), mask

    def result(self, episode: Episode) -> ForkResult:
        request = self.request
        step = cast(Fork, request.fork).step
        rewards = [one.reward for one in episode.steps[step - request.start :]]
        if request.horizon:
            value = discounted(rewards[: len(request.prefix) - step], self._discount)
            return ForkResult(value, *self._peeked)
        trace = len(rewards), fingerprint(self._last_observation)
        return ForkResult(discounted(rewards, self._discount), trace)
