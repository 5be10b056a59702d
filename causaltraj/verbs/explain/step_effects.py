"""Each step's effect and best action, from forks that take every default action there."""

import json
import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.errors import until_interrupted
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.defaults import DefaultAction
from causaltraj.stats.paired import cautious_half_width
from causaltraj.verbs.explain.forks import Forker, ForkPlan

MAX_ACTIONS = 32  # beyond this, each replicate draws one
# Of the budget, what has been spent when each stage ends. The margins get the rest.
PROBED, COVERED, REPLICATED = 0.08, 0.5, 0.7
PROBE_REPLICATES = 4
FIRST_REPLICATES = 8
MAX_REPLICATES = 400
STEPS_PER_BATCH = 16


class StepEffect(NamedTuple):
    effect: float
    half_width: float
    value: float  # of the episode's own action
    best_action: Any
    best_gain: float
    replicates: int


class StepEffects:
    def __init__(self, forker: Forker, default: DefaultAction, level: float) -> None:
        self._forker = forker
        self._default = default
        self._level = level
        self._trajectory = forker.trajectory
        # By step and replicate: the default actions, and the values of the own action and of those.
        self._found: dict[int, list[tuple[list[Any], list[float]]]] = {}
        self.is_noisy = True
        self._span = [math.inf, -math.inf]
        self._is_drawn = default.policy is None and any(
            default.is_drawn_once(self._last(t), self._info(t), MAX_ACTIONS)
            for t in range(len(self._trajectory))
        )

    @property
    def is_exact(self) -> bool:
        return not self.is_noisy and not self._is_drawn

    def measure(self, tolerance: float) -> dict[int, StepEffect]:
        """From coarse to fine, then with more replicates, as far as the budget goes."""
        budget = self._forker.budget
        self.is_noisy = self._has_noise(self._forker.spent + PROBED * budget)
        replicates = range(1 if self.is_exact else FIRST_REPLICATES)
        effects = dict[int, StepEffect]()
        until = (REPLICATED if self.is_exact else COVERED) * budget
        with until_interrupted() as self.interruption:
            while wanted := self._next_steps(effects, tolerance):
                done = self._play([(t, replicates) for t in wanted], until if effects else budget)
                if not done and not effects and len(replicates) > 2:
                    replicates = range(2)
                    continue
                effects |= {step: self._effect(step) for step in wanted[:done]}
                if done < len(wanted):
                    break
            while effects and not self.is_exact and replicates.stop < MAX_REPLICATES:
                replicates = range(replicates.stop, replicates.stop + max(1, replicates.stop // 4))
                done = self._play([(t, replicates) for t in effects], REPLICATED * budget)
                if done < len(effects):
                    break
        if self.interruption and not effects:
            raise KeyboardInterrupt
        return {step: self._effect(step) for step in effects}

    def _last(self, step: int) -> Any:
        return self._trajectory.actions[step - 1] if step else None

    def _info(self, step: int) -> dict[str, Any]:
        return {"action_mask": self._trajectory.masks[step]}

    def options(self, step: int, replicate: int, most: int = MAX_ACTIONS) -> list[Any]:
        seed = EpisodeSeed(self._trajectory.seed.seed, Purpose.PILOT, replicate, attempt=step)
        draws = next(seed.step_draws(len(self._default.space.low)))
        return self._default.options(draws, self._last(step), self._info(step), most)

    def _forks(self, step: int, actions: Iterable[Any], replicate: int) -> list[ForkPlan]:
        return [ForkPlan(step, () if a is None else (a,), 1, replicate) for a in actions]

    def _has_noise(self, until: float) -> bool:
        """Test whether rollouts are stochastic."""
        trajectory = self._trajectory
        seen = {(step, 0): trajectory.own_result(step) for step in range(len(trajectory))}
        for step in coarse_to_fine(len(trajectory)):
            actions = [trajectory.actions[step], *self.options(step, 0)]
            groups = [
                self._forks(step, actions, MAX_REPLICATES + r) for r in range(PROBE_REPLICATES)
            ]
            # The first step gets its two replicates whatever they cost.
            found = (
                self._forker.play(groups, until)
                if step
                else self._forker.play(groups[:2], math.inf)
            )
            for results in found:
                if any(seen.setdefault((step, n), e) != e for n, e in enumerate(results)):
                    return True
            if not found:
                return step == 0
        return False

    def _play(self, wanted: Sequence[tuple[int, range]], until: float) -> int:
        """How many of the `wanted` steps and replicates could be played."""
        plans = [
            [(step, r, self.options(step, r)) for r in replicates] for step, replicates in wanted
        ]
        groups = [
            [
                f
                for step, r, options in plan
                for f in self._forks(step, self._unknown(step, options), r)
            ]
            for plan in plans
        ]
        found = self._forker.play(groups, until)
        for plan, results in zip(plans, found, strict=False):
            values = iter(result.value for result in results)
            for step, _, options in plan:
                own = (
                    next(values)
                    if self.is_noisy
                    else self._trajectory.value(self._trajectory.rewards[step:])
                )
                row = [own, *(own if self._is_own(step, a) else next(values) for a in options)]
                self._found.setdefault(step, []).append((options, row))
                self._span = [min(self._span[0], *row), max(self._span[1], *row)]
        return len(found)

    def _is_own(self, step: int, action: Any) -> bool:
        return bool(np.array_equal(action, self._trajectory.actions[step]))

    def _unknown(self, step: int, options: Sequence[Any]) -> list[Any]:
        own = [self._trajectory.actions[step]] * self.is_noisy
        return own + [action for action in options if not self._is_own(step, action)]

    def _effect(self, step: int) -> StepEffect:
        options, rows = zip(*self._found[step], strict=True)
        values = np.array(rows)
        own = self._trajectory.actions[step]
        n = len(rows)
        gains = values[:, 1:] - values[:, :1]
        gains[np.abs(gains) <= 1e-11 * np.abs(values).max()] = 0
        effects = -gains.mean(axis=1)
        span = self._span[1] - self._span[0]
        width = 0.0 if self.is_exact else cautious_half_width(effects, span, self._level)
        best = own
        best_gain = 0.0
        if not self.is_noisy and gains.max() > 0:
            row, place = np.unravel_index(gains.argmax(), gains.shape)
            best = options[row][place]
            best_gain = gains.max()
        elif self.is_noisy and not self._is_drawn:
            # Another action must be better beyond doubt, allowing for its being the best of many.
            place = gains.mean(axis=0).argmax()
            level = 1 - (1 - self._level) / gains.shape[1]
            if gains[:, place].mean() > cautious_half_width(gains[:, place], span, level):
                best = options[0][place]
                best_gain = gains[:, place].mean()
        return StepEffect(
            effects.mean() + 0.0, width, values[:, 0].mean(), best, float(best_gain), n
        )

    def outlooks(self, effects: dict[int, StepEffect]) -> dict[int, float]:
        """By step, the episode's expected return if the best action is taken there."""
        trajectory = self._trajectory
        return {
            t: trajectory.value(trajectory.rewards[:t])
            + trajectory.discount**t * (e.value + e.best_gain)
            for t, e in sorted(effects.items())
        }

    def lost_step(self, effects: dict[int, StepEffect], tolerance: float) -> int | None:
        """The last step from which half of what was lost could still be expected back.

        A situation that the episode has been in before does not count: a loop is lost on entry.
        """
        views = self._trajectory.views
        final = self._trajectory.value(self._trajectory.rewards)
        first = {view: step for step, view in reversed(list(enumerate(views)))}
        outlooks = self.outlooks(effects)
        loss = max(outlooks.values(), default=final) - final
        hopeful = [t for t, outlook in outlooks.items() if outlook - final >= loss / 2]
        if loss <= tolerance:
            return None
        is_stuck = self.is_exact and len(first) < len(views)
        return max([t for t in hopeful if first[views[t]] == t or not is_stuck] or hopeful)

    def _next_steps(self, effects: dict[int, StepEffect], tolerance: float) -> list[int]:
        """The middles of the widest gaps, and first of those in which the outlook changes."""
        if not effects:
            return list(dict.fromkeys((0, len(self._trajectory) - 1)))
        outlooks = self.outlooks(effects)
        lost = self.lost_step(effects, tolerance)
        span = np.ptp(list(outlooks.values())) or 1
        gaps = {
            (a + b) // 2: math.inf
            if a == lost
            else (b - a) * (1 + 4 * abs(outlooks[a] - outlooks[b]) / span)
            for a, b in pairwise(outlooks)
            if b - a > 1
        }
        count = int(np.clip(len(effects) // 3, 1, STEPS_PER_BATCH))
        return sorted(gaps, key=gaps.__getitem__, reverse=True)[:count]


def coarse_to_fine(length: int) -> list[int]:
    """All steps, ordered so that any first few are spread over the episode."""
    return sorted(range(length), key=lambda step: -(step & -step) if step else -math.inf)


def action_text(action: Any) -> str:
    if not np.ndim(action):
        return str(action)
    values = np.asarray(action)
    return json.dumps(
        (values.astype(float).round(6) if values.dtype.kind == "f" else values.astype(int)).tolist()
    )
