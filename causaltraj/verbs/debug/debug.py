"""The verb `debug`."""

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from causaltraj.core.checks import check_count, check_seed, check_share, names, refuse_unused
from causaltraj.core.errors import InputError
from causaltraj.core.executors import open_executor
from causaltraj.core.limits import MAX_BUDGET
from causaltraj.core.provenance import Provenance
from causaltraj.core.specs import name_of, spec_from
from causaltraj.core.stops import STOPPED, after_the_work, until_stopped, verb
from causaltraj.core.types import AnyPath
from causaltraj.deploy.exports.keeping import keep_steps
from causaltraj.deploy.exports.kept_steps import KeptSteps
from causaltraj.edits.patches import Fix, Patch, Patches
from causaltraj.logs.log import Log
from causaltraj.logs.settings import POLICY_PREFIX, changed_options, code_of, system_options
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.logs.tables.read import read_log
from causaltraj.pages.results import table_of
from causaltraj.policies.actors import Network
from causaltraj.policies.protocols import PolicyLike
from causaltraj.rollout.agent_checks import warn_if_below_training
from causaltraj.rollout.controllers import POLICY_ALONE
from causaltraj.rollout.filming import Film, film_of
from causaltraj.rollout.opening import open_rollouts
from causaltraj.rollout.pilots.bins import with_fitted_bins
from causaltraj.rollout.pilots.network_gate import feature_reader
from causaltraj.rollout.requests import Request
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import System, build_system
from causaltraj.rollout.workers import default_workers
from causaltraj.states.gate_models import KeyReader
from causaltraj.states.rules import Rules
from causaltraj.stats.intervals import difference_interval
from causaltraj.trials.gain_sources import remaining_sentences, source_sentences
from causaltraj.trials.guard import Guard
from causaltraj.trials.result import TrialResult
from causaltraj.verbs.debug import view
from causaltraj.verbs.debug.confirmation import (
    FOR_ALONE,
    FOR_MEASURING,
    Confirmation,
    Verdict,
    grouped,
)
from causaltraj.verbs.debug.edit_search import EditSearch
from causaltraj.verbs.debug.faults import REFERENCE, Faults, FaultSearch, patches_digest, wiring_key
from causaltraj.verbs.debug.from_log.debug_log import debug_log
from causaltraj.verbs.debug.mismatch.elsewhere import both_sides, opened_beside
from causaltraj.verbs.debug.mismatch.rewiring import Rewiring
from causaltraj.verbs.debug.race import Races, joined, patches_for
from causaltraj.verbs.debug.search import reserve, search_states
from causaltraj.verbs.debug.stages import ERROR_RATE, TRADE_OFF, UNCLEARED, VETOED
from causaltraj.verbs.debug.table_patches import RATE, TableProposer

MIN_BUDGET = 1000
MIN_EPISODES_IN_BUDGET = 40
# An edit is met in most episodes, so its test has the noise of whole returns and needs many of
# them. Discrete actions are also explored step by step.
EDIT_BUDGET, DISCRETE_EDIT_BUDGET = 1_500_000, 2_400_000
MAX_TRADE_OFFS = 2
MAX_LEADS = 50
MISMATCH_BUDGET = 500_000
TESTED_EPISODES = 250  # A large gain needs no more, for its test and all measurements.
PLAYING = ("budget", "reference", "trained_in", "workers", "scheduler", "executor")


