"""The verb `explain`."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from causaltraj.core.checks import check_count, check_seed, check_share
from causaltraj.core.errors import InputError, until_interrupted, warn_ignored
from causaltraj.core.limits import MAX_BUDGET
from causaltraj.core.provenance import Provenance
from causaltraj.core.results import table_of
from causaltraj.core.types import AnyPath
from causaltraj.logs.settings import changed_options, system_options, warn_of_ending_options
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.policies.protocols import PolicyLike
from causaltraj.rollout.agent_checks import warn_if_below_training
from causaltraj.rollout.controllers import DEFAULT_ALONE, POLICY_ALONE
from causaltraj.rollout.envs.frames import film
from causaltraj.rollout.envs.snapshots import situation
from causaltraj.rollout.first_step import at_first_step
from causaltraj.rollout.system import build_system
from causaltraj.rollout.trial import open_rollouts
from causaltraj.rollout.workers import open_executor
from causaltraj.verbs.explain.episodes import record, survey, use_snapshots_if_faithful
from causaltraj.verbs.explain.explanation import Explanation
from causaltraj.verbs.explain.forks import Forker, Trajectory
from causaltraj.verbs.explain.margins import MAX_MARGIN, margins
from causaltraj.verbs.explain.step_effects import StepEffect, StepEffects, action_text

MIN_BUDGET = 100
CANDIDATE_EPISODES = 36
REFERENCE_EPISODES = 8
CHOOSING_SHARE, REFERENCE_SHARE = 0.2, 0.03  # of the budget
TOLERATED_SHARE = 0.05  # of the gap between the policy's return and the default's
HORIZONS_PER_LONGEST_EPISODE = 2


def explain(
    env: Any,
    policy: PolicyLike | AnyPath,
    *,
    episode_seed: int | None = None,
    budget: int | None = None,
    tolerance: float | None = None,
    discount: float = 1.0,
    level: float = 0.95,
    seed: int = 0,
    workers: int = 1,
    scheduler: str | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    **system: Any,
) -> Explanation:
    """Measure how much each step of one episode mattered, by forking the episode there.

    Args:
        env: The environment, as in `collect`. A seed and actions must reproduce its episodes.
        policy: The policy, as in `collect`.
        episode_seed: The seed of the episode's reset. By default, that of the worst of 36.
        budget: The most environment steps to play: by default 600,000, or 100,000 on pixels.
        tolerance: The loss of return that ends a safety margin. By default, 5% of the gap between
            the policy's return and the default action's.
        discount: The return's discount per step.
        level: The confidence level of the intervals.
        seed: The seed of the forks' noise, and of the policy's sampling.
        workers: The number of local processes.
        scheduler: The address of a Dask cluster to run on instead.
        executor: Any `concurrent.futures.Executor` to run on instead.
        progress: Show progress on standard error.
        system: The options of `collect` that make the system, such as `stochastic`,
            `default_action`, `action_mask` or `max_steps`.
    """
    options = system_options("explain", system)
    _check(episode_seed, budget, tolerance, discount, level, seed)
    unused = {"abstraction", "features"} & set(changed_options(system))
    warn_ignored(sorted(unused), "explain measures steps, and groups none into states")
    warn_of_ending_options(system, "explain")
    built = build_system(env, policy, options).without_states()
    budget = int(budget or built.default_budget)
    first = EpisodeSeed(seed, Purpose.EVALUATION, 0)
    with (
        open_executor(workers, scheduler, executor) as pool,
        open_rollouts(built, first.stream(Purpose.PILOT), pool, budget) as rollouts,
        rollouts.budget.shown("Forking the episode", progress),
    ):
        is_chosen = episode_seed is None
        size = (
            (CANDIDATE_EPISODES, CHOOSING_SHARE * budget)
            if is_chosen
            else (REFERENCE_EPISODES, REFERENCE_SHARE * budget)
        )
        own = survey(rollouts, POLICY_ALONE, first, *size)
        default = survey(
            rollouts, DEFAULT_ALONE, first, REFERENCE_EPISODES, REFERENCE_SHARE * budget
        )
        if episode_seed is not None:
            start = first.from_reset(int(episode_seed))
        else:
            start = (
                own.seeds[np.argmin(own.returns)]
                if own.seeds
                else first.from_reset(first.reset_seed())
            )
        trajectory, texts = record(rollouts, start, discount, budget // 4)
        longest = HORIZONS_PER_LONGEST_EPISODE * max(
            [len(trajectory), *own.lengths, *default.lengths]
        )
        rollouts.budget.horizon = longest
        total = float(trajectory.rewards.sum())
        usual, without = (float(np.mean(found.returns or total)) for found in (own, default))
        warn_if_below_training(built.policy, options.max_steps, usual, len(own.returns))
        tolerance = float(tolerance or TOLERATED_SHARE * np.ptp([usual, without, total]) or 1e-9)
        forker = Forker(rollouts, trajectory)
        use_snapshots_if_faithful(forker, rollouts)
        measurer = StepEffects(forker, built.default, level)
        if len(trajectory) == budget // 4 < built.step_limit or not (
            effects := measurer.measure(tolerance)
        ):
            raise InputError(
                f"A budget of {budget:,} steps cannot fork an episode of {len(trajectory):,} or "
                "more steps. Raise --budget, or shorten the episode with --max-steps."
            )
        is_enumerable = (
            measurer.is_exact
            and rollouts.simulator.actor.is_stateless
            and built.default.rule == "random"
            and rollouts.budget.left > 0
            and at_first_step(rollouts, start, lambda seen, env, info: situation(env) is not None)
        )
        found: dict[int, int] = {}
        runs = 0
        with until_interrupted() as interruption:
            if not measurer.interruption:
                found, runs = margins(
                    forker, measurer, built.default, effects, tolerance, is_enumerable
                )
        warnings = [*measurer.interruption, *interruption, *rollouts.caveats()]
    reset = start.reset if options.env_seed is None else options.env_seed
    episode = {
        "seed": start.reset,
        "env": built.settings.env,
        "lost_step": measurer.lost_step(effects, tolerance),
        "action_names": built.settings.names_by_action(),
    }
    table = table_of(
        _rows(trajectory, texts, effects, measurer.outlooks(effects), found), Explanation._COLUMNS
    )
    result = Explanation(
        table, Provenance(), episode, partial(film, built.make_env, reset, trajectory.actions)
    )
    count = len(own.returns)
    others = ""
    if is_chosen and count > 1:
        others = f" It is the worst of {count}, whose mean return is {usual:.4g}."
    elif count and not is_chosen:
        others = f" The policy's mean return is {usual:.4g}, from {count} of its episodes."
    notes = [
        f"The episode of seed {start.reset} returns {total:.4g} in {len(trajectory):,} steps."
        + others,
        _verdict(result, measurer.is_exact, discount),
        *warnings,
        *_method(measurer, forker, effects, found, runs, tolerance),
    ]
    asked = {"episode_seed": start.reset, "budget": budget, "tolerance": tolerance}
    asked |= {"discount": discount, "level": level, "seed": seed}
    origin = replace(Provenance.from_origin(vars(built.settings)), abstraction=None)
    return replace(result, provenance=origin.of_result(asked, notes))


def _check(
    episode_seed: int | None,
    budget: int | None,
    tolerance: Any,
    discount: float,
    level: float,
    seed: int,
) -> None:
    if episode_seed is not None:
        check_seed(episode_seed, "episode_seed")
    if budget is not None:
        check_count("budget", budget, MIN_BUDGET, MAX_BUDGET)
    if tolerance is not None and not (
        isinstance(tolerance, Real) and 0 < float(tolerance) < math.inf
    ):
        raise InputError(f"tolerance must be a number above 0, not {tolerance!r}.")
    check_share("discount", discount, zero=True, one=True)
    check_share("level", level)
    check_seed(seed)


def _rows(
    trajectory: Trajectory,
    texts: Sequence[str],
    effects: Mapping[int, StepEffect],
    outlooks: Mapping[int, float],
    found: Mapping[int, int],
) -> list[dict[str, Any]]:
    rows = []
    for step, action in enumerate(trajectory.actions):
        row = {"step": step, "action": action_text(action), "reward": trajectory.rewards[step]}
        rows.append(row | {"observation": texts[step], "margin": found.get(step), "replicates": 0})
        if own := effects.get(step):
            rows[-1] |= {
                "effect": own.effect,
                "ci_low": own.effect - own.half_width,
                "ci_high": own.effect + own.half_width,
                "best_action": "default"
                if own.best_action is None
                else action_text(own.best_action),
                "best_gain": own.best_gain,
                "outlook": outlooks[step],
                "replicates": own.replicates,
            }
    return rows


def _verdict(result: Explanation, is_exact: bool, discount: float) -> str:
    if (step := result.lost_step) is None:
        return (
            "No measured step lost the episode: at none did a default action lead to a much "
            "better return."
        )
    row = result._table.iloc[step]
    after = result._table["effect"][step + 1 :]
    action, best = (result.action_name(row[name]) for name in ("action", "best_action"))
    cause = (
        f"The policy took {action}, where {best} gains {row['best_gain']:.3g}."
        if row["best_gain"] > 0
        else f"No action was clearly better than the policy's ({action}), so it may be bad luck."
    )
    unsure = after.notna().cumsum().eq(0).sum()
    where = f"step {step}" + (
        f" or one of the {unsure} unmeasured steps that follow it" if unsure else ""
    )
    kind = "discounted " * (discount < 1)
    reach = "was within reach" if is_exact else "could be expected"
    hope = f"Until then a {kind}return of {row['outlook']:.4g} {reach}."
    return f"It was lost after {where}. {hope} {cause}"


def _method(
    measurer: StepEffects,
    forker: Forker,
    effects: Mapping[int, StepEffect],
    found: Mapping[int, int],
    runs: int,
    tolerance: float,
) -> list[str]:
    trajectory = forker.trajectory
    least = min(effect.replicates for effect in effects.values())
    notes = [
        "Forks gave the same result under other noise, so the effects are exact."
        if measurer.is_exact
        else f"Each effect is the mean of {least} or more pairs of forks, which share fresh noise.",
        f"A margin is the number of default actions in a row, up to {MAX_MARGIN}, that lose less "
        f"than {tolerance:.3g}. "
        + (f"It is estimated from {runs} runs a length." if runs else "It is exact."),
        f"Forks started from {'snapshots' if forker.snapshots else 'replays of the episode'}.",
    ]
    if len(found) < len(trajectory):
        notes.append(
            f"The budget covered the effect of {len(effects):,} and the margin of {len(found):,} "
            f"of the {len(trajectory):,} steps. The others are not measured, and their cells are "
            "empty."
        )
    return notes
