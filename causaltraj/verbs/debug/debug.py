"""The verb `debug`."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np

from causaltraj.core.checks import check_count, check_seed, check_share
from causaltraj.core.errors import InputError, until_interrupted
from causaltraj.core.limits import MAX_BUDGET
from causaltraj.core.provenance import Provenance
from causaltraj.core.results import table_of
from causaltraj.core.types import AnyPath
from causaltraj.deploy.patches import Fix
from causaltraj.deploy.stored_patches import REFERENCE, FaultSearch, patches_digest
from causaltraj.logs.log import Log
from causaltraj.logs.settings import POLICY_PREFIX, system_options
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.policies.protocols import PolicyLike
from causaltraj.rollout.agent_checks import warn_if_below_training
from causaltraj.rollout.first_step import names_of_features
from causaltraj.rollout.pilots.bins import with_fitted_bins
from causaltraj.rollout.pilots.network_gate import feature_reader
from causaltraj.rollout.requests import Outcomes
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import System, build_system
from causaltraj.rollout.trial import open_rollouts
from causaltraj.rollout.workers import open_executor
from causaltraj.states.gate_models import KeyReader
from causaltraj.states.rules import Rules
from causaltraj.stats.paired import Gain
from causaltraj.stats.performance import change_text
from causaltraj.verbs.debug.arena import Paired
from causaltraj.verbs.debug.exploration import Proposer
from causaltraj.verbs.debug.faults import NONE_CONFIRMED, PATCHED, Faults
from causaltraj.verbs.debug.rule_patches import RuleProposer
from causaltraj.verbs.debug.search import Search, Verdict
from causaltraj.verbs.debug.table_patches import RATE, TableProposer

MIN_BUDGET = 1000
MIN_EPISODES_IN_BUDGET = 40
# A rule is met in most episodes, so its test has the noise of whole returns and needs many of them.
RULE_BUDGET = 1_500_000
MAX_RULE_ACTIONS = 64
# A fault must come up this often in a race, and show at this many standard errors.
MEETINGS_NEEDED, ERRORS_NEEDED = 12, 3.5


def debug(
    env: Any,
    policy: PolicyLike | AnyPath,
    *,
    budget: int | None = None,
    reference: PolicyLike | AnyPath | None = None,
    level: float = 0.95,
    seed: int = 0,
    workers: int = 1,
    scheduler: str | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    **system: Any,
) -> Faults:
    """Find where another action is better than the policy's, and confirm it on fresh episodes.

    Args:
        env: The environment, as in `collect`.
        policy: The policy, as in `collect`.
        budget: The most environment steps to play: by default 600,000 where states recur,
            1,500,000 on floats and 100,000 on pixels.
        reference: A policy whose action is the one alternative to try. Actions that are not
            Discrete need it.
        level: The confidence level of the intervals.
        seed: The seed of every random draw.
        workers: The number of local processes.
        scheduler: The address of a Dask cluster to run on instead.
        executor: Any `concurrent.futures.Executor` to run on instead.
        progress: Show progress on standard error.
        system: The options of `collect` that make the system, such as `abstraction`, `features`,
            `action_mask` or `max_steps`.
    """
    options = system_options("debug", system)
    if not (isinstance(options.default_action, str) and options.default_action == "random"):
        raise InputError(
            "debug tries every action, or those of a reference. It has no default action."
        )
    if budget is not None:
        check_count("budget", budget, MIN_BUDGET, MAX_BUDGET)
    check_share("level", level)
    check_seed(seed)
    if reference is not None:
        named = POLICY_PREFIX + reference if isinstance(reference, str) else reference
        options = replace(options, default_action=named)
    built = build_system(env, policy, options)
    if obstacle := why_not_debuggable(built):
        raise InputError(obstacle)
    steps = int(budget or _default_budget(built))
    pilot = EpisodeSeed(seed, Purpose.PILOT, 0)
    with (
        open_executor(workers, scheduler, executor) as pool,
        open_rollouts(built, pilot, pool, steps) as rollouts,
    ):
        rollouts = rollouts.of(with_fitted_bins(rollouts, seed, RATE))
        faults = find_faults(rollouts, pilot, level, progress)
    own = faults.return_before, faults.search.episodes
    warn_if_below_training(built.policy, options.max_steps, *own)
    code = {"features": options.features, "abstraction": options.abstraction}
    return replace(faults, _code=code | {"reference": built.default.policy})


def why_not_debuggable(system: System) -> str | None:
    space = system.default.space
    is_few = _is_table(system) or space.high[0] - space.low[0] < MAX_RULE_ACTIONS
    if system.default.policy is not None or (space.is_discrete and is_few):
        return None
    return (
        f"debug tries each action in turn only if they are Discrete and few, unlike {space}. Name "
        "a policy whose action is the alternative: debug --reference POLICY."
    )


def _is_table(system: System) -> bool:
    return system.features is None and not isinstance(system.abstraction, Rules)


def _default_budget(system: System) -> int:
    is_on_floats = not _is_table(system) and system.default_features.is_readable
    return RULE_BUDGET if is_on_floats else system.default_budget


def find_faults(
    rollouts: Rollouts, first: EpisodeSeed, level: float, progress: bool, log: Log | None = None
) -> Faults:
    """The system's default is random or the reference. A `log` of it adds to the suspects."""
    proposer: Proposer
    system = rollouts.system
    budget = rollouts.budget
    budget.horizon = min(system.step_limit, budget.limit // MIN_EPISODES_IN_BUDGET)
    origin = Provenance.from_origin(vars(system.settings))
    if _is_table(system):
        source = None
        rollouts = rollouts.reading(KeyReader("", system.abstraction))
        proposer = TableProposer(system.default, log)
    else:
        reader = feature_reader(system)
        source = reader.features.source
        rollouts = rollouts.reading(reader)
        names = names_of_features(rollouts, first, reader.features)
        proposer = RuleProposer(system.default, names, first.seed)
        origin = replace(origin, abstraction=None, fitted_abstraction={})
    search = Search(rollouts, proposer, first)
    paired = Paired(Outcomes.of([]), Outcomes.of([]), np.empty(0))
    length = math.inf
    with until_interrupted() as interruption, budget.shown("Searching for faults", progress):
        paired, length = search.measured(search.confirmed(search.finalists()))
    fixes = sorted(search.verdicts, key=lambda fix: not search.verdicts[fix].is_finalist)
    gain = Gain.of(paired.gains)
    before = paired.before.performance(level)
    after = paired.after.performance(level)
    table = table_of(_rows(fixes, search.verdicts, level), Faults._COLUMNS)
    found = FaultSearch(
        rules={patch.state: patch.rule.conditions for fix in fixes for patch in fix if patch.rule},
        source=source,
        action_names=system.settings.names_by_action(),
        return_before=before.mean_return,
        return_after=after.mean_return,
        before=before,
        after=after,
        gain_interval=list(gain.interval(level)),
        episodes=gain.episodes,
        missable=_missable(search, paired, search.race_steps / length),
        measured=patches_digest(table),
    )
    notes = interruption or _notes(found, int(table["confirmed"].sum()), level)
    notes = [*notes, *rollouts.cut_notes()]
    asked = {"budget": budget.limit, "level": level, "seed": first.seed, **system.ending_options()}
    return Faults(table, origin.of_result(asked, notes), found)


def _rows(
    fixes: Sequence[Fix], verdicts: Mapping[Fix, Verdict], level: float
) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for number, fix in enumerate(fixes, 1):
        verdict = verdicts[fix]
        low, high = verdict.gain.interval(level)
        rows += (
            {
                "state": patch.state,
                "policy_action": patch.policy_action,
                "better_action": REFERENCE if patch.better_action is None else patch.better_action,
                "gain": verdict.gain.mean,
                "ci_low": low,
                "ci_high": high,
                "q_value": verdict.q_value,
                "confirmed": verdict.confirmed,
                "episode_seed": verdict.example_seed,
                "stage": "confirmation" if verdict.is_finalist else "search",
                "episodes": verdict.gain.episodes,
                "patch": number,
            }
            for patch in fix
        )
    return sorted(rows, key=lambda row: (not row["confirmed"], row["q_value"] == 1, -row["gain"]))


def _missable(search: Search, paired: Paired, episodes: float) -> float:
    """A fault escapes by being rare, or by being small beside the noise of its own test."""
    if len(paired.met) < 2 or episodes < 1:
        return math.inf
    rare = MEETINGS_NEEDED * float(np.ptp(paired.after.returns)) / episodes
    gains = [v.gain for v in search.verdicts.values() if not v.confirmed and v.gain.episodes > 1]
    spreads = [gain.std_error * math.sqrt(gain.episodes) for gain in gains if gain.mean >= 0]
    spread = max([float(paired.after.returns.std()), *spreads])
    # The episodes of a race are shared by the base and a few candidates.
    return max(rare, ERRORS_NEEDED * spread / math.sqrt(episodes / 4))


def _notes(found: FaultSearch, n_confirmed: int, level: float) -> list[str]:
    outcome = NONE_CONFIRMED * (not n_confirmed)
    if n_confirmed and found.episodes:
        low, high = found.gain_interval
        gain = (
            f"{low:.3g}"
            if low == high
            else f"between {low:.3g} and {high:.3g} ({level:.0%} interval)"
        )
        outcome = (
            f"{PATCHED} {change_text(found.before, found.after)}. That is a gain of "
            f"{gain}, on {found.episodes:,} new episodes that were not used to pick them."
        )
    elif found.episodes:
        outcome += f" The mean return is {found.return_before:.4g} in {found.episodes:,} episodes."
    elif n_confirmed:
        outcome = "The budget left no episode to measure the patched policy's return on."
    if math.isinf(found.missable):
        return [outcome, "The budget allowed too few episodes to rule out a fault of any size."]
    small = f"costs less than about {found.missable:.2g} in mean return, " * (found.missable > 0)
    return [
        outcome,
        f"A fault could have been missed if it {small}lies where the search seldom went, or takes "
        "several changes at once to mend.",
    ]
