"""Checks of a log and its effects, each with a verdict in plain words and a bounded cost."""

import numpy as np
import pandas as pd
from scipy import stats

from causaltraj.core.types import Array
from causaltraj.effects.catalogue import estimator_named
from causaltraj.effects.decisions import decisions_of
from causaltraj.effects.diagnostics.coin_check import FALSE_ALARM_RATE, coin_check
from causaltraj.effects.diagnostics.markov_check import markov_check
from causaltraj.effects.diagnostics.refuters import refuter_checks
from causaltraj.effects.estimators.ipw import decision_coins
from causaltraj.effects.estimators.paired import fork_gains, sign_coins
from causaltraj.effects.fit import Diagnostic, Options
from causaltraj.effects.inference.randomization import Coins, p_values, q_values
from causaltraj.effects.markov_model import transitions_of
from causaltraj.logs.designs import FORKING
from causaltraj.logs.log import Log

ENOUGH_EPISODES = 10
PLACEBOS = 19
MOST_PLACEBO_COINS = 100_000


def diagnose(log: Log, effects: pd.DataFrame, seed: int) -> tuple[Diagnostic, ...]:
    options = Options(discount=float(effects["discount"].iloc[0]), seed=seed)
    decisions = None if log.design in FORKING else decisions_of(log, options)
    if decisions is None:
        coins = sign_coins(fork_gains(log, options.discount or 1)[0])
    else:
        coins = decision_coins(decisions)
    checks = (
        coin_check(log),
        data_check(log, effects),
        placebo_check(coins, seed),
        *refuter_checks(decisions, effects, seed),
    )
    if not estimator_named(effects["estimator"].iloc[0]).is_markov:
        return checks
    return (*checks, markov_check(log.rows, transitions_of(log, None).following, seed))


def data_check(log: Log, effects: pd.DataFrame) -> Diagnostic:
    rows = log.rows
    enough = effects["state"][effects[["n_policy", "n_default"]].min(axis=1) >= ENOUGH_EPISODES]
    covered = float(pd.Index(rows.keys).isin(enough)[rows.state[rows.fork == 0]].mean())
    verdict = (
        f"{len(enough):,} of {len(effects):,} states have at least {ENOUGH_EPISODES} episodes in "
        f"each arm. They account for {covered:.0%} of the steps."
    )
    advice = "" if covered >= 0.5 else " Collect more episodes, or use a coarser abstraction."
    return Diagnostic("Enough data", not advice, verdict + advice)


def placebo_check(coins: Coins, seed: int) -> Diagnostic:
    """Redraw the design's coins with the outcomes held fixed, so that no effect is real."""
    name, rng = "Placebo", np.random.default_rng(seed)
    coins = coins.where(np.arange(min(len(coins.group), MOST_PLACEBO_COINS)))
    present = np.bincount(coins.group, minlength=coins.n_groups) > 0

    def evidence(heads: Array) -> tuple[float, bool]:
        p = p_values(coins._replace(heads=heads))[present]
        # Fisher's sum of log p-values, less the part that every null state would add.
        strength = np.maximum(-np.log(np.maximum(p, 1e-300) / 0.05), 0).sum()
        return float(strength), bool((q_values(p) < 0.05).any())

    fakes = [evidence(rng.random(len(coins.group)) < coins.chance) for _ in range(PLACEBOS)]
    alarms = sum(found for _, found in fakes)
    count = f"With the coins redrawn {PLACEBOS} times, {alarms} showed a discovery"
    if stats.binom.sf(alarms - 1, PLACEBOS, 0.05) < FALSE_ALARM_RATE:
        return Diagnostic(name, False, f"{count}: too many. Do not trust this log's q-values.")
    if evidence(coins.heads)[0] <= max(strength for strength, _ in fakes):
        return Diagnostic(
            name,
            False,
            "The real coins show no more effect than redrawn ones. Either the log is too small, "
            "the policy is no better than the default, or the flags are not the real coins.",
        )
    return Diagnostic(name, True, f"{count} (up to 5% may). The real coins show more than any.")
