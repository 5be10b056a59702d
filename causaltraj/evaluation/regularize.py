"""The verb `regularize`."""

from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

from causaltraj.core.checks import check_count, check_seed, check_share
from causaltraj.core.errors import warn
from causaltraj.core.limits import MAX_BUDGET, MAX_EVAL_EPISODES
from causaltraj.core.provenance import Provenance
from causaltraj.core.types import AnyPath
from causaltraj.evaluation.gate import Gate
from causaltraj.evaluation.gate_curves import affordable_episodes, measure_gate
from causaltraj.learning.gate import learn_gate
from causaltraj.learning.table_gate import FIRST_RATE
from causaltraj.logs.settings import system_options
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.policies.protocols import PolicyLike
from causaltraj.rollout.agent_checks import warn_if_below_training
from causaltraj.rollout.pilot import with_fitted_bins
from causaltraj.rollout.system import System, build_system
from causaltraj.rollout.workers import open_executor
from causaltraj.states.abstractions import StateAbstraction
from causaltraj.states.gate_models import GateModel, NetworkGate

LEAST_BUDGET = 100
# With fewer, luck in the policy's own episodes decides where the curve reaches 90%.
LEAST_DEFAULT_EPISODES = 16
EVALUATION_STEPS_PER_LEARNING_STEP = 2


def regularize(
    env: Any,
    policy: PolicyLike | AnyPath,
    *,
    budget: int = 250_000,
    eval_episodes: int | None = None,
    level: float = 0.95,
    seed: int = 0,
    workers: int = 1,
    scheduler: str | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    **system: Any,
) -> Gate:
    """Learn how much each moment needs the policy, and measure that on fresh episodes.

    Args:
        env: The environment, as in `collect`.
        policy: The policy, as in `collect`.
        budget: The environment steps to learn from. Measuring the curves takes further ones.
        eval_episodes: New episodes for each point of the curves. By default, as many as take
            about twice the budget in all, from 16 to 400.
        level: The confidence level of the intervals.
        seed: The seed of every random draw.
        workers: The number of local processes.
        scheduler: The address of a Dask cluster to run on instead.
        executor: Any `concurrent.futures.Executor` to run on instead.
        progress: Show progress on standard error.
        system: The options of `collect` that make the system, such as `features`, `stochastic`,
            `default_action` or `max_steps`.
    """
    options = system_options("regularize", system)
    check_count("budget", budget, LEAST_BUDGET, MAX_BUDGET)
    if eval_episodes is not None:
        check_count("eval_episodes", eval_episodes, 2, MAX_EVAL_EPISODES)
    check_share("level", level)
    check_seed(seed)
    built = with_fitted_bins(build_system(env, policy, options), seed, FIRST_RATE)
    with open_executor(workers, scheduler, executor) as pool:
        learned = learn_gate(built, int(budget), seed, pool, progress)
        steps = EVALUATION_STEPS_PER_LEARNING_STEP * budget
        affordable = affordable_episodes(steps, learned.steps.episode_length)
        episodes = eval_episodes or max(affordable, LEAST_DEFAULT_EPISODES)
        first = EpisodeSeed(seed, Purpose.EVALUATION, 0)
        gate = evaluated_gate(
            learned.model, learned.reader, built, episodes, first, level, pool, progress
        )
    own = gate._table.query("setting == 1")["mean_return"].iloc[0]
    warn_if_below_training(built.policy, options.max_steps, own, episodes)
    provenance = gate.provenance.of_result(
        {"budget": budget, **gate.provenance.options}, gate.notes
    )
    code = {
        "policy": built.policy,
        "features": options.features,
        "abstraction": options.abstraction,
        "default_action": built.default.policy,
    }
    return replace(gate, provenance=provenance, _code=code)


def evaluated_gate(
    model: GateModel,
    reader: StateAbstraction,
    system: System,
    episodes: int,
    first: EpisodeSeed,
    level: float,
    pool: Executor | None,
    progress: bool,
) -> Gate:
    table, notes = measure_gate(
        model, system.with_abstraction(reader), episodes, first, level, pool, progress
    )
    for note in notes:
        warn(note)
    origin = Provenance.from_origin(vars(system.settings))
    if isinstance(model, NetworkGate):
        origin = replace(origin, abstraction=None, fitted_abstraction={})
    options = {"eval_episodes": episodes, "level": level, "seed": first.seed}
    return Gate(table, origin.of_result(options, notes), model)
