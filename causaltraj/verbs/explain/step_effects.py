"""Each step's effect and best action, from forks that take every default action there."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from causaltraj.logs.streams import DEFAULT_DRAW, EpisodeSeed, Purpose
from causaltraj.verbs.explain.forks import Forker, ForkPlan
from causaltraj.verbs.explain.runs import nudged

MAX_ACTIONS = 32  # beyond this, each replicate draws one
COVERING_SHARE = 0.7  # of the steps; the rest go to more replicates
PROBE_REPLICATES = 2
MAX_PROBED_STEPS = 16
FIRST_REPLICATES = 8
MAX_REPLICATES = 400
STEPS_PER_BATCH = 16


class StepEffect(NamedTuple):
    effect: float
    ci_low: float
    ci_high: float
    best_action: Any
    best_gain: float
    replicates: int


class StepEffects:
    def __init__(self, forker: Forker, level: float) -> None:
        self._forker = forker
        self._default = default = forker.default
        self._level = level
        self._trajectory = forker.trajectory
        # By step and replicate: the default actions, and the values of the own action and of those.
        self._found: dict[int, list[tuple[list[Any], list[float]]]] = {}
        self.retested: dict[int, float] = {}  # by step, its better action's gain on fresh forks
        self._is_drawn = default.policy is None and any(
            default.is_drawn_once(self._last(t), self._trajectory.masks[t], MAX_ACTIONS)
            for t in range(len(self._trajectory))
        )

    @property
    def is_noisy(self) -> bool:
        return not self._forker.is_deterministic

    @property
    def is_exact(self) -> bool:
        return not self.is_noisy and not self._is_drawn

    @property
    def effects(self) -> dict[int, StepEffect]:
        return {step: self._effect(step) for step in sorted(self._found)}

    def covering_cost(self) -> float:
        """About the steps that it takes to measure every step once."""
        forks = FIRST_REPLICATES * max(len(self.options(0, 0)), 2) * len(self._trajectory)
        return forks * self._forker.fork_cost / COVERING_SHARE

    def measure(self, first_steps: Sequence[int], until: float) -> None:
        """Those steps, the others from coarse to fine, and then all with more replicates."""
        forker = self._forker
        steps = list(dict.fromkeys([*first_steps, *coarse_to_fine(len(self._trajectory))]))
        replicates = range(1 if self.is_exact else FIRST_REPLICATES)
        share = 1 if self.is_exact else COVERING_SHARE
        covered = forker.spent + share * (until - forker.spent)
        for start in range(0, len(steps), STEPS_PER_BATCH):
            wanted = [(step, replicates) for step in steps[start : start + STEPS_PER_BATCH]]
            if self._play(wanted, covered) < len(wanted):
                break
        if not self._found and not self.is_exact:
            replicates = range(2)
            self._play([(steps[0], replicates)], forker.budget)
        while self._found and not self.is_exact and replicates.stop < MAX_REPLICATES:
            replicates = range(replicates.stop, replicates.stop + max(1, replicates.stop // 4))
            if self._play([(step, replicates) for step in self._found], until) < len(self._found):
                break

    def _last(self, step: int) -> Any:
        return self._trajectory.actions[step - 1] if step else None

    def options(self, step: int, replicate: int) -> list[Any]:
        seed = EpisodeSeed(self._trajectory.seed.seed, Purpose.PILOT, replicate, attempt=step)
        draws = seed.step_rng(0, 0).random(DEFAULT_DRAW + len(self._default.space.low))
        mask = self._trajectory.masks[step]
        return self._default.options(draws, self._last(step), mask, MAX_ACTIONS)

    def _forks(self, step: int, actions: Iterable[Any], replicate: int) -> list[ForkPlan]:
        return [ForkPlan(step, () if a is None else (a,), 1, replicate) for a in actions]

    def shows_no_noise(self, until: float) -> bool:
        """Do forks under other noise draw no random number, and end as the others did?"""
        trajectory = self._trajectory
        for step in coarse_to_fine(len(trajectory))[:MAX_PROBED_STEPS]:
            actions = [trajectory.actions[step], *self.options(step, 0)]
            replicates = range(MAX_REPLICATES, MAX_REPLICATES + PROBE_REPLICATES)
            groups = [self._forks(step, actions, replicate) for replicate in replicates]
            # The first step gets its replicates whatever they cost.
            found = self._forker.play(groups, until if step else math.inf)
            if len(found) < len(groups):
                return step > 0 and not self._forker.has_drawn
            first, *others = found
            is_same = first[0][:2] == trajectory.own_result(step)[:2] and all(
                o == first for o in others
            )
            if self._forker.has_drawn or not is_same:
                return False
        return True

    def _play(self, wanted: Sequence[tuple[int, range]], until: float) -> int:
        """How many of the `wanted` steps and replicates could be played."""
        plans = [
            [(step, r, self.options(step, r)) for r in replicates] for step, replicates in wanted
        ]
        groups = [[fork for one in plan for fork in self._unknown(*one)] for plan in plans]
        found = self._forker.play(groups, until)
        for plan, results in zip(plans, found, strict=False):
            values = iter(result.value for result in results)
            for step, _, options in plan:
                own = next(values) if self.is_noisy else self._trajectory.own_result(step).value
                row = [own, *(own if self._is_own(step, a) else next(values) for a in options)]
                self._found.setdefault(step, []).append((options, row))
        return len(found)

    def _is_own(self, step: int, action: Any) -> bool:
        return bool(np.array_equal(action, self._trajectory.actions[step]))

    def _unknown(self, step: int, replicate: int, options: Sequence[Any]) -> list[ForkPlan]:
        own = [self._trajectory.actions[step]] * self.is_noisy
        if self._default.space.is_continuous:
            own = [nudged(own[0], self._default.space, replicate)]
        others = [action for action in options if not self._is_own(step, action)]
        return self._forks(step, own + others, replicate)

    def _effect(self, step: int) -> StepEffect:
        options, rows = zip(*self._found[step], strict=True)
        values = np.array(rows)
        gains = values[:, 1:] - values[:, :1]
        gains[np.abs(gains) <= 1e-11 * np.abs(values).max()] = 0
        effects = -gains.mean(axis=1)
        effect = effects.mean() + 0.0
        interval = self._forker.gain_interval
        low, high = (effect, effect) if self.is_exact else interval(effects, self._level)
        best = self._trajectory.actions[step]
        best_gain = 0.0
        if not self.is_noisy and gains.max() > 0:
            row, place = np.unravel_index(gains.argmax(), gains.shape)
            best = options[row][place]
            best_gain = gains.max()
        elif self.is_noisy and not self._is_drawn:
            # Another action must be better beyond doubt, allowing for its being the best of many.
            place = gains.mean(axis=0).argmax()
            level = 1 - (1 - self._level) / gains.shape[1]
            if interval(gains[:, place], level)[0] > 0 and self.retested.get(step, 1):
                best = options[0][place]
                best_gain = self.retested.get(step, gains[:, place].mean())
        return StepEffect(effect, low, high, best, float(best_gain), len(rows))


def coarse_to_fine(length: int) -> list[int]:
    """All steps, ordered so that any first few are spread over the episode."""
    return sorted(range(length), key=lambda step: -(step & -step) if step else -math.inf)
