"""Tuning all broad shifts at once, by evolution strategies with antithetic pairs.

Each seed is played twice, with opposite random changes. The paired differences, regressed on the
signs, give every shift's effect from the same episodes.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from causaltraj.core.types import Array
from causaltraj.edits.edits import (
    SCALE_ACTION,
    SHIFT_ACTION,
    SHIFT_INPUT,
    WHOLE_ACTION,
    Edit,
    action_targets,
)
from causaltraj.edits.patches import Fix, Patches
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.stats.performance import failure_cost
from causaltraj.trials.evolution import MAX_GENERATIONS, PAIRS, EvolutionStrategy, settled
from causaltraj.verbs.debug.edit_space import EditSpace, rounded
from causaltraj.verbs.debug.race import Move, Races, patches_for

# The size of a random change: of an input's spread, of half an action's range, and of a log scale.
INPUT_SIGMA, ACTION_SIGMA, SCALE_SIGMA = 0.15, 0.075, 0.075
LEARNING_RATE = 2.0
SHRINKAGE = 0.1  # toward no shift at each round, which keeps idle shifts from wandering
MIN_EPISODES = 200
# Of the steps, for tuning all shifts, for finding the useful ones, and for tuning those again.
TUNING, SCREENING, REFITTING = 0.5, 0.25, 0.25
MAX_SHIFTS = 5
KEPT_SHARE = 0.85  # of the useful shifts' summed effects


class Shifts:
    """A point has a coordinate for each shift, in units of its random change."""

    def __init__(
        self,
        races: Races,
        space: EditSpace,
        seeds: Iterator[EpisodeSeed],
        unedited: Outcomes,
    ) -> None:
        rollouts = races.rollouts
        self._accepted = races.accepted
        self._guard = races.guard
        self._unedited = unedited
        self._rollouts = rollouts
        self._space = space
        self._strategy = EvolutionStrategy(
            rollouts, seeds, space.rng, self._controller, self._scores
        )
        self._units = list(_units(space))

    def proposals(self, steps: float, length: float) -> list[Move]:
        """The useful shifts together, and the most useful alone."""
        if not self._units or steps < MIN_EPISODES * self._rollouts.width * length:
            return []
        everywhere = np.ones(len(self._units), bool)
        point = self._tuned(np.zeros(len(self._units)), everywhere, TUNING * steps, LEARNING_RATE)
        if not (useful := self._useful(point, SCREENING * steps)):
            return []
        is_kept = np.isin(np.arange(len(point)), useful)
        point = self._tuned(point * is_kept, is_kept, REFITTING * steps, LEARNING_RATE / 2)
        fixes = self._fixes(point, useful)
        return [Move(own) for own in (fixes, fixes[:1]) if own]

    def _fixes(self, point: Array, indices: Sequence[int]) -> tuple[Fix, ...]:
        edits = (self._edit(index, point[index]) for index in indices if point[index])
        return tuple((self._space.always(_rounded(edit)),) for edit in edits)

    def _tuned(self, point: Array, is_free: Array, steps: float, rate: float) -> Array:
        shrinkage = SHRINKAGE * rate / LEARNING_RATE
        return settled(self._strategy.path(point, steps, rate, shrinkage, is_free))

    def _useful(self, point: Array, steps: float) -> list[int]:
        """The largest shifts need not be the most useful, so each is switched on and off."""
        candidates = np.argsort(-np.abs(point), kind="stable")[: 2 * MAX_SHIFTS]
        candidates = candidates[point[candidates] != 0]
        if not len(candidates):
            return []
        signs = self._space.rng.choice([-1, 1], (PAIRS * MAX_GENERATIONS // 2, len(point)))
        chosen = point * np.isin(np.arange(len(point)), candidates)
        gaps = self._strategy.differences(chosen * (signs > 0), chosen * (signs < 0), steps)
        design = signs[: len(gaps), candidates]
        effects = np.linalg.solve(design.T @ design + np.eye(len(candidates)), design.T @ gaps)
        order = np.argsort(-effects, kind="stable")[: min(MAX_SHIFTS, (effects > 0).sum())]
        before = np.cumsum(effects[order]) - effects[order]
        return list(candidates[order[before < KEPT_SHARE * effects[order].sum()]])

    def _scores(self, played: Outcomes) -> Array:
        failed = self._guard.watch(self._unedited, played).rates[0].after
        return played.returns - failure_cost(played.returns) * failed

    def _controller(self, point: Array) -> Patches:
        edits = (self._edit(index, point[index]) for index in np.flatnonzero(point).tolist())
        fix = tuple(map(self._space.always, edits))
        return patches_for(self._rollouts.system, [*self._accepted, fix])

    def _edit(self, index: int, coordinate: float) -> Edit:
        unit = self._units[index]
        amount = float(coordinate * unit.amount)
        return unit._replace(amount=math.exp(amount) if unit.kind == SCALE_ACTION else amount)


def _units(space: EditSpace) -> Iterator[Edit]:
    for name, (place, values) in space.inputs.items():
        yield Edit(SHIFT_INPUT, name, INPUT_SIGMA * float(values.std()), place)
    actions = space.space
    if actions.is_continuous:
        yield Edit(SCALE_ACTION, WHOLE_ACTION, SCALE_SIGMA)
        for target, low, high in zip(
            action_targets(actions), actions.low, actions.high, strict=True
        ):
            yield Edit(SHIFT_ACTION, target, ACTION_SIGMA * (high - low) / 2)


def _rounded(edit: Edit) -> Edit:
    is_scale = edit.kind == SCALE_ACTION
    return edit._replace(amount=round(edit.amount, 2) if is_scale else rounded(edit.amount))
