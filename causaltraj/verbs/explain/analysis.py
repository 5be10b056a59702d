"""All that forks show of one episode, in the order in which it matters."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.stops import until_stopped
from causaltraj.core.types import Array
from causaltraj.rollout.first_step import at_first_step
from causaltraj.rollout.requests import Episodes
from causaltraj.rollout.service import Rollouts
from causaltraj.simulators.snapshots import situation
from causaltraj.stats.paired import Gain
from causaltraj.verbs.explain.forks import Forker, NoiseFound
from causaltraj.verbs.explain.margins import Margins
from causaltraj.verbs.explain.outlook import CONFIRMING, MEASURING, Outlook
from causaltraj.verbs.explain.runs import HOLD, Run
from causaltraj.verbs.explain.step_effects import StepEffects

FINALISTS = 4
NEARLY = 0.95  # of the best gain, which a shorter or later run must keep to be preferred
CHOOSING_SHARE = 0.35
MAX_REPLICATES = 400
FIRST_FINAL_REPLICATE = MEASURING + 5000
# Each stage's share of the steps that are left when it starts. The margins get the rest.
FOR_PROBING, FOR_OUTLOOK, FOR_FALL, FOR_RESCUE, FOR_EFFECTS = 0.04, 0.5, 0.25, 0.35, 0.4
MAX_RESERVED = 0.6
FOR_EXACT_OUTLOOK, FOR_EXACT_EFFECTS = 0.45, 0.7


class Tested(NamedTuple):
    step: int
    run: Run
    gains: Array  # over the policy, on forks that chose nothing
    low: float
    high: float

    @property
    def gain(self) -> float:
        return float(self.gains.mean())

    @property
    def is_confirmed(self) -> bool:
        return self.low > 0


def best_rescue(
    outlook: Outlook, forker: Forker, lost: tuple[int, int] | None, level: float, until: float
) -> Tested | None:
    points = {step: point for step, point in outlook.points.items() if point.run is not None}
    if forker.is_deterministic and lost is not None:
        points = {step: point for step, point in points.items() if step <= lost[1]}
    gains = {step: point.gains for step, point in points.items()}
    runs: dict[int, Any] = {step: point.run for step, point in points.items()}
    if not gains:
        return None
    if forker.is_deterministic:
        step = _preferred({step: own[0] for step, own in gains.items()}, runs)
        gain = float(gains[step][0])
        return Tested(step, runs[step], gains[step], gain, gain)

    finalists = sorted(gains, key=lambda step: -_lower(gains[step]))[:FINALISTS]
    forks = (until - forker.spent) / forker.fork_cost
    count = int(np.clip(CHOOSING_SHARE * forks / 2 / len(finalists), 1, MAX_REPLICATES / 4))
    pairs = {step: [None, runs[step]] for step in finalists}
    replicates = range(FIRST_FINAL_REPLICATE, FIRST_FINAL_REPLICATE + count)
    for step, values in outlook.values(pairs, replicates, until).items():
        gains[step] = np.r_[gains[step], values[:, 1] - values[:, 0]]
    step = _preferred({step: _lower(gains[step]) for step in finalists}, runs)

    count = int(np.clip((until - forker.spent) / forker.fork_cost / 2, 4, MAX_REPLICATES))
    replicates = range(CONFIRMING, CONFIRMING + count)
    for values in outlook.values({step: pairs[step]}, replicates, forker.budget).values():
        found = values[:, 1] - values[:, 0]
        return Tested(step, runs[step], found, *forker.gain_interval(found, level))
    return Tested(step, runs[step], gains[step], -math.inf, math.inf)


def _lower(gains: Array) -> float:
    gain = Gain.by_student(gains)
    return gain.mean - gain.std_error


def _preferred(gains: dict[int, float], runs: dict[int, Run]) -> int:
    best = max(gains.values())
    near = [step for step, gain in gains.items() if gain >= min(best, NEARLY * best)]
    return min(near, key=lambda step: (runs[step].length, -gains[step], -step))


class Analysis:
    def __init__(
        self, rollouts: Rollouts, forker: Forker, level: float, tolerance: float, stake: float
    ) -> None:
        self.forker = forker
        self.tolerance = tolerance
        self._rollouts = rollouts
        self._level = level
        self._stake = stake
        self._start_afresh()

    def _start_afresh(self) -> None:
        forker = self.forker
        self.outlook = Outlook(forker, self._level, self.tolerance)
        self.steps = StepEffects(forker, self._level)
        self.margins = Margins(forker, self.tolerance, self._stake)
        self.tested: Tested | None = None
        self.rescued: Episodes | None = None

    def run(self) -> list[str]:
        """Gives a note if it was interrupted."""
        forker = self.forker
        with until_stopped() as interruption:
            forker.is_deterministic = self._may_be_deterministic() and self.steps.shows_no_noise(
                forker.until(FOR_PROBING)
            )
            if forker.is_deterministic:
                with suppress(NoiseFound):
                    self._start_afresh()
                    self._measure_exactly()
            if not forker.is_deterministic:
                self._start_afresh()
                self._measure_by_replicates()
        return interruption

    def _may_be_deterministic(self) -> bool:
        """Box actions are nudged, which is noise."""
        return self.is_policy_fixed and not self.forker.default.space.is_continuous

    @property
    def is_policy_fixed(self) -> bool:
        """One that is handed generators may draw from them, which cannot be watched."""
        simulator = self._rollouts.simulator
        reference = self.forker.with_reference.actor(self._rollouts.system.settings.stochastic)
        actors = filter(None, (*simulator.actors, reference))
        may_draw = any(actor.sampled or not (actor.pure or actor.is_function) for actor in actors)
        may_draw |= self._rollouts.system.is_disturbed_at_random
        return not may_draw and self._rollouts.reproducible.policy

    def _measure_exactly(self) -> None:
        forker = self.forker
        self.outlook.measure(forker.until(FOR_EXACT_OUTLOOK))
        self._rescue(forker.budget)
        self.steps.measure(self._first_steps(), forker.until(FOR_EXACT_EFFECTS))
        for step, effect in self.steps.effects.items():
            action = effect.best_action
            if action is not None:
                held = action if isinstance(action, int) else tuple(action.ravel().tolist())
                self.outlook.add_exact(step, Run(HOLD, 1, held), effect.best_gain)
        self._rescue(forker.budget)
        self._measure_margins()

    def _measure_by_replicates(self) -> None:
        forker = self.forker
        # Where the budget can cover most steps' effects, those get a share of their own.
        reserved = self.steps.covering_cost()
        left = forker.budget - forker.spent
        reserved = min(reserved, MAX_RESERVED * left) if reserved < 2 * left else 0
        self.outlook.measure(forker.until(FOR_OUTLOOK) - FOR_OUTLOOK * reserved)
        self.outlook.sharpen(forker.until(FOR_FALL) - FOR_FALL * reserved)
        self._rescue(forker.until(FOR_RESCUE) - FOR_RESCUE * reserved)
        self.steps.measure(
            self._first_steps(), max(forker.until(FOR_EFFECTS), forker.spent + reserved)
        )
        self._measure_margins()

    def _first_steps(self) -> list[int]:
        return [*(self.outlook.lost() or ()), *([self.tested.step] if self.tested else ())]

    def _rescue(self, until: float) -> None:
        tested = best_rescue(self.outlook, self.forker, self.outlook.lost(), self._level, until)
        is_new = tested is not None and tested[:2] != (self.tested or ())[:2]
        self.tested = tested
        if tested is not None and not tested.is_confirmed:
            self.outlook.doubt_runs(is_refuted=tested.gain <= self.tolerance)
        elif is_new and tested is not None:
            self.rescued = self.forker.episode_of(tested.step, tested.run)

    def _measure_margins(self) -> None:
        """Once the episode is lost there is nothing left to lose, and so no margin."""
        rollouts = self._rollouts
        trajectory = self.forker.trajectory
        is_enumerable = (
            self.steps.is_exact
            and rollouts.simulator.actor.is_stateless
            and not rollouts.system.disturbances
            and self.forker.default.rule == "random"
            and rollouts.budget.left > 0
            and at_first_step(
                rollouts, trajectory.seed, lambda _, env, info: situation(env) is not None
            )
        )
        end = (self.outlook.lost() or [len(trajectory)])[0]
        self.margins.measure(self.steps.effects, end, is_enumerable)