@verb
def debug(
    env: Any,
    policy: PolicyLike | AnyPath | None = None,
    *,
    budget: int | None = None,
    reference: PolicyLike | AnyPath | None = None,
    trained_in: Any = None,
    level: float = 0.95,
    seed: int = 0,
    workers: int | None = None,
    scheduler: str | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    **system: Any,
) -> Faults:
    """Find edits that make the policy better, and confirm them on fresh episodes.

    Args:
        env: The environment, as in `collect`. Or, with no policy, anything that `read_log` opens:
            half of its episodes then propose the edits, and the others test them.
        policy: The policy, as in `collect`.
        budget: The most environment steps to play: by default 600,000 where states recur and
            100,000 on pixels. Otherwise up to 1,500,000, or 2,400,000 with Discrete actions.
            It grows with a vector simulator's lanes beyond 32.
        reference: A policy whose action is the one alternative to try.
        trained_in: The simulator in which the policy works, or a log or table of observations and
            actions from there. Only the differences between the two are then sought, by default
            within 500,000 steps. `env_kwargs`, `wrappers` and `disturbances` are for `env` alone.
        level: The confidence level of the intervals.
        seed: The seed of every random draw.
        workers: The number of local processes: by default 1, or up to 4 for long work on a system
            that is named by ids and files.
        scheduler: The address of a Dask cluster to run on instead.
        executor: Any `concurrent.futures.Executor` to run on instead.
        progress: Show progress on standard error.
        system: The options of `collect` that make the system, such as `abstraction`, `features`,
            `action_mask` or `max_steps`.
    """
    options = system_options("debug", system)
    check_share("level", level)
    check_seed(seed)
    if policy is None:
        playing = (budget, reference, trained_in, workers, scheduler, executor)
        unused = [n for n, value in zip(PLAYING, playing, strict=True) if value is not None]
        unused += sorted(set(changed_options(system)) - {"failures"})
        refuse_unused(unused, "a log is debugged without playing, and convert gives it names")
        failures = None if options.failures is None else names(options.failures)
        return debug_log(_log_of(env), failures, level, seed, progress)
    if not (isinstance(options.default_action, str) and options.default_action == "random"):
        raise InputError(
            "debug tries every action, or those of a reference. It has no default action."
        )
    if budget is not None:
        check_count("budget", budget, MIN_BUDGET, MAX_BUDGET)
    if reference is not None:
        named = POLICY_PREFIX + reference if isinstance(reference, str) else reference
        options = replace(options, default_action=named)
    refuse_unused(
        ["reference"] * (reference is not None and trained_in is not None),
        "trained_in is compared alone",
    )
    built = build_system(env, policy, options, has_targets=trained_in is not None)
    built, trained = (built, None) if trained_in is None else both_sides(built, trained_in, options)
    usual = _default_budget(built) if trained is None else MISMATCH_BUDGET
    steps = int(budget or usual * built.budget_scale)
    usual = default_workers([env, policy, reference, trained_in, *code_of(options)], steps)
    pilot = EpisodeSeed(seed, Purpose.PILOT, 0)
    with (
        open_executor(workers, scheduler, executor, usual) as pool,
        open_rollouts(built, pilot, pool, steps) as rollouts,
        ExitStack() as stack,
    ):
        if trained is None:
            rollouts = rollouts.of(with_fitted_bins(rollouts, seed, RATE))
        elif isinstance(trained, System):
            trained = stack.enter_context(opened_beside(rollouts, trained, pilot, pool))
        faults = find_faults(rollouts, pilot, level, progress, None, budget is None, trained)
    if trained_in is not None:
        faults = faults._noting(trained_in=name_of(trained_in))
    own = faults.return_before, faults.search.episodes
    warn_if_below_training(built.policy, options.max_steps, *own)
    code = {"features": options.features, "abstraction": options.abstraction}
    given = code | {
        "policy": policy,
        "reference": reference,
        "vec_normalize": options.vec_normalize,
    }
    if isinstance(policy, Network) and len(policy.read_from) > getattr(policy, "normalizes", 0):
        given |= dict(zip(("policy", "vec_normalize"), policy.read_from, strict=False))
    specs = {role: spec_from(own, Path()) for role, own in given.items() if own is not None}
    search = replace(faults.search, named=specs)
    return replace(faults, search=search, _code=code | {"reference": built.default.policy})


def _is_table(system: System) -> bool:
    """Are patches sought state by state? That takes a few alternatives to try in each."""
    has_alternatives = system.default.space.is_discrete or system.default.policy is not None
    return (
        has_alternatives and system.features is None and not isinstance(system.abstraction, Rules)
    )


def _default_budget(system: System) -> int:
    if _is_table(system) or not system.default_features.is_readable:
        return system.default_budget
    return DISCRETE_EDIT_BUDGET if system.default.space.is_discrete else EDIT_BUDGET


