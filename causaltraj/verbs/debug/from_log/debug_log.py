"""Faults from a log: one half of its episodes proposes patches, and the other tests them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.progress import late_progress_bar
from causaltraj.core.provenance import Provenance
from causaltraj.deploy.exports.kept_steps import KeptStep, KeptSteps
from causaltraj.edits.patches import Patch
from causaltraj.effects.diagnostics.coin_check import coin_check
from causaltraj.effects.off_policy.draws import Draws
from causaltraj.effects.off_policy.logged import logged_feature_names
from causaltraj.effects.off_policy.own_return import fitted_halves, own_return
from causaltraj.logs.log import Log, log_caveats
from causaltraj.logs.observations import observation_of, places_of
from causaltraj.logs.policy_actions import action_name
from causaltraj.pages.results import table_of
from causaltraj.states.vocabulary import Vocabulary
from causaltraj.stats.performance import Performance
from causaltraj.verbs.debug.faults import Faults, FaultSearch, patches_digest
from causaltraj.verbs.debug.from_log import view
from causaltraj.verbs.debug.from_log.endings import ending_labels, guarded_endings
from causaltraj.verbs.debug.from_log.evidence import Evidence, patched_ratios
from causaltraj.verbs.debug.from_log.proposals import (
    MIN_TRIES,
    advantages,
    changes_in,
    rule_patches,
    state_patches,
)
from causaltraj.verbs.debug.from_log.testing import Promise, Tested, missable_gain, tested_in_turn

MIN_EPISODES = 60
KEPT_PER_PATCH = 32
OBSERVATION = "observation"


def debug_log(
    whole: Log, failures: Sequence[str] | None, level: float, seed: int, progress: bool
) -> Faults:
    log = whole.sample
    draws = Draws.of(log)
    if log.n_episodes < MIN_EPISODES:
        raise InputError(
            f"Finding and testing faults takes {MIN_EPISODES} episodes or more, "
            f"and the log has {log.n_episodes}."
        )
    if (coins := coin_check(log)).passed is False:
        raise InputError(coins.verdict)
    returns = log.rows.episode_returns()
    labels = ending_labels(log)
    guarded = guarded_endings(labels, returns, failures)
    with late_progress_bar("Searching the log", 3, show=progress) as advance:
        steps, is_first, learns, model, values, _ = fitted_halves(log, seed)
        advance(1)
        found = _search_of(log, draws, steps.inputs[learns])
        own_steps, own_draws = steps.take(learns), draws.take(learns)
        advantage = advantages(own_steps, own_draws, values[learns])
        if found.source is None:
            leads = state_patches(own_steps, own_draws, advantage, log.rows.keys)
        else:
            words = Vocabulary.from_data(found.vocabulary).words
            leads = rule_patches(own_steps, own_draws, advantage, words, seed)
        advance(1)
        evidence = Evidence(steps, draws, log.rows.keys, model, ~is_first, values)
        endings = {name: flags[~is_first[steps.starts]] for name, flags in guarded.items()}
        before = own_return(log, level, seed)
        tests = tested_in_turn(leads, evidence, endings, before.mean_return, level)
        advance(1)
    confirmed = [test for test in tests if test.is_confirmed]
    gain = confirmed[-1].total if confirmed else None
    tries = [int(np.count_nonzero(change.ratios)) for change in changes_in(own_draws)]
    count = len(evidence.steps.starts)
    table = table_of(_rows(tests, count), Faults._COLUMNS)
    found = replace(
        found,
        rules={test.patch.state: test.patch.rule.conditions for test in tests if test.patch.rule},
        return_before=before.mean_return,
        return_after=before.mean_return + (gain.mean if gain else 0),
        gain_interval=[gain.low, gain.high] if gain else [math.nan] * 2,
        episodes=count,
        missable=missable_gain(evidence)
        if max(tries, default=0) >= MIN_TRIES and not gain
        else math.inf,
        before=before,
        after=_after(before, gain),
        measured=patches_digest(table),
        tried=len(tests),
    )
    notes = [
        view.outcome_sentence(log, found, gain, level),
        *view.next_sentences(log, found, float(returns.std()), tries, draws.space),
    ]
    method = [
        *view.evidence_sentences(log, tests, found.source is not None),
        *view.guard_sentences(tests, guarded, labels, failures is not None),
        *log_caveats(log),
    ]
    asked = {"level": level, "seed": seed} | ({"failures": failures} if failures else {})
    origin = _origin(log, draws, found).of_result(asked, notes, method=method)
    kept = _kept_steps(log, evidence, [test.patch for test in tests], found)
    return Faults(table, origin, found, kept).with_change_words()


def _after(before: Performance, gain: Promise | None) -> Performance:
    if gain is None:
        return before
    mean = before.mean_return + gain.mean
    below = math.hypot(before.mean_return - before.return_low, gain.mean - gain.low)
    above = math.hypot(before.return_high - before.mean_return, gain.high - gain.mean)
    return Performance(mean, mean - below, mean + above, episodes=before.episodes)


def _search_of(log: Log, draws: Draws, inputs: Any) -> FaultSearch:
    """What patches need to know of the log. Nothing says how its policy was called."""
    space = draws.space
    actions = range(space.low[0], space.high[0] + 1) if space.is_discrete else ()
    names = {str(action): action_name(log, action) for action in actions}
    found = FaultSearch(
        action_names={number: name for number, name in names.items() if name != number},
        is_batched=True,
        has_act_batch=True,
        evidence="log" if log.setup.system else "table",
    )
    if inputs.ndim == 1:
        return found
    source = (log.setup.system and log.setup.system.features) or OBSERVATION
    vocabulary = Vocabulary.of(logged_feature_names(log.setup), inputs)
    places = places_of(_observation(log, inputs[0]))
    return replace(found, source=source, vocabulary=vocabulary.to_data(), places=places)


def _observation(log: Log, values: Any) -> Any:
    """As the features came. A table's are one array."""
    layout = log.setup.provenance.step_feature_layout
    return observation_of(values, layout) if log.setup.system and layout else values


