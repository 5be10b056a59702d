"""The verb `debug`."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from causaltraj.core.checks import check_count, check_seed, check_share
from causaltraj.core.errors import InputError
from causaltraj.core.limits import MAX_BUDGET
from causaltraj.core.progress import progress_bar
from causaltraj.core.provenance import Provenance
from causaltraj.core.results import table_of
from causaltraj.core.types import AnyPath
from causaltraj.effects.inference.gains import Gain
from causaltraj.evaluation.debugging.arena import Arena, Budget, Paired
from causaltraj.evaluation.debugging.faults import REFERENCE, Faults, FaultSearch
from causaltraj.evaluation.debugging.search import Search, Verdict
from causaltraj.learning.exploration import Proposer
from causaltraj.learning.gate import feature_reader
from causaltraj.learning.play import Player
from causaltraj.learning.rule_patches import RuleProposer
from causaltraj.learning.table_patches import RATE, TableProposer
from causaltraj.logs.log import Log
from causaltraj.logs.settings import POLICY_PREFIX, system_options
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.policies.protocols import PolicyLike
from causaltraj.rollout.agent_checks import warn_if_below_training
from causaltraj.rollout.checks import quick_trial
from causaltraj.rollout.engine import Simulator
from causaltraj.rollout.pilot import with_fitted_bins
from causaltraj.rollout.system import System, build_system
from causaltraj.rollout.workers import Runner, open_executor
from causaltraj.states.gate_models import KeyReader
from causaltraj.states.patches import Fix
from causaltraj.states.rules import Rules

LEAST_BUDGET, LEAST_EPISODES_IN_BUDGET = 1000, 40
# A rule is met in most episodes, so its test has the noise of whole returns and needs many of them.
RULE_BUDGET = 1_500_000
MOST_RULE_ACTIONS = 64
# Past the numbers of `prune` and `regularize`, whose episodes may have led the user here.
FIRST_EPISODE = 1_000_000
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
        check_count("budget", budget, LEAST_BUDGET, MAX_BUDGET)
    check_share("level", level)
    check_seed(seed)
    if reference is not None:
        named = POLICY_PREFIX + reference if isinstance(reference, str) else reference
        options = replace(options, default_action=named)
    built = build_system(env, policy, options)
    if obstacle := why_not_debuggable(built):
        raise InputError(obstacle)
    built = with_fitted_bins(built, seed, RATE)
    with open_executor(workers, scheduler, executor) as pool:
        faults = find_faults(built, budget or _default_budget(built), level, seed, pool, progress)
    own = faults.return_before, faults._search.episodes
    warn_if_below_training(built.policy, options.max_steps, *own)
    code = {"features": options.features, "abstraction": options.abstraction}
    return replace(faults, _code=code | {"reference": built.default.policy})


def why_not_debuggable(system: System) -> str | None:
    space = system.default.space
    is_few = _is_table(system) or space.high[0] - space.low[0] < MOST_RULE_ACTIONS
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
    system: System,
    steps: int,
    level: float,
    seed: int,
    pool: Executor | None,
    progress: bool,
    log: Log | None = None,
) -> Faults:
    """The system's default is random or the reference. A `log` of it adds to the suspects."""
    proposer: Proposer
    origin = Provenance.from_origin(vars(system.settings))
    if _is_table(system):
        source, reading = None, system.with_abstraction(KeyReader("", system.abstraction))
        proposer = TableProposer(system.default, log)
    else:
        reader = feature_reader(system)
        source, reading = reader.features.source, system.with_abstraction(reader)
        proposer = RuleProposer(system.default, system.feature_names(reader.features), seed)
        origin = replace(origin, abstraction=None, fitted_abstraction={})
    first = EpisodeSeed(seed, Purpose.EVALUATION, 0)
    first = log.setup.evaluation_seed(seed) if log else first
    with (
        closing(Simulator(reading)) as simulator,
        progress_bar("Searching for faults", steps, show=progress) as advance,
    ):
        repeats, spent = quick_trial(system, seed, steps // 100)
        budget = Budget(
            steps,
            min(system.step_limit, steps // LEAST_EPISODES_IN_BUDGET),
            system.step_limit,
            advance,
            FIRST_EPISODE,
        )
        budget.spend(spent)
        runner = Runner(simulator, pool)
        player = Player(runner, seed, lambda amount: None)
        search = Search(
            simulator,
            player,
            proposer,
            lambda fixes: Arena(runner, fixes, budget, first, repeats),
            budget,
        )
        confirmed = search.confirmed(search.finalists())
        paired, length = search.measured(confirmed)
        advance(budget.left)
    # Finalists were entered anew in their order, which is that of applying them.
    fixes = sorted(search.verdicts, key=lambda fix: not search.verdicts[fix].is_finalist)
    gain = Gain.of(paired.after - paired.before)
    before, after = (float(returns.mean()) if len(returns) else math.nan for returns in paired[:2])
    found = FaultSearch(
        fixes,
        source,
        system.settings.names_by_action(),
        before,
        after,
        list(gain.interval(level)),
        gain.episodes,
        _missable(search, paired, search.race_steps / length),
    )
    notes = _notes(found, len(confirmed), level)
    table = table_of(_rows(fixes, search.verdicts, level), Faults._COLUMNS)
    asked = {"budget": steps, "level": level, "seed": seed}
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
    if len(paired.after) < 2 or episodes < 1:
        return math.inf
    rare = MEETINGS_NEEDED * float(np.ptp(paired.after)) / episodes
    gains = [v.gain for v in search.verdicts.values() if not v.confirmed and v.gain.episodes > 1]
    spreads = [gain.std_error * math.sqrt(gain.episodes) for gain in gains if gain.mean >= 0]
    spread = max([float(paired.after.std()), *spreads])
    # The episodes of a race are shared by the base and a few candidates.
    return max(rare, ERRORS_NEEDED * spread / math.sqrt(episodes / 4))


def _notes(found: FaultSearch, n_confirmed: int, level: float) -> list[str]:
    outcome = "No fault was confirmed." * (not n_confirmed)
    if n_confirmed and found.episodes:
        low, high = found.gain_interval
        gain = (
            f"{low:.3g}"
            if low == high
            else f"between {low:.3g} and {high:.3g} ({level:.0%} interval)"
        )
        outcome = (
            f"With the confirmed patches the mean return goes from {found.return_before:.4g} to "
            f"{found.return_after:.4g}, a gain of {gain}, on {found.episodes:,} new episodes that "
            "were not used to pick them."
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
