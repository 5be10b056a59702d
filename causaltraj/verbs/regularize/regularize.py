"""The verb `regularize`."""

import sys
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

from causaltraj.core.checks import check_count, check_seed, check_share
from causaltraj.core.errors import warn
from causaltraj.core.executors import open_executor
from causaltraj.core.limits import MAX_BUDGET, MAX_EVAL_EPISODES
from causaltraj.core.provenance import Provenance
from causaltraj.core.stops import verb
from causaltraj.core.types import AnyPath
from causaltraj.logs.settings import system_options
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.policies.protocols import PolicyLike
from causaltraj.rollout.agent_checks import warn_if_below_training
from causaltraj.rollout.opening import open_rollouts
from causaltraj.rollout.pilots.bins import with_fitted_bins
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import build_system
from causaltraj.states.abstractions import StateAbstraction
from causaltraj.states.gate_models import GateModel, NetworkGate
from causaltraj.verbs.regularize.gate import Gate
from causaltraj.verbs.regularize.gate_curves import MAX_POINTS, affordable_episodes, measure_gate
from causaltraj.verbs.regularize.learn import FIRST_RATE, learn_gate

MIN_BUDGET = 100
# With fewer, luck in the policy's own episodes decides where the curve reaches 90%.
MIN_DEFAULT_EPISODES = 16
EVALUATION_STEPS_PER_LEARNING_STEP = 3


@verb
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
            about three times the budget in all, from 16 to 400. Points near 90% get more.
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
    check_count("budget", budget, MIN_BUDGET, MAX_BUDGET)
    if eval_episodes is not None:
        check_count("eval_episodes", eval_episodes, 2, MAX_EVAL_EPISODES)
    check_share("level", level)
    check_seed(seed)
    built = build_system(env, policy, options)
    if progress:
        print(_evaluation_cost(budget, eval_episodes), file=sys.stderr)
    pilot = EpisodeSeed(seed, Purpose.PILOT, 0)
    with (
        open_executor(workers, scheduler, executor) as pool,
        open_rollouts(built, pilot, pool, int(budget)) as rollouts,
    ):
        with rollouts.budget.shown("Learning the gate", progress):
            rollouts = rollouts.of(with_fitted_bins(rollouts, seed, FIRST_RATE))
            learned = learn_gate(rollouts, seed)
        steps = EVALUATION_STEPS_PER_LEARNING_STEP * budget
        affordable = affordable_episodes(steps, learned.steps.episode_length)
        episodes = eval_episodes or max(affordable, MIN_DEFAULT_EPISODES)
        rollouts.budget.limit = sys.maxsize  # The evaluation comes on top, as was announced.
        first = pilot.stream(Purpose.EVALUATION)
        gate = evaluated_gate(
            learned.model, learned.reader, rollouts, episodes, first, level, progress
        )
    own = gate._table.query("setting == 1").iloc[0]
    warn_if_below_training(built.policy, options.max_steps, own["mean_return"], own["episodes"])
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


def _evaluation_cost(budget: int, episodes: int | None) -> str:
    cost = (
        f"up to {MAX_POINTS * episodes:,} episodes"
        if episodes
        else f"about {EVALUATION_STEPS_PER_LEARNING_STEP * budget:,} steps, or up to "
        f"{MAX_POINTS * MIN_DEFAULT_EPISODES} episodes if those take more"
    )
    return f"Learning plays {budget:,} steps. Measuring the curves comes on top: {cost}."


def evaluated_gate(
    model: GateModel,
    reader: StateAbstraction,
    rollouts: Rollouts,
    episodes: int,
    first: EpisodeSeed,
    level: float,
    progress: bool,
) -> Gate:
    rollouts = rollouts.reading(reader)
    table, chosen, doubts, findings = measure_gate(
        model, rollouts, episodes, first, level, progress
    )
    for doubt in doubts:
        warn(doubt)
    notes = [*doubts, *findings, *rollouts.caveats()]
    origin = Provenance.from_origin(vars(rollouts.system.settings))
    if isinstance(model, NetworkGate):
        origin = replace(origin, abstraction=None, fitted_abstraction={})
    options = {"eval_episodes": episodes, "level": level, "seed": first.seed}
    options |= rollouts.system.ending_options()
    return Gate(table, origin.of_result(options, notes), model, chosen)