def _origin(log: Log, draws: Draws, found: FaultSearch) -> Provenance:
    origin = replace(
        log.provenance, action_space=draws.space.to_settings(), default_action="random"
    )
    if found.source is not None:
        return replace(origin, abstraction=None, fitted_abstraction={})
    return replace(origin, abstraction=origin.abstraction or "exact")


def _rows(tests: Sequence[Tested], episodes: int) -> list[Mapping[str, Any]]:
    rows = [
        {
            "state": test.patch.state,
            "policy_action": test.patch.policy_action,
            "better_action": test.patch.better_action,
            **dict(zip(("gain", "ci_low", "ci_high"), test.gain, strict=True)),
            "q_value": test.q_value,
            "confirmed": test.is_confirmed,
            "stage": test.stage,
            "episodes": episodes,
            "patch": number,
            "gain_alone": math.nan,
            "failed_change": test.rise,
            "trade_off": test.is_trade_off,
            **dict(zip(("edit", "target", "amount"), test.patch.edit or (), strict=False)),
        }
        for number, test in enumerate(tests, 1)
    ]
    return sorted(rows, key=lambda row: not row["confirmed"])


def _kept_steps(
    log: Log, evidence: Evidence, patches: Sequence[Patch], found: FaultSearch
) -> KeptSteps:
    """Where the log holds the observations themselves: some of each patch's steps, and others."""
    steps, draws, keys = evidence.steps, evidence.draws, evidence.keys
    is_table = log.setup.system is None
    is_numbered = log.provenance.abstraction == "exact" and all(map(str.isdecimal, keys))
    if not (is_table or found.source == OBSERVATION or (found.source is None and is_numbered)):
        return KeptSteps()
    actions = draws.unpatched
    own = draws.space.rows(draws.space.shaped(actions.reshape(len(actions), -1)))
    acting = (patched_ratios(steps, draws, [patch], keys)[1] for patch in patches)
    rng = np.random.default_rng(0)
    chosen = [
        rng.permutation(np.flatnonzero(rows))[:KEPT_PER_PATCH]
        for rows in (*acting, np.ones(len(own)))
    ]
    in_turn = (rows[n] for n in range(KEPT_PER_PATCH) for rows in chosen if n < len(rows))

    def seen(row: int) -> Any:
        if found.source:
            return _observation(log, steps.inputs[row])
        key = str(keys[steps.inputs[row]])
        return key if is_table else int(key)

    return KeptSteps([KeptStep(seen(row), None, own[row]) for row in in_turn])
