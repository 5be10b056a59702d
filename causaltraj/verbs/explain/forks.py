"""Forks of one episode, played from snapshots or by replay, within a budget of steps."""

from collections.abc import Hashable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from causaltraj.core.batches import objects
from causaltraj.core.caches import fingerprint
from causaltraj.core.moments import Controller, Moment
from causaltraj.core.types import Array
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.controllers import Mutating
from causaltraj.rollout.requests import Episodes, Fork, LazyReader, Request
from causaltraj.rollout.service import Rollouts
from causaltraj.simulators.snapshots import (
    Snapshot,
    noise_mark,
    situation,
)
from causaltraj.stats.intervals import NO_INTERVAL, bounded_interval
from causaltraj.verbs.explain.runs import REFERENCE, Run, RunController

MIN_CYCLES, MIN_CHANCE_CYCLES = 3, 20  # Under noise, a few like turns are no loop.
MAX_PERIOD = 50


class NoiseFound(Exception):
    """A fork drew a random number, in a task that had been taken for deterministic."""


@dataclass(frozen=True, eq=False)
class Trajectory:
    """The episode that is explained. Its lists have an entry per step."""

    seed: EpisodeSeed
    actions: list[Any]
    rewards: Array
    views: list[Hashable]  # fingerprints of the observations
    masks: list[Any]
    discount: float
    is_terminated: bool
    ending: str
    failed: float  # NaN if nobody said whether that ending is a failure

    def __len__(self) -> int:
        return len(self.actions)

    def value(self, rewards: Any) -> float:
        return discounted(rewards, self.discount)

    def total(self, step: int, value: float) -> float:
        """The episode's return, if that from this step on is `value`."""
        return self.value(self.rewards[:step]) + self.discount**step * value

    def loop(self, is_deterministic: bool) -> tuple[int, int] | None:
        """If it runs out of time in a cycle: the step at which that begins, and its length."""
        end = len(self)
        for period in range(1, 0 if self.is_terminated else min(end // MIN_CYCLES, MAX_PERIOD) + 1):
            start = end - period
            while start and self.views[start - 1] == self.views[start - 1 + period]:
                start -= 1
            if end - start >= period * (MIN_CYCLES if is_deterministic else MIN_CHANCE_CYCLES):
                return start, period
        return None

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
    run: Run | None = None  # in place of a prefix
    has_nudge: bool = False


class ForkResult(NamedTuple):
    value: float  # the return from the fork's step on
    trace: Hashable  # tells two forks apart. After a peek, the situation; None if it ended.
    mask: Any = None  # after a peek
    has_drawn: bool = False
    ending: str = ""
    has_failed: bool = False


class Forker:
    """Turns plans into requests. `budget` and `spent` count from its making."""

    def __init__(
        self, rollouts: Rollouts, trajectory: Trajectory, reference: Any, returns: Sequence[float]
    ) -> None:
        """`returns` are those of the policy's other episodes, discounted as the trajectory is."""
        self.trajectory = trajectory
        self.default = rollouts.system.default
        self.with_reference = replace(self.default, policy=reference)
        self.step_limit = rollouts.system.step_limit
        self.budget = rollouts.budget.left
        self.snapshots: dict[int, Snapshot] | None = None  # None where forks are replayed
        self.has_drawn = rollouts.system.is_disturbed_at_random
        self.is_deterministic = False  # Each fork must then bear that out.
        self._rollouts = rollouts
        self._n_played = 0
        self._forked_steps = 0
        known = [*returns, trajectory.value(trajectory.rewards)]
        self._range = min(known), max(known)

    @property
    def spent(self) -> int:
        return self.budget - self._rollouts.budget.left

    @property
    def fork_cost(self) -> float:
        """In steps, on average."""
        return (
            max(self._forked_steps / self._n_played, 1) if self._n_played else len(self.trajectory)
        )

    def known_range(self, totals: Any = ()) -> tuple[float, float]:
        """Of these whole returns and the others that came up. A few forks seldom show it."""
        known = [*self._range, *totals]
        return min(known), max(known)

    def until(self, share: float) -> float:
        """What will have been spent after this share of what is left."""
        return self.spent + share * (self.budget - self.spent)

    def play(self, groups: Sequence[Sequence[ForkPlan]], until: float) -> list[list[ForkResult]]:
        """Whole groups, in order, until that many steps are spent or the budget could be passed."""
        if self.spent >= until:
            return []
        self.take_snapshots({plan.step for group in groups for plan in group})
        requests = ([self.request(plan) for plan in group] for group in groups)
        read = _ForkReader(self.trajectory.discount, not self.has_drawn)
        before = self.spent
        found = self._rollouts.play_groups(requests, read, max(until - before, 1)).results
        self._forked_steps += self.spent - before
        self._n_played += sum(map(len, found))
        for group, results in zip(groups, found, strict=False):
            self._note_returns(group, results)
        self.has_drawn |= any(result.has_drawn for group in found for result in group)
        if self.has_drawn and self.is_deterministic:
            self.is_deterministic = False
            raise NoiseFound
        return found

    def _note_returns(self, plans: Sequence[ForkPlan], results: Sequence[ForkResult]) -> None:
        """The worst of many wild runs says nothing of how low the policy or a rescue can fall."""
        lowest, highest = self._range
        for plan, result in zip(plans, results, strict=True):
            if not plan.peeks:
                total = self.trajectory.total(plan.step, result.value)
                is_policys = not (plan.prefix or plan.default_steps or plan.run)
                lowest = min(lowest, total) if is_policys else lowest
                highest = max(highest, total)
        self._range = lowest, highest

    def gain_interval(self, gains: Array, level: float) -> tuple[float, float]:
        """Of paired forks. None where no return has differed from any other."""
        span = float(max(np.ptp(self._range), np.abs(gains).max()))
        return bounded_interval(gains, -span, span, level) if span else NO_INTERVAL

    def take_snapshots(self, steps: set[int]) -> None:
        if self.snapshots is None or not (missing := steps - self.snapshots.keys()):
            return
        if max(missing) < self._rollouts.budget.left:
            seed = self.trajectory.seed
            actions = self.trajectory.actions
            replay = Request(seed, prefix=actions, horizon=max(missing) + 1)
            self.snapshots |= self._rollouts.here().play([replay], _Snapshots(missing))[0]

    def request(self, plan: ForkPlan, may_skip_ahead: bool = True) -> Request:
        trajectory = self.trajectory
        seed = trajectory.seed
        noise_seed = None
        if plan.replicate is not None:
            seed = EpisodeSeed(seed.seed, Purpose.FORK, plan.replicate, attempt=plan.step)
            noise_seed = seed.reset_seed()
            seed = replace(seed, reset=trajectory.seed.reset)
        snapshot = (self.snapshots or {}).get(plan.step) if may_skip_ahead else None
        prefix = [*trajectory.actions[: plan.step], *plan.prefix]
        controller: Controller = Mutating(range(plan.step, plan.step + plan.default_steps))
        if plan.run is not None or plan.has_nudge:
            is_handed_over = plan.run is not None and plan.run.kind == REFERENCE
            controller = RunController(
                plan.step,
                plan.run,
                trajectory.actions[max(plan.step - 1, 0)],
                self.with_reference if is_handed_over else replace(self.default, policy=None),
                self._rollouts.system.settings.stochastic,
                noise_seed or 0,
                plan.has_nudge,
            )
        return Request(
            seed,
            controller,
            prefix,
            horizon=len(prefix) + 1 if plan.peeks else None,
            fork=Fork(plan.step, 0, trajectory.views[plan.step], noise_seed, snapshot),
        )


def discounted(rewards: Any, discount: float) -> float:
    return float(np.dot(rewards, discount ** np.arange(len(rewards))))


@dataclass(frozen=True)
class _Snapshots(LazyReader):
    """Of one episode."""

    steps: set[int]

    def columns(self, moment: Moment) -> dict[str, Any]:
        if moment.steps[0] not in self.steps:
            return {"snapshot": objects([None])}
        return {"snapshot": objects([Snapshot.of(moment.envs[0], moment.seen[0], moment.infos[0])])}

    def result(self, request: Request, episodes: Episodes, env: Any) -> dict[int, Snapshot]:
        return {step: own for step, own in enumerate(episodes.steps["snapshot"]) if own}


@dataclass(frozen=True)
class _ForkReader(LazyReader):
    """A request with a horizon of its own is a peek."""

    discount: float
    watches_noise: bool

    def columns(self, moment: Moment) -> dict[str, Any]:
        marks, peeks = np.empty((2, len(moment.seen)), object)
        steps = moment.steps.tolist()
        for row, (request, step) in enumerate(zip(moment.requests, steps, strict=True)):
            if self.watches_noise and step == request.fork.step:
                marks[row] = noise_mark(moment.envs[row])
            if request.horizon and step == len(request.prefix):
                peeks[row] = situation(moment.envs[row]), copy(moment.infos[row].get("action_mask"))
        return {"mark": marks, "peek": peeks, "view": objects(moment.seen.each(fingerprint))}

    def result(self, request: Request, episodes: Episodes, env: Any) -> ForkResult:
        step = cast(Fork, request.fork).step
        steps = {name: own[step - request.start :] for name, own in episodes.steps.items()}
        rewards = steps["reward"]
        mark = next(iter(steps["mark"]), None)
        has_drawn = self.watches_noise and noise_mark(env) != mark
        if request.horizon:
            value = discounted(rewards[: len(request.prefix) - step], self.discount)
            reached, mask = episodes.steps["peek"][-1] or (None, None)
            return ForkResult(value, reached, mask, has_drawn)
        trace = len(rewards), episodes.steps["view"][-1]
        end = episodes.outcomes.labels[0], bool(episodes.outcomes.failed[0] == 1)
        return ForkResult(discounted(rewards, self.discount), trace, None, has_drawn, *end)
