"""The stages of a study that play further episodes, each within a modest budget."""

import numpy as np

from causaltraj.core.errors import EpisodeError, InputError
from causaltraj.logs.log import Log
from causaltraj.logs.streams import Purpose
from causaltraj.rollout.pilots.network_gate import feature_reader
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import System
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
# Under rules, pruning plays about this many steps, and the gate's curves a third as many.
EVALUATION_STEPS, IMAGE_EVALUATION_STEPS = 900_000, 150_000
OWN_STEPS, IMAGE_OWN_STEPS = 100_000, 25_000
MIN_DEBUG_STEPS = 5000
DEBUG_STEPS = 100_000
IMAGE_DEBUG_STEPS = 25_000
SIMPLIFY_STEPS = 150_000
MIN_SIMPLIFY_STEPS = 10_000
RECOVERED = 0.95


def own_evaluation(
    rollouts: Rollouts, log: Log, level: float, seed: int, progress: bool
) -> Evaluation:
    """The study's one figure for the policy's own return, and how it fails."""
    system = rollouts.system
    most = OWN_STEPS if system.default_features.is_readable else IMAGE_OWN_STEPS
    # Random actions may have cut the log's episodes short.
    steps = max(min(most, 4 * len(log.steps)), 3 * system.step_limit)
    playing = rollouts.within(steps)
    with playing.budget.shown("Evaluating", progress, is_open_ended=True):
        return evaluate_alone(playing, log.setup.stream(seed, Purpose.EVALUATION), EPISODES, level)


def fault_search(
    rollouts: Rollouts, log: Log, budget: int | None, level: float, seed: int, progress: bool
) -> Faults | None:
    """A default that is a policy serves as the reference. Any other gives way to every action."""
    system = rollouts.system
    if system.default.policy is None:
        system = system.with_random_default()
    if budget == 0:
        return None
    most = DEBUG_STEPS if system.default_features.is_readable else IMAGE_DEBUG_STEPS
    budget = budget or int(np.clip(2 * len(log.steps), MIN_DEBUG_STEPS, most))
    first = log.setup.stream(seed, Purpose.PILOT)
    try:
        return find_faults(rollouts.of(system).within(budget), first, level, progress, log)
    except EpisodeError as error:
        raise EpisodeError(
            f"The search for faults failed. To run without it, pass --debug-budget 0. {error}"
        ) from error


def as_logged(rollouts: Rollouts, log: Log) -> Rollouts:
    system = rollouts.system
    if log.setup.system and logged_abstraction(log):
        system = system.with_logged_abstraction(log.setup.system)
    return rollouts.of(system).within()


def _evaluation_steps(system: System, log: Log) -> float:
    """At most three times the log's own."""
    most = EVALUATION_STEPS if system.default_features.is_readable else IMAGE_EVALUATION_STEPS
    return min(most, 3 * len(log.steps))


def pruning_episodes(system: System, log: Log, n_rankings: int) -> int:
    if not isinstance(system.abstraction, Rules):
        return EVAL_EPISODES
    # Rankings share their first and last pruned policies, and about a third of the others.
    policies = min(2**log.n_states, 2 + 0.7 * n_rankings * log.n_states)
    episodes = (
        _evaluation_steps(system, log) / policies * log.n_episodes / (log.rows.fork == 0).sum()
    )
    return int(np.clip(episodes, MIN_EVAL_EPISODES, EVAL_EPISODES))


def pilot_gate(
    rollouts: Rollouts, log: Log, level: float, seed: int, progress: bool
) -> Gate | None:
    """The gate behind the log's rules, measured on fresh episodes."""
    pilot = log.setup.provenance.pilot
    if pilot is None or pilot.gate is None:
        return None
    system = rollouts.system
    model = gate_from_data(pilot.gate)
    first = log.setup.stream(seed, Purpose.EVALUATION)
    episodes = affordable_episodes(_evaluation_steps(system, log) / 3, pilot.episode_length)
    return evaluated_gate(model, feature_reader(system), rollouts, episodes, first, level, progress)


def program_search(
    rollouts: Rollouts, log: Log, budget: int | None, level: float, seed: int, progress: bool
) -> tuple[Program | None, str]:
    """The program, or else the reason why this system can have none."""
    if budget == 0:
        return None, ""
    system = rollouts.system.with_random_default()
    budget = budget or int(np.clip(2 * len(log.steps), MIN_SIMPLIFY_STEPS, SIMPLIFY_STEPS))
    playing = rollouts.of(system).within(budget)
    try:
        with playing.budget.shown("Simplifying", progress, is_open_ended=True):
            return find_program(
                playing, log.setup.stream(seed, Purpose.PILOT), RECOVERED, LEAVES, level
            ), ""
    except InputError as error:
        return None, str(error).replace("--budget", "--simplify-budget")
    except KeyboardInterrupt:
        return None, "The search was interrupted."
    except EpisodeError as error:
        raise EpisodeError(
            f"The search for a program failed. To run without it, pass --simplify-budget 0. {error}"
        ) from error
