"""The verb `explain`."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from causaltraj.core.checks import check_count, check_seed, check_share
from causaltraj.core.errors import InputError
from causaltraj.core.executors import open_executor
from causaltraj.core.limits import MAX_BUDGET
from causaltraj.core.provenance import Provenance
from causaltraj.core.stops import verb
from causaltraj.core.types import AnyPath
from causaltraj.logs.settings import code_of, default_words, system_options
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.pages.results import table_of
from causaltraj.policies.actors import actor_for
from causaltraj.policies.load import load_policy
from causaltraj.policies.protocols import PolicyLike
from causaltraj.rollout.agent_checks import warn_if_below_training
from causaltraj.rollout.controllers import DEFAULT_ALONE, POLICY_ALONE
from causaltraj.rollout.filming import film_of
from causaltraj.rollout.first_step import at_first_step
from causaltraj.rollout.lane_probe import NO_FORKS
from causaltraj.rollout.opening import open_rollouts
from causaltraj.rollout.requests import NOT_REPRODUCIBLE, Request
from causaltraj.rollout.system import System, build_system
from causaltraj.rollout.workers import default_workers
from causaltraj.simulators.snapshots import has_transition_table
from causaltraj.verbs.explain import sentences
from causaltraj.verbs.explain.analysis import Analysis
from causaltraj.verbs.explain.episodes import Sight, record, survey, use_snapshots_if_faithful
from causaltraj.verbs.explain.explanation import Explanation, Films, Rescue
from causaltraj.verbs.explain.forks import Forker
from causaltraj.verbs.explain.runs import EDIT, FREEZE, HOLD, action_text, run_words
from causaltraj.verbs.explain.stakes import Stakes

MIN_BUDGET = 100
CANDIDATE_EPISODES = 36
REFERENCE_EPISODES = 8
CHOOSING_SHARE, REFERENCE_SHARE = 0.2, 0.03  # of the budget
HORIZONS_PER_LONGEST_EPISODE = 2


@verb
def explain(
    env: Any,
    policy: PolicyLike | AnyPath,
    *,
    episode_seed: int | None = None,
    budget: int | None = None,
    tolerance: float | None = None,
    discount: float = 1.0,
    reference: PolicyLike | AnyPath | None = None,
    level: float = 0.95,
    seed: int = 0,
    workers: int | None = None,
    scheduler: str | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    **system: Any,
) -> Explanation:
    """Find where one episode was lost, and what would have rescued it, by forking it.

    Args:
        env: The environment, as in `collect`. A seed and actions must reproduce its episodes.
        policy: The policy, as in `collect`.
        episode_seed: The seed of the episode's reset. By default, that of the worst of 36.
        budget: The most environment steps to play: by default 600,000, or 100,000 on pixels.
        tolerance: The least loss of return that counts, for the episode and for a safety margin.
            By default, 5% of the gap between the policy's return and the default action's.
        discount: The return's discount per step.
        reference: A policy to hand over to, as one more kind of rescue.
        level: The confidence level of the intervals.
        seed: The seed of the forks' noise, and of the policy's sampling.
        workers: The number of local processes, with the same default as in `debug`.
        scheduler: The address of a Dask cluster to run on instead.
        executor: Any `concurrent.futures.Executor` to run on instead.
        progress: Show progress on standard error.
        system: The options of `collect` that make the system, such as `stochastic`,
            `default_action`, `action_mask` or `max_steps`.
    """
    options = system_options("explain", system)
    if episode_seed is not None:
        check_seed(episode_seed, "episode_seed")
    if budget is not None:
        check_count("budget", budget, MIN_BUDGET, MAX_BUDGET)
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 < tolerance < math.inf):
        raise InputError(f"tolerance must be a number above 0, not {tolerance!r}.")
    check_share("discount", discount, zero=True, one=True)
    check_share("level", level)
    check_seed(seed)
    other = None if reference is None else load_policy(reference)
    if other is not None and not actor_for(other, None, False).can_take_turns:
        options = replace(options, max_copies=1)  # Episodes side by side would share its memory.
    built = build_system(env, policy, options)
    built = replace(built.without_states(), features=built.features)
    if built.lanes is not None:
        raise InputError(NO_FORKS)
    budget = int(budget or built.default_budget)
    n_workers = default_workers([env, policy, reference, *code_of(options)], budget)
    first = EpisodeSeed(seed, Purpose.EVALUATION, 0)
    with (
        open_executor(workers, scheduler, executor, n_workers) as pool,
        open_rollouts(built, first.stream(Purpose.PILOT), pool, budget) as rollouts,
        rollouts.budget.shown("Forking the episode", progress),
    ):
        if not rollouts.reproducible.env:
            raise InputError(NOT_REPRODUCIBLE)
        size = REFERENCE_EPISODES, REFERENCE_SHARE * budget
        default = survey(rollouts, DEFAULT_ALONE, first, *size)
        if episode_seed is None:
            own = survey(rollouts, POLICY_ALONE, first, CANDIDATE_EPISODES, CHOOSING_SHARE * budget)
            start = own.seeds[np.argmin(own.returns)] if own.seeds else first.replayable(0)
        else:
            own = survey(rollouts, POLICY_ALONE, first, *size)
            start = first.from_reset(int(episode_seed))
        trajectory, moments, episode = record(rollouts, start, discount, budget // 4)
        longest = max([len(trajectory), *own.lengths, *default.lengths])
        rollouts.budget.horizon = HORIZONS_PER_LONGEST_EPISODE * longest
        stakes = Stakes.of(trajectory, own, default, tolerance)
        warn_if_below_training(built.policy, options.max_steps, stakes.usual, len(own.returns))
        is_hidden = built.disturbances or not at_first_step(
            rollouts, start, lambda _, env, info: has_transition_table(env)
        )
        forker = Forker(rollouts, trajectory, other, own.returns if discount == 1 else [])
        use_snapshots_if_faithful(forker, rollouts)
        analysis = Analysis(rollouts, forker, level, stakes)
        interruption = [] if episode.outcomes.stopped[0] else analysis.run()
        if not (analysis.outlook.points or analysis.steps.effects):
            if interruption:
                raise KeyboardInterrupt
            raise InputError(
                f"A budget of {budget:,} steps cannot fork an episode of {len(trajectory):,} or "
                "more steps. Raise --budget, or shorten the episode with --max-steps."
            )
        unfinished = [own.unfinished.words(True)] if own.unfinished else []
        warnings = [*interruption, *unfinished, *rollouts.caveats()]
    account = analysis.account
    lost, is_gradual = account.stretch, account.is_gradual
    rescue = _rescue(analysis, built)
    notes = [
        sentences.opening(trajectory, own.returns * (episode_seed is None)),
        sentences.account_sentence(analysis, rescue),
        *sentences.evidence(analysis, rescue),
        *[sentences.HINDSIGHT] * bool(is_hidden and (lost or rescue)),
        *sentences.open_sentences(analysis, budget),
        sentences.margin_sentence(
            analysis.margins.found,
            analysis.margins_end,
            len(trajectory),
            default_words(built.settings.default_action),
        ),
        *warnings,
    ]
    found = {
        "seed": start.reset,
        "env": built.settings.env,
        "lost_step": lost[0] if lost and lost[0] == lost[1] and not is_gradual else None,
        "action_names": built.settings.names_by_action(),
        "lost": lost,
        "rescue": rescue,
        "ending": trajectory.ending,
        "is_gradual": is_gradual,
        "saves_by_ending": account.saves.is_by_ending,
        "margins_end": analysis.margins_end,
    }
    asked = {"episode_seed": start.reset, "budget": budget, "tolerance": stakes.tolerance}
    asked |= {"discount": discount, "level": level, "seed": seed}
    origin = replace(Provenance.from_origin(vars(built.settings)), abstraction=None)
    return Explanation(
        table_of(_rows(analysis, moments), Explanation._COLUMNS),
        origin.of_result(asked, notes, method=sentences.method_sentences(analysis, budget)),
        found,
        partial(_films, rollouts.system, *_filmed(analysis)),
    )


def _rescue(analysis: Analysis, system: System) -> Rescue | None:
    if (tested := analysis.account.rescue) is None:
        return None
    step, run = tested[:2]
    action = run.action.words() if run.kind == EDIT else "reference"
    if run.kind in (HOLD, FREEZE):
        last = analysis.forker.trajectory.actions[max(step - 1, 0)]
        action = np.asarray(run.action if run.kind == HOLD else last).tolist()
    return Rescue(
        step,
        min(run.length, system.step_limit - step),
        action,
        tested.gain,
        tested.low,
        tested.high,
        run_words(run, step, system.settings.names_by_action()),
        analysis.account.saves.rescue,
        analysis.account.saves.policy,
        len(tested.rescued),
    )


def _filmed(analysis: Analysis) -> list[Request]:
    """The episode, and a typical try of its rescue."""
    forker = analysis.forker
    requests = [Request(forker.trajectory.seed, prefix=forker.trajectory.actions)]
    if (tested := analysis.account.rescue) and tested.rescued:
        is_by_ending = analysis.account.saves.is_by_ending
        replicate = tested.typical_replicate(forker.trajectory.ending if is_by_ending else None)
        plan = analysis.outlook.plan(tested.step, tested.run, replicate)
        requests.append(forker.request(plan, may_skip_ahead=False))
    return requests


def _films(system: System, *requests: Request) -> Films:
    return Films(*(film_of(system, request) for request in requests))


def _rows(analysis: Analysis, moments: Sequence[Sight]) -> list[dict[str, Any]]:
    trajectory = analysis.forker.trajectory
    effects = analysis.steps.effects
    rows = []
    for step, action in enumerate(trajectory.actions):
        row = {"step": step, "action": action_text(action), "reward": trajectory.rewards[step]}
        row |= moments[step]._asdict()
        row |= {"margin": analysis.margins.found.get(step), "replicates": 0}
        if point := analysis.outlook.points.get(step):
            best = point.best[:3]
            if analysis.forker.is_deterministic:  # A later rescue is within reach from here too.
                best = (analysis.outlook.best_from(step),) * 3
            row |= dict(zip(("outlook", "outlook_low", "outlook_high"), best, strict=True))
            row["policy_outlook"] = point.policy.value
        if own := effects.get(step):
            better = "default" if own.best_action is None else action_text(own.best_action)
            row |= own._asdict() | {"best_action": better}
        rows.append(row)
    return rows
