"""All that forks show of one episode, in the order in which it matters."""

from contextlib import suppress

from causaltraj.core.errors import until_interrupted
from causaltraj.rollout.first_step import at_first_step
from causaltraj.rollout.requests import Episodes
from causaltraj.rollout.service import Rollouts
from causaltraj.simulators.snapshots import situation
from causaltraj.verbs.explain.forks import Forker, NoiseFound
from causaltraj.verbs.explain.margins import Margins
from causaltraj.verbs.explain.outlook import Outlook
from causaltraj.verbs.explain.rescue import Tested, best_rescue
from causaltraj.verbs.explain.runs import HOLD, Run
from causaltraj.verbs.explain.step_effects import StepEffects

# Each stage's share of the steps that are left when it starts. The margins get the rest.
FOR_PROBING, FOR_OUTLOOK, FOR_FALL, FOR_RESCUE, FOR_EFFECTS = 0.04, 0.5, 0.25, 0.35, 0.4
MAX_RESERVED = 0.6
FOR_EXACT_OUTLOOK, FOR_EXACT_EFFECTS = 0.45, 0.7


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
        with until_interrupted() as interruption:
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
            and self.forker.default.rule == "random"
            and rollouts.budget.left > 0
            and at_first_step(
                rollouts, trajectory.seed, lambda _, env, info: situation(env) is not None
            )
        )
        end = (self.outlook.lost() or [len(trajectory)])[0]
        self.margins.measure(self.steps.effects, end, is_enumerable)
