"""The verb `simplify`."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np

from causaltraj.core.checks import check_count, check_seed, check_share, refuse_unused
from causaltraj.core.errors import InputError
from causaltraj.core.executors import open_executor
from causaltraj.core.limits import MAX_BUDGET
from causaltraj.core.provenance import Provenance
from causaltraj.core.stops import until_stopped, verb
from causaltraj.core.text import counted, number
from causaltraj.core.types import AnyPath
from causaltraj.deploy.exports.keeping import keep_steps
from causaltraj.logs.settings import changed_options, code_of, system_options
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.models.trees import Tree
from causaltraj.pages.results import table_of
from causaltraj.policies.protocols import PolicyLike
from causaltraj.rollout.agent_checks import warn_if_below_training
from causaltraj.rollout.controllers import DEFAULT_ALONE, POLICY_ALONE
from causaltraj.rollout.first_step import names_of_features, places_of_features
from causaltraj.rollout.opening import open_rollouts
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import build_system
from causaltraj.rollout.workers import default_workers
from causaltraj.states.gate_models import ActionCode, FeatureReader
from causaltraj.states.program_lines import tree_text
from causaltraj.stats.paired import Gain
from causaltraj.trials.guard import Guard
from causaltraj.trials.result import TrialResult
from causaltraj.verbs.simplify import judging, view
from causaltraj.verbs.simplify.imitation import TOO_FEW_EPISODES, Dagger, Layout
from causaltraj.verbs.simplify.lines import measure_lines
from causaltraj.verbs.simplify.playing import ProgramTrial, RowReader, controller_of
from causaltraj.verbs.simplify.program import Program, ProgramDetails
from causaltraj.verbs.simplify.search import Search, size_of
from causaltraj.verbs.simplify.suitability import program_features, refuse_memory

BUDGET = 2_000_000
MIN_BUDGET = 2000
MIN_EPISODES_IN_BUDGET = 100
LEAVES, MAX_LEAVES = 128, 256
# Shares of the budget. The search leaves the others.
FOR_LEAD, FOR_CHOOSING, FOR_MEASURING, FOR_CURVE, FOR_LINES = 0.012, 0.07, 0.07, 0.04, 0.035
MAX_CURVE_EPISODES = 200
LEAD_EPISODES = 64
LINES_NOTE = (
    "A line's worth is the return that it adds over random actions in its place, in episodes that "
    "reach it, while about one other line acts at random too."
)


@verb
def simplify(
    env: Any,
    policy: PolicyLike | AnyPath,
    *,
    recovered: float = 0.95,
    leaves: int | None = None,
    budget: int | None = None,
    level: float = 0.95,
    seed: int = 0,
    workers: int | None = None,
    scheduler: str | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    **system: Any,
) -> Program:
    """Find the smallest program that earns the policy's reward without it.

    Args:
        env: The environment, as in `collect`.
        policy: The policy, as in `collect`. It must have no memory.
        recovered: The share of the policy's lead over random play to keep.
        leaves: The most leaves that the program may have: by default 128.
        budget: The most environment steps to play: by default 2,000,000, which grows with a
            vector simulator's lanes beyond 32.
        level: The confidence level of the intervals.
        seed: The seed of every random draw.
        workers: The number of local processes, with the same default as in `debug`.
        scheduler: The address of a Dask cluster to run on instead.
        executor: Any `concurrent.futures.Executor` to run on instead.
        progress: Show progress on standard error.
        system: The options of `collect` that make the system, such as `features`,
            `feature_names`, `action_mask` or `max_steps`.
    """
    options = system_options("simplify", system)
    check_share("recovered", recovered, one=True)
    if leaves is not None:
        check_count("leaves", leaves, 1, MAX_LEAVES)
    if budget is not None:
        check_count("budget", budget, MIN_BUDGET, MAX_BUDGET)
    check_share("level", level)
    check_seed(seed)
    unused = {"default_action"} & set(changed_options(system))
    refuse_unused(unused, "a program is compared with random play")
    built = build_system(
        env, policy, replace(options, abstraction="rules", default_action="random")
    )
    program_features(built)
    steps = int(budget or BUDGET * built.budget_scale)
    usual = default_workers([env, policy, *code_of(options)], steps)
    pilot = EpisodeSeed(seed, Purpose.PILOT, 0)
    with (
        open_executor(workers, scheduler, executor, usual) as pool,
        open_rollouts(built, pilot, pool, steps) as rollouts,
        rollouts.budget.shown("Simplifying", progress, is_open_ended=True),
    ):
        program = find_program(rollouts, pilot, recovered, int(leaves or LEAVES), level)
    own = program.details.policy
    warn_if_below_training(built.policy, options.max_steps, own.mean_return, own.episodes)
    return program


def find_program(
    rollouts: Rollouts, first: EpisodeSeed, target: float, max_leaves: int, level: float
) -> Program:
    system = rollouts.system
    budget = rollouts.budget
    budget.horizon = min(system.step_limit, budget.limit // MIN_EPISODES_IN_BUDGET)
    features = program_features(system)
    playing = rollouts.reading(RowReader("", features))
    refuse_memory(playing, first)
    names = names_of_features(playing, first, features)
    places = places_of_features(playing, first, features)
    if not names:
        raise InputError("The observation has no numbers for a program to read. Name --features.")
    trial = ProgramTrial(playing, first.stream(Purpose.SEARCH).replayables(), Guard())
    _require_lead(trial)
    guard = trial.guard = Guard.of(playing, first, trial.outcomes(DEFAULT_ALONE))
    code = ActionCode(system.default.space.to_settings())
    dagger = Dagger(
        rollouts.reading(FeatureReader("", features, code, False)),
        Layout.of(system, len(names)),
        first.stream(Purpose.LEARNING).replayables(),
        np.random.default_rng(first.seed),
    )
    search = Search(trial, dagger, first, target, max_leaves, allows_sums=not features.digits)
    choosing = ProgramTrial(playing, first.stream(Purpose.CONFIRMATION).replayables(), guard)
    measuring = ProgramTrial(playing, first.stream(Purpose.MEASUREMENT).replayables(), guard)
    ends = [POLICY_ALONE, DEFAULT_ALONE]
    result = TrialResult()
    chosen = None
    with until_stopped() as interruption:
        search.run()
        choosing.tolerated_failures = trial.tolerated_failures
        chosen = judging.confirmed(
            search.finalists(), choosing, target, FOR_CHOOSING * budget.limit
        )
        measuring.play([*ends, chosen], judging.MAX_EPISODES, FOR_MEASURING * budget.limit)
        result = measuring.without_copies(measuring.result(POLICY_ALONE, chosen))
        count = min(MAX_CURVE_EPISODES, len(measuring.outcomes(chosen)))
        measuring.play([*ends, *_curve(search, chosen)], count, FOR_CURVE * budget.limit)
    if interruption and not search.proposed:
        raise KeyboardInterrupt
    chosen = search.best() if chosen is None else chosen

    rows = {
        tree: judging.size_row(tree, tree == chosen, measuring, level, first.seed)
        for tree in _curve(search, chosen)
    }
    details = ProgramDetails(
        features.source,
        system.vocabulary(features, names, search.values).to_data(),
        places,
        system.settings.names_by_action(),
        result.before.performance(level),
        tree_text(chosen),
    )
    origin = Provenance.from_origin(vars(system.settings))
    origin = replace(origin, abstraction=None, fitted_abstraction={})
    table = table_of(list(rows.values()), Program._COLUMNS)
    program = Program(table, origin, details, _features=features)
    notes = interruption or view.verdict_sentences(result, rows[chosen], measuring, target, level)
    with until_stopped() as stop:
        seeds = first.stream(Purpose.MEASUREMENT).replayables()
        program = replace(program, _kept=keep_steps(playing, controller_of(chosen, playing), seeds))
    notes += stop
    method = []
    if not (interruption or stop):
        method = view.budget_sentences(list(rows.values()))
        with until_stopped() as interruption:
            lines = measure_lines(program, rollouts, first, FOR_LINES * budget.limit, level)
            details = replace(details, lines=lines)
        notes += interruption
        method += [LINES_NOTE] * bool(details.lines)
    asked = {"recovered": target, "leaves": max_leaves, "budget": budget.limit, "level": level}
    asked |= {"seed": first.seed, **system.ending_options()}
    provenance = origin.of_result(asked, notes, method=[*method, *rollouts.caveats()])
    return replace(program, provenance=provenance, details=details)


def _curve(search: Search, chosen: Tree) -> Sequence[Tree]:
    others = [tree for tree in search.best_of_each_size() if size_of(tree) != size_of(chosen)]
    return sorted([*others, chosen], key=size_of)


def _require_lead(trial: ProgramTrial) -> None:
    """A small lead takes more episodes to show."""
    for multiple in (1, 10):
        steps = multiple * FOR_LEAD * trial.rollouts.budget.limit
        (result,) = trial.compare(DEFAULT_ALONE, [POLICY_ALONE], multiple * LEAD_EPISODES, steps)
        gaps = result.gains
        if Gain.by_student(gaps).is_positive(0.025):
            return
    if len(gaps) < 2:
        raise InputError(TOO_FEW_EPISODES)
    raise InputError(
        f"In {counted(len(gaps), 'episode')} the policy is not clearly better than random play "
        f"(mean returns {number(result.after.returns.mean())} and "
        f"{number(result.before.returns.mean())}), so there is no lead for a program to keep. "
        "Check the policy, or raise --budget."
    )
