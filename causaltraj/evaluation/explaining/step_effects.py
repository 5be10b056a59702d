"""Each step's effect and best action, from forks that take every default action there."""

import json
import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from causaltraj.core.types import Array
from causaltraj.evaluation.explaining.forker import Ending, Fork, Forker
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.defaults import DefaultAction

MOST_ACTIONS = 32  # beyond this, each replicate draws one
# Of the budget, what has been spent when each stage ends. The margins get the rest.
PROBED, COVERED, REPLICATED = 0.08, 0.5, 0.7
PROBE_REPLICATES, FIRST_REPLICATES, MOST_REPLICATES = 4, 8, 400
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
        self._forker, self._default, self._level = forker, default, level
        self._course = forker.course
        # By step and replicate: the default actions, and the values of the own action and of those.
        self._found: dict[int, list[tuple[list[Any], list[float]]]] = {}
        self.is_noisy, self._span = True, [math.inf, -math.inf]
        self._is_drawn = default.policy is None and any(
            default.is_drawn_once(self._last(t), self._info(t), MOST_ACTIONS)
            for t in range(len(self._course))
        )

    @property
    def is_exact(self) -> bool:
        return not self.is_noisy and not self._is_drawn

    def measure(self, tolerance: float) -> dict[int, StepEffect]:
        """From coarse to fine, then with more replicates, as far as the budget goes."""
        budget = self._forker.budget
        self.is_noisy = self._has_noise(self._forker.spent + PROBED * budget)
        replicates, effects = (
            range(1 if self.is_exact else FIRST_REPLICATES),
            dict[int, StepEffect](),
        )
        until = (REPLICATED if self.is_exact else COVERED) * budget
        while wanted := self._next_steps(effects, tolerance):
            done = self._play([(t, replicates) for t in wanted], until if effects else budget)
            if not done and not effects and len(replicates) > 2:
                replicates = range(2)
                continue
            effects |= {step: self._effect(step) for step in wanted[:done]}
            if done < len(wanted):
                break
        while effects and not self.is_exact and replicates.stop < MOST_REPLICATES:
            replicates = range(replicates.stop, replicates.stop + max(1, replicates.stop // 4))
            if self._play([(t, replicates) for t in effects], REPLICATED * budget) < len(effects):
                break
        return {step: self._effect(step) for step in effects}

    def _last(self, step: int) -> Any:
        return self._course.actions[step - 1] if step else None

    def _info(self, step: int) -> dict[str, Any]:
        return {"action_mask": self._course.masks[step]}

    def options(self, step: int, replicate: int, most: int = MOST_ACTIONS) -> list[Any]:
        seed = EpisodeSeed(self._course.seed.seed, Purpose.PILOT, replicate, attempt=step)
        draws = next(seed.step_draws(len(self._default.space.low)))
        return self._default.options(draws, self._last(step), self._info(step), most)

    def _forks(self, step: int, actions: Iterable[Any], replicate: int) -> list[Fork]:
        return [Fork(step, () if a is None else (a,), 1, replicate) for a in actions]

    def _has_noise(self, until: float) -> bool:
        """Do forks end otherwise when their noise is another?"""
        course, seen = self._course, dict[tuple[int, int], Ending]()
        for step in range(len(course)):
            trace = (len(course) - step, course.views[-1])
            seen[step, 0] = Ending(course.value(course.rewards[step:]), trace)
        for step in coarse_to_fine(len(course)):
            actions = [course.actions[step], *self.options(step, 0)]
            groups = [
                self._forks(step, actions, MOST_REPLICATES + r) for r in range(PROBE_REPLICATES)
            ]
            # The first step gets its two replicates whatever they cost.
            found = (
                self._forker.play(groups, until)
                if step
                else self._forker.play(groups[:2], math.inf)
            )
            for endings in found:
                if any(seen.setdefault((step, n), e) != e for n, e in enumerate(endings)):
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
        for plan, endings in zip(plans, found, strict=False):
            values = iter(ending.value for ending in endings)
            for step, _, options in plan:
                own = (
                    next(values)
                    if self.is_noisy
                    else self._course.value(self._course.rewards[step:])
                )
                row = [own, *(own if self._is_own(step, a) else next(values) for a in options)]
                self._found.setdefault(step, []).append((options, row))
                self._span = [min(self._span[0], *row), max(self._span[1], *row)]
        return len(found)

    def _is_own(self, step: int, action: Any) -> bool:
        return bool(np.array_equal(action, self._course.actions[step]))

    def _unknown(self, step: int, options: Sequence[Any]) -> list[Any]:
        own = [self._course.actions[step]] * self.is_noisy
        return own + [action for action in options if not self._is_own(step, action)]

    def _effect(self, step: int) -> StepEffect:
        options, rows = zip(*self._found[step], strict=True)
        values, own, n = np.array(rows), self._course.actions[step], len(rows)
        gains = values[:, 1:] - values[:, :1]
        gains[np.abs(gains) <= 1e-11 * np.abs(values).max()] = 0
        effects, span = -gains.mean(axis=1), self._span[1] - self._span[0]
        width = 0.0 if self.is_exact else _half_width(effects, span, self._level)
        best, best_gain = own, 0.0
        if not self.is_noisy and gains.max() > 0:
            row, place = np.unravel_index(gains.argmax(), gains.shape)
            best, best_gain = options[row][place], gains.max()
        elif self.is_noisy and not self._is_drawn:
            # Another action must be better beyond doubt, allowing for its being the best of many.
            place, level = gains.mean(axis=0).argmax(), 1 - (1 - self._level) / gains.shape[1]
            if gains[:, place].mean() > _half_width(gains[:, place], span, level):
                best, best_gain = options[0][place], gains[:, place].mean()
        return StepEffect(
            effects.mean() + 0.0, width, values[:, 0].mean(), best, float(best_gain), n
        )

    def outlooks(self, effects: dict[int, StepEffect]) -> dict[int, float]:
        """By step, the episode's expected return if the best action is taken there."""
        course = self._course
        return {
            t: course.value(course.rewards[:t]) + course.discount**t * (e.value + e.best_gain)
            for t, e in sorted(effects.items())
        }

    def lost_step(self, effects: dict[int, StepEffect], tolerance: float) -> int | None:
        """The last step from which half of what was lost could still be expected back.

        A situation that the episode has been in before does not count: a loop is lost on entry.
        """
        views, final = self._course.views, self._course.value(self._course.rewards)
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
            return list(dict.fromkeys((0, len(self._course) - 1)))
        outlooks, lost = self.outlooks(effects), self.lost_step(effects, tolerance)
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


def _half_width(values: Array, span: float, level: float) -> float:
    """Student's, with half an observation at each end of the range: equal values prove little."""
    n = len(values)
    squares = np.sum((values - values.mean()) ** 2) + span**2
    return float(
        stats.t.ppf((1 + level) / 2, n) * math.sqrt(squares) / (n + 1) * math.sqrt((n + 1) / n)
    )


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
