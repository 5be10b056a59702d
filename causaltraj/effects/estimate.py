"""The verb `estimate`."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from causaltraj.core.errors import warn
from causaltraj.effects.catalogue import (
    check_estimator,
    checked_options,
    estimators_for,
    fit_estimator,
)
from causaltraj.effects.diagnostics.coin_check import coin_check
from causaltraj.effects.inference.randomization import q_values
from causaltraj.effects.result import Effects
from causaltraj.logs.tables.convert import LogSource, read_log


def estimate(
    log: LogSource,
    *,
    estimator: str | None = None,
    discount: float | None = None,
    level: float = 0.95,
    resamples: int = 1000,
    covariates: Sequence[str] = (),
    states: Sequence[str] = (),
    seed: int = 0,
) -> Effects:
    """Estimate each state's causal effect on the return.

    Args:
        log: A `Log`, or anything that `read_log` opens.
        estimator: `ipw`, `paired`, `markov`, `regression`, `forest` or `dowhy:METHOD`. The default
            is `ipw`, or `paired` for a branch log.
        discount: The return's discount per step. The default is 1, but `markov` picks its own.
        level: The confidence level of the intervals.
        resamples: The number of bootstrap resamples.
        covariates: Columns that were known before each coin, for the estimators that adjust.
        states: The keys of the states that `dowhy:METHOD` is run on.
        seed: The seed of the resampling.
    """
    options = checked_options(discount, level, resamples, seed, covariates, states)
    if estimator is not None:
        check_estimator(estimator, options)
    log = read_log(log)
    estimator = estimator or estimators_for(log.design)[0]
    fit = fit_estimator(log, estimator, options)
    columns = {"effect": fit.effect, **fit.uncertainty}
    numbers = {
        name: np.where(fit.status == "ok", columns.get(name, np.nan), np.nan)
        for name in ("effect", "std_error", "ci_low", "ci_high", "p_value")
    }
    table = pd.DataFrame(
        {
            "state": log.rows.keys,
            **numbers,
            "q_value": q_values(numbers["p_value"]),
            "n_policy": fit.n_policy.astype(np.int64),
            "n_default": fit.n_default.astype(np.int64),
            "status": fit.status,
            "estimator": estimator,
            "estimand": fit.estimand,
            "discount": float(fit.discount),
            "level": float(level),
        }
    ).sort_values("effect", ascending=False, kind="stable", ignore_index=True)
    coins = coin_check(log)
    if coins.passed is False:
        warn(coins.verdict)
    notes = (*fit.notes, *(c.verdict for c in (coins, *fit.checks) if c.passed is False))
    asked: dict[str, object] = {
        "estimator": estimator,
        "discount": discount,
        "level": level,
        "resamples": int(resamples),
    }
    asked |= {"covariates": [*options.covariates], "states": [*options.states], "seed": int(seed)}
    return Effects(table, log.provenance.of_result(asked, notes), log, fit.details)
