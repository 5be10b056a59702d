"""The stages of a study that play further episodes, each within a modest budget."""

from dataclasses import dataclass

import numpy as np

from causaltraj.core.errors import EpisodeError, InputError
from causaltraj.logs.log import Log
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.pilots.network_gate import feature_reader
from causaltraj.rollout.service import Rollouts
from causaltraj.states.catalogue import logged_abstraction
from causaltraj.states.gate_models import gate_from_data
from causaltraj.states.rules import Rules
from causaltraj.verbs.debug.debug import find_faults
from causaltraj.verbs.debug.faults import Faults
from causaltraj.verbs.evaluate.evaluate import EPISODES, evaluate_alone
from causaltraj.verbs.evaluate.evaluation import Evaluation
from causaltraj.verbs.regularize.gate import Gate
from causaltraj.verbs.regularize.gate_curves import affordable_episodes
from causaltraj.verbs.regularize.regularize import evaluated_gate
from causaltraj.verbs.simplify.program import Program
from causaltraj.verbs.simplify.simplify import LEAVES, find_program

EVAL_EPISODES = 200
MIN_EVAL_EPISODES = 6
# The most steps of a stage, and those on pixels. Under rules, the gate gets a third of pruning's.
PRUNING_STEPS = 900_000, 150_000
OWN_STEPS = DEBUG_STEPS = 100_000, 25_000
SIMPLIFY_STEPS = 150_000, 150_000
MIN_DEBUG_STEPS, MIN_SIMPLIFY_STEPS = 5000, 10_000
RECOVERED = 0.95
FAILED = "The search for {} failed. To run without it, pass {} 0. {}"


@dataclass(frozen=True)
class Stages:
    rollouts: Rollouts
    log: Log
    level: float
    seed: int
    progress: bool

    def as_logged(self) -> Rollouts:
        system = self.rollouts.system
        if self.log.setup.system and logged_abstraction(self.log):
            system = system.with_logged_abstraction(self.log.setup.system)
        return self.rollouts.of(system).within()

    def _steps(self, multiple: int, most: tuple[int, int]) -> int:
        """So many times the log's own, up to a limit."""
        is_pixels = not self.rollouts.system.default_features.is_readable
        return min(multiple * len(self.log.steps), most[is_pixels])

    def _first(self, purpose: Purpose) -> EpisodeSeed:
        return self.log.setup.stream(self.seed, purpose)

    def pruning_episodes(self, n_rankings: int) -> int:
        log = self.log
        if not isinstance(self.as_logged().system.abstraction, Rules):
            return EVAL_EPISODES
        # Rankings share their first and last pruned policies, and about a third of the others.
        policies = min(2**log.n_states, 2 + 0.7 * n_rankings * log.n_states)
        steps = self._steps(3, PRUNING_STEPS) / policies
        episodes = steps * log.n_episodes / (log.rows.fork == 0).sum()
        return int(np.clip(episodes, MIN_EVAL_EPISODES, EVAL_EPISODES))

    def evaluation(self) -> Evaluation:
        """The study's one figure for the policy's own return, and how it fails."""
        # Random actions may have cut the log's episodes short.
        steps = max(self._steps(4, OWN_STEPS), 3 * self.rollouts.system.step_limit)
        playing = self.rollouts.within(steps)
        with playing.budget.shown("Evaluating", self.progress, is_open_ended=True):
            return evaluate_alone(playing, self._first(Purpose.EVALUATION), EPISODES, self.level)

    def gate(self) -> Gate | None:
        """The one behind the log's rules, measured on fresh episodes."""
        pilot = self.log.setup.provenance.pilot
        if pilot is None or pilot.gate is None:
            return None
        playing = self.as_logged()
        reader = feature_reader(playing.system)
        model = gate_from_data(pilot.gate)
        first = self._first(Purpose.EVALUATION)
        episodes = affordable_episodes(self._steps(3, PRUNING_STEPS) / 3, pilot.episode_length)
        return evaluated_gate(model, reader, playing, episodes, first, self.level, self.progress)

    def faults(self, budget: int | None) -> Faults | None:
        """A default that is a policy is the reference. Any other gives way to every action."""
        if budget == 0:
            return None
        system = self.as_logged().system
        if system.default.policy is None:
            system = system.with_random_default()
        budget = budget or max(self._steps(2, DEBUG_STEPS), MIN_DEBUG_STEPS)
        playing = self.rollouts.of(system).within(budget)
        first = self._first(Purpose.PILOT)
        try:
            return find_faults(playing, first, self.level, self.progress, self.log)
        except EpisodeError as error:
            raise EpisodeError(FAILED.format("faults", "--debug-budget", error)) from error

    def program(self, budget: int | None) -> tuple[Program | None, str]:
        """The program, or else the reason why this system can have none."""
        if budget == 0:
            return None, ""
        budget = budget or max(self._steps(2, SIMPLIFY_STEPS), MIN_SIMPLIFY_STEPS)
        playing = self.rollouts.of(self.rollouts.system.with_random_default()).within(budget)
        first = self._first(Purpose.PILOT)
        try:
            with playing.budget.shown("Simplifying", self.progress, is_open_ended=True):
                return find_program(playing, first, RECOVERED, LEAVES, self.level), ""
        except InputError as error:
            return None, str(error).replace("--budget", "--simplify-budget")
        except KeyboardInterrupt:
            return None, "The search was interrupted."
        except EpisodeError as error:
            raise EpisodeError(FAILED.format("a program", "--simplify-budget", error)) from error
