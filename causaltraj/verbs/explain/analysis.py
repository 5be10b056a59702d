"""All that forks show of one episode, in the order in which it matters."""

from contextlib import suppress

from causaltraj.core.stops import until_stopped
from causaltraj.rollout.first_step import at_first_step
from causaltraj.rollout.service import Rollouts
from causaltraj.simulators.snapshots import situation
from causaltraj.verbs.explain.account import (
    Account,
    Start,
    Tested,
    account_of,
    best_rescue,
    fresh_test,
)
from causaltraj.verbs.explain.forks import Forker, NoiseFound
from causaltraj.verbs.explain.margins import Margins
from causaltraj.verbs.explain.outlook import Outlook
from causaltraj.verbs.explain.runs import HOLD, Run
from causaltraj.verbs.explain.stakes import Stakes
from causaltraj.verbs.explain.step_effects import StepEffects

# Each stage's share of the steps that are left when it starts. The margins get the rest.
FOR_PROBING, FOR_OUTLOOK, FOR_LATER, FOR_FALL, FOR_RESCUE = 0.04, 0.4, 0.35, 0.2, 0.5
FOR_EFFECTS = 0.55
FOR_EXACT_OUTLOOK, FOR_EXACT_EFFECTS = 0.45, 0.7


class Analysis:
    def __init__(self, rollouts: Rollouts, forker: Forker, level: float, stakes: Stakes) -> None:
        self.forker = forker
        self._rollouts = rollouts
        self._level = level
        self.stakes = stakes
        self._start_afresh()

    def _start_afresh(self) -> None:
        forker = self.forker
        self.outlook = Outlook(forker, self._level, self.stakes)
        self.steps = StepEffects(forker, self._level)
        self.margins = Margins(forker, self.stakes.tolerance, self.stakes.span)
        self.tested: Tested | None = None
        self.account = Account()
        self.margins_end = 0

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
        self._settle(forker.budget)  # in case the rest is cut short
        self.steps.measure(self._first_steps(), forker.until(FOR_EXACT_EFFECTS))
        for (step, run), gain in self._single_actions().items():
            self.outlook.add_exact(step, run, gain)
        self._settle(forker.budget)
        self._measure_margins()

    def _measure_by_replicates(self) -> None:
        forker = self.forker
        self.outlook.measure(forker.until(FOR_OUTLOOK))
        self.outlook.search_later(forker.until(FOR_LATER))
        self.outlook.sharpen(forker.until(FOR_FALL))
        self._settle(forker.until(FOR_RESCUE))
        self.steps.measure(self._first_steps(), forker.until(FOR_EFFECTS))
        self._challenge()
        self._measure_margins()

    def _challenge(self) -> None:
        """A single action that seems to gain more than the rescue is tested in its turn."""
        forker, known = self.forker, self.account.rescue
        rivals = {
            s: gain
            for s, gain in self._single_actions().items()
            if gain > (known.gain if known else self.stakes.tolerance)
        }
        if start := max(rivals, key=rivals.__getitem__, default=None):
            tested = fresh_test(self.outlook, forker, start, self._level, forker.until(FOR_RESCUE))
            if tested.is_confirmed and tested.gain > (known.gain if known else 0):
                self._accept(tested)
            elif tested.rescued:
                self.steps.retested[tested.step] = tested.gain * tested.is_confirmed

    def _first_steps(self) -> list[int]:
        return list(self.account.stretch or ())

    def _single_actions(self) -> dict[Start, float]:
        """The better actions that the steps' effects have shown, with their gains."""
        return {
            (
                step,
                Run(HOLD, 1, own if isinstance(own, int) else tuple(own.ravel().tolist())),
            ): effect.best_gain
            for step, effect in self.steps.effects.items()
            if effect.best_gain > 0 and (own := effect.best_action) is not None
        }

    def _settle(self, until: float) -> None:
        outlook, forker = self.outlook, self.forker
        tested = best_rescue(outlook, forker, self._level, until)
        if tested is not None and not tested.is_confirmed:
            outlook.doubt_runs(is_refuted=tested.gain <= self.stakes.tolerance)
            outlook.sharpen(forker.until(FOR_FALL))
        self._accept(tested)

    def _accept(self, tested: Tested | None) -> None:
        self.tested = tested
        if tested is not None and tested.is_confirmed and not self.forker.is_deterministic:
            self.outlook.adopt(
                tested.step, tested.run, list(zip(tested.own, tested.rescued, strict=True))
            )
        self.account = account_of(self.outlook, self.forker.trajectory, tested)

    def _measure_margins(self) -> None:
        """Where the policy alone would lose anyway, there is nothing to lose, and so no margin."""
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
        self.margins_end = (self.account.stretch or [len(trajectory)])[0]
        if self.stakes.is_bad or self.account.shows_a_loss:
            floor = self.outlook.final + max(self.stakes.tolerance, self.stakes.lag / 2)
            alive = (
                step + 1 for step, own in self.outlook.points.items() if own.policy.value > floor
            )
            self.margins_end = min(self.margins_end, max(alive, default=0))
        self.margins.measure(self.steps.effects, self.margins_end, is_enumerable)
