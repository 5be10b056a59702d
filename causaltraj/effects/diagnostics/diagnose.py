"""All checks of a log and its effects, each with a verdict in plain words and a bounded cost."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from causaltraj.effects.catalogue import estimator_named, fit_estimator
from causaltraj.effects.decisions import Decisions, decisions_of
from causaltraj.effects.diagnostics.coin_check import coin_check
from causaltraj.effects.diagnostics.logged_return import logged_return_check
from causaltraj.effects.diagnostics.markov_check import markov_check
from causaltraj.effects.diagnostics.refuters import placebo_check, refuter_checks
from causaltraj.effects.diagnostics.sample_size import data_check
from causaltraj.effects.fit import Diagnostic, Options
from causaltraj.effects.markov_model import transitions_of
from causaltraj.logs.designs import MUTATING, SAMPLED
from causaltraj.logs.log import Log
from causaltraj.stats.randomization import Coins


def diagnose(
    log: Log,
    table: pd.DataFrame,
    asked: Mapping[str, Any],
    coins: Coins | None,
    decisions: Decisions | None,
) -> tuple[Diagnostic, ...]:
    """`table` has the effects, and `asked` their options. The rest is what their fit kept."""
    if log.design == SAMPLED:
        return coin_check(log), data_check(log, table)
    name = table["estimator"].iloc[0]
    discount = float(table["discount"].iloc[0])
    seed = asked.get("seed", 0)
    options = Options(discount, seed=seed)
    estimator = estimator_named(name)
    if coins is None and estimator.has_test:  # The effects were read from a file.
        covariates = tuple(asked.get("covariates", ()))
        fit = fit_estimator(log, name, replace(options, covariates=covariates))
        coins = fit.coins
        decisions = fit.details.get("decisions")
    tested = f"the randomization test of {name}"
    refitted = name
    if decisions is None and log.design in MUTATING:
        decisions = decisions_of(log, options)
        refitted = f"ipw (DoWhy cannot refit {name})"
        if coins is None:
            coins = decisions.coins()
            tested = f"the randomization test of ipw ({name} has none)"
    checks = [coin_check(log), data_check(log, table)]
    if coins is not None:
        checks.append(placebo_check(coins, tested, seed))
    checks += refuter_checks(decisions, refitted, table, seed)
    if estimator.is_markov:
        checks.append(markov_check(log, transitions_of(log, discount), seed))
    return (*checks, *filter(None, [logged_return_check(log)]))
