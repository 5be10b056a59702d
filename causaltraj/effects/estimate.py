"""The verb `estimate`, and the table of estimators."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module

import numpy as np
import pandas as pd

from causaltraj.effects.coin_check import coin_check
from causaltraj.effects.fit import Fit, Options
from causaltraj.effects.randomization import q_values
from causaltraj.effects.result import Effects
from causaltraj.errors import InputError, check_choice, check_count, check_seed, check_share, warn
from causaltraj.logs.convert import LogSource, read_log
from causaltraj.logs.log import Log
from causaltraj.logs.schema import MAX_RESAMPLES
from causaltraj.options import names

# Each is the function `(Log, Options) -> Fit` in the module of the same name, imported on use.
ESTIMATORS = {
    "ipw": "ipw",
    "paired": "paired",
    "markov": "markov",
    "regression": "regression",
    "forest": "forest",
    "dowhy:METHOD": "stock_dowhy",
}
TAKE_COVARIATES = ("regression", "forest", "dowhy:METHOD")
LEAST_RESAMPLES = 20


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

    The estimator defaults to `ipw`, or `paired` for a branch log. The discount defaults to 1,
    but `markov` picks its own. `states` names the states that `dowhy:METHOD` is run on.
    """
    options = checked_options(discount, level, resamples, seed, covariates, states)
    check_estimator(estimator, options)
    log = read_log(log)
    estimator = estimator or default_estimator(log)
    fit = fit_estimator(log, estimator, options)
    columns = {"effect": fit.effect, **fit.uncertainty}
    numbers = {
        name: np.where(fit.status == "ok", columns.get(name, np.nan), np.nan)
        for name in ("effect", "std_error", "ci_low", "ci_high", "p_value")
    }
    table = pd.DataFrame(
        {
            "state": log._rows.keys,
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
    return Effects(table, notes, log, fit.details, _options=asked)


def default_estimator(log: Log) -> str:
    return "paired" if log.design == "branch" else "ipw"


def checked_options(
    discount: float | None,
    level: float,
    resamples: int,
    seed: int,
    covariates: Sequence[str] = (),
    states: Sequence[str] = (),
) -> Options:
    if discount is not None:
        check_share("discount", discount, one=True)
    check_share("level", level)
    check_count("resamples", resamples, LEAST_RESAMPLES, MAX_RESAMPLES)
    check_seed(seed)
    return Options(discount, level, resamples, seed, names(covariates), names(states))


def listed_name(estimator: str | None) -> str:
    return "dowhy:METHOD" if str(estimator).startswith("dowhy:") else estimator or "ipw"


def check_estimator(estimator: str | None, options: Options) -> None:
    listed = listed_name(estimator)
    check_choice("estimator", listed, ESTIMATORS)
    if options.covariates and listed not in TAKE_COVARIATES:
        raise InputError(f"Covariates need one of the estimators {', '.join(TAKE_COVARIATES)}.")
    if options.states and listed != "dowhy:METHOD":
        raise InputError("Only dowhy:METHOD runs on named states. The others cover all states.")


def fit_estimator(log: Log, estimator: str, options: Options) -> Fit:
    for key in set(options.states).difference(log._rows.keys):
        raise InputError(f"The log has no state {key!r}. Copy the key from the effects table.")
    name = ESTIMATORS[listed_name(estimator)]
    function = getattr(import_module(f"{__package__}.{name}"), name)
    return function(log, replace(options, variant=estimator.partition(":")[2]))