def find_faults(
    rollouts: Rollouts,
    first: EpisodeSeed,
    level: float,
    progress: bool,
    log: Log | None = None,
    is_budget_open: bool = False,
    trained: Any = None,
) -> Faults:
    """The system's default is random or the reference. A `log` of it adds to the suspects.

    `trained` is the service of the simulator that it was trained in, or a trace's episodes.
    """
    system = rollouts.system
    budget = rollouts.budget
    budget.horizon = min(system.step_limit, budget.limit // MIN_EPISODES_IN_BUDGET)
    origin = Provenance.from_origin(vars(system.settings))
    is_table = _is_table(system) and trained is None
    rollouts = rollouts.reading(
        KeyReader("", system.abstraction) if is_table else feature_reader(system)
    )
    guard = Guard.of(rollouts, first)
    races = Races(rollouts, first.stream(Purpose.SEARCH).replayables(), guard)
    tests = Confirmation(rollouts, first, guard)
    has_seeds = rollouts.reproducible.policy
    proposer = TableProposer(system.default, log if is_table else None)
    search = None
    if not is_table:
        search = EditSearch(races, feature_reader(system).features, first)
        origin = replace(origin, abstraction=None, fitted_abstraction={})
    rewiring = Rewiring(races, first)
    missable = math.inf
    with until_stopped() as interruption, budget.shown("Searching for faults", progress):
        if search is None:
            finalists = search_states(races, proposer, first)
        elif rewiring.settles(trained):
            finalists = [joined(races.accepted)] * bool(races.accepted)
            search.describe()
            length = max(rollouts.simulator.pool.longest, rewiring.longest)
            needed = TESTED_EPISODES * length * rollouts.width + reserve(budget)
            budget.lower_to((budget.spent + needed) / (1 - FOR_MEASURING - FOR_ALONE))
        else:
            finalists = grouped(search.finalists(is_budget_open), races.leads, budget.left / 2)
        risky = sorted(set(races.risky) - set(finalists), key=lambda fix: _order(fix, races))
        tests.test([*finalists, *risky[:MAX_TRADE_OFFS]], races.leads)
        tests.measure_alone()
        tests.measure_worth()
        tests.measure()
        if not tests.confirmed:
            missable = tests.largest_gain(proposer.alternatives(), level)
    if STOPPED in interruption and not races.leads:
        raise KeyboardInterrupt  # There is nothing to keep, and the verb raises the error itself.
    if interruption and not tests.is_measured:  # The last measurement could still have vetoed.
        for fix in tests.confirmed:
            tests.verdicts[fix] = tests.verdicts[fix]._replace(stage=UNCLEARED)

    leads = sorted(races.leads.keys() - tests.verdicts.keys(), key=lambda fix: _order(fix, races))
    leads = (
        leads if is_table else [fix for fix in leads if not any(p.wiring for p in fix)][:MAX_LEADS]
    )
    verdicts = tests.verdicts | {fix: Verdict(races.leads[fix], 1.0, "search") for fix in leads}
    alone = {fix[0]: gain for fix, gain in races.gains_alone.items() if len(fix) == 1}
    table = table_of(
        _rows(verdicts, alone | tests.gains_alone, tests.worths, level, has_seeds), Faults._COLUMNS
    )
    found = replace(
        _measured(search.found if search else FaultSearch(), tests.measured, level),
        rules={
            patch.state: patch.rule.conditions for fix in verdicts for patch in fix if patch.rule
        },
        wirings={
            wiring_key(patch.edit.kind, patch.edit.target, number): patch.wiring
            for number, fix in enumerate(verdicts, 1)
            for patch in fix
            if patch.edit and patch.wiring
        },
        trained_return=rewiring.trained_return,
        action_names=system.settings.names_by_action(),
        missable=missable,
        shown_seed=_example_seed(tests.measured) if has_seeds and tests.confirmed else None,
        measured=patches_digest(table),
        tried=len(races.tried),
        is_batched=rollouts.simulator.actor.takes_arrays,
        has_act_batch=any(hasattr(p, "act_batch") for p in (system.policy, system.default.policy)),
    )
    unsettled = [
        v.paired
        for v in verdicts.values()
        if v.q_value >= ERROR_RATE and v.stage != VETOED and not v.paired.fails_more()
    ]
    is_patched = bool(tests.confirmed and len(tests.measured))
    tried = (patch for move in races.tried for fix in move.added for patch in fix)
    findings = [
        *remaining_sentences(tests.measured) * is_patched,
        view.outcome_sentence(found, bool(tests.confirmed), level, trained is not None),
        *source_sentences(tests.measured) * is_patched,
        *view.trained_sentences(found, is_patched),
        *rewiring.notes,
    ]
    method = []
    if not interruption:
        is_open = not (tests.confirmed or tests.is_one_episode or trained is not None)
        method = [
            *[view.tried_sentence(found, tried)] * (trained is None),
            *view.caution_sentences(tests, has_seeds),
            *view.open_sentences(unsettled * is_open, budget.limit),
        ]
    patches = patches_for(system, tests.confirmed)
    kept = KeptSteps()
    if (
        found.places or is_table or found.inputs or found.wirings
    ):  # Nothing can be exported of raw pixels.
        with after_the_work():
            kept = keep_steps(rollouts, patches, _showing(table, first))
    method += [*(search.notes if search else ()), *rollouts.caveats()]
    asked = {"budget": budget.limit, "level": level, "seed": first.seed, **system.ending_options()}
    faults = Faults(
        table, origin.of_result(asked, interruption or findings, method=method), found, kept
    )
    if found.shown_seed is not None:
        shown = first.from_reset(found.shown_seed)
        faults = replace(faults, _films=partial(_films, rollouts.system, shown, patches))
    return faults.with_change_words()


def _films(system: System, seed: EpisodeSeed, patches: Patches) -> list[Film]:
    return [film_of(system, Request(seed, own)) for own in (POLICY_ALONE, patches)]


def _showing(table: pd.DataFrame, first: EpisodeSeed) -> Iterator[EpisodeSeed]:
    """Judging episodes, and first those in which each confirmed patch is known to act."""
    resets = table["episode_seed"][table["confirmed"]].dropna().unique()
    shown = (first.from_reset(int(reset)) for reset in resets)
    return chain(shown, first.stream(Purpose.MEASUREMENT).replayables())


def _order(fix: Fix, races: Races) -> tuple[float, str]:
    return -float(races.leads[fix].gains.mean()), repr(fix)


def _measured(found: FaultSearch, paired: TrialResult, level: float) -> FaultSearch:
    before, after = paired.performances(level)
    return replace(
        found,
        return_before=before.mean_return,
        return_after=after.mean_return,
        before=before,
        after=after,
        gain_interval=list(difference_interval(paired.gains, level)),
        episodes=len(paired),
    )


def _rows(
    verdicts: Mapping[Fix, Verdict],
    gains_alone: Mapping[Patch, float],
    worths: Mapping[Patch, float],
    level: float,
    has_seeds: bool,
) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for number, (fix, verdict) in enumerate(verdicts.items(), 1):
        gains = verdict.paired.gains
        low, high = difference_interval(gains, level)
        rows += (
            {
                "state": patch.state,
                "policy_action": patch.policy_action,
                "better_action": REFERENCE if patch.needs_reference else patch.better_action,
                "gain": gains.sum() / max(len(gains), 1),
                "ci_low": low,
                "ci_high": high,
                "q_value": verdict.q_value,
                "confirmed": verdict.confirmed,
                "episode_seed": _example_seed(verdict.paired) if has_seeds else None,
                "stage": verdict.stage,
                "episodes": len(gains),
                "patch": number,
                "gain_alone": gains_alone.get(patch, math.nan),
                "worth": worths.get(patch, math.nan),
                "failed_change": verdict.paired.failed_change,
                "trade_off": verdict.stage == TRADE_OFF,
                **dict(zip(("edit", "target", "amount"), patch.edit or (), strict=False)),
            }
            for patch in fix
        )
    return sorted(rows, key=lambda row: (not row["confirmed"], row["q_value"] == 1, -row["gain"]))


def _example_seed(result: TrialResult) -> int | None:
    """With the median gain among those that it saves from failing, or that gain. Else the worst."""
    order = np.argsort(result.gains, kind="stable")
    gaining = order[result.gains[order] > 0]
    saved = gaining[result.before.failed[gaining] > result.after.failed[gaining]]
    typical = saved if len(saved) else gaining
    shown = typical[len(typical) // 2 :] if len(typical) else order
    return result.seeds[shown[0]].reset if len(shown) else None


def _log_of(source: Any) -> Log:
    is_simulator = callable(source) or hasattr(source, "reset")
    if is_simulator or (isinstance(source, str) and not Path(source).exists()):
        raise InputError(
            f"There is no log {name_of(source)}. To debug in a simulator, give the policy too."
        )
    return read_log(source)
