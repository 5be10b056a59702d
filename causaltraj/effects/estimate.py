"""The verb `estimate`."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np
import pandas as pd

from causaltraj.core.checks import refuse_unused
from causaltraj.core.errors import InputError, warn
from causaltraj.core.result_files import typed_table
from causaltraj.core.stops import verb
from causaltraj.core.types import Array
from causaltraj.effects import view
from causaltraj.effects.catalogue import (
    SUMMABLE,
    check_estimator,
    checked_options,
    estimators_for,
    fit_estimator,
)
from causaltraj.effects.diagnostics.coin_check import coin_check
from causaltraj.effects.fit import Options
from causaltraj.effects.inference.testing import is_supported, randomization_p_values
from causaltraj.effects.other_actions import other_action_effects
from causaltraj.effects.result import ACTION_COLUMNS, Effects
from causaltraj.effects.state_sums import pass_executor
from causaltraj.logs.log import Log, log_caveats
from causaltraj.logs.tables.read import LogSource, read_log
from causaltraj.states.catalogue import logged_abstraction
from causaltraj.states.rules import Rules
from causaltraj.stats.intervals import MIN_EPISODES
from causaltraj.stats.multiplicity import q_values

STREAMED = "The log was read part by part, and its intervals and tests come from sums per state."
LEAD_RESAMPLES = 400


@verb
def estimate(
    log: LogSource,
    *,
    estimator: str | None = None,
    discount: float | None = None,
    level: float = 0.95,
    resamples: int = 1000,
    covariates: Sequence[str] = (),
    states: Sequence[str] = (),
    by_action: bool = False,
    seed: int = 0,
    workers: int = 1,
    scheduler: str | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> Effects:
    """Estimate each state's causal effect on the return.

    Args:
        log: A `Log`, or anything that `read_log` opens.
        estimator: `ipw`, `aipw`, `paired`, `markov`, `regression`, `forest` or `dowhy:METHOD`. The
            default is `ipw`, or `paired` for a branch log.
        discount: The return's discount per step; 0 gives the effect on the step's own reward. The
            default is 1, but `markov` picks its own.
        level: The confidence level of the intervals.
        resamples: The number of bootstrap resamples.
        covariates: Columns that were known before each coin, for the estimators that adjust.
        states: The keys of the states that `dowhy:METHOD` is run on.
        by_action: Estimate instead what each other action gains over the policy's own.
        seed: The seed of the resampling.
        workers: The number of local processes for the pass over a large log.
        scheduler: The address of a Dask cluster to run that on instead.
        executor: Any `concurrent.futures.Executor` to run that on instead.
        progress: Show progress on standard error, if the work takes long.
    """
    options = checked_options(discount, level, resamples, seed, covariates, states)
    if estimator is not None:
        check_estimator(estimator, options)
    log = read_log(log)
    if by_action:
        unused = [
            *["estimator"] * (estimator not in (None, "ipw")),
            *["covariates"] * bool(covariates),
            *["states"] * bool(states),
        ]
        refuse_unused(unused, "effects by action are estimated by ipw alone")
        with pass_executor(log.is_large, workers, scheduler, executor) as pool:
            return _by_action(log, replace(options, progress=progress, executor=pool))
    estimator = estimator or estimators_for(log.design)[0]
    check_estimator(estimator, options, log.design)
    is_streamed = log.is_large and estimator in SUMMABLE
    log = log if is_streamed else log.sample
    with pass_executor(is_streamed, workers, scheduler, executor) as pool:
        fit = fit_estimator(log, estimator, replace(options, progress=progress, executor=pool))
    columns = {"effect": fit.effect, **fit.uncertainty}
    columns["mean_policy"], columns["mean_default"] = fit.means
    is_thin = np.minimum(fit.n_policy, fit.n_default) < MIN_EPISODES
    if estimator != "markov":  # It looks past the end of an episode that timed out.
        returns = fit.details.get("return_ranges")
        returns = log.rows.returns_onward(fit.discount) if returns is None else returns
        columns |= _possible(columns, is_thin, returns)
    if fit.coins is not None and fit.uncertainty:
        columns["p_value"] = np.fmax(columns["p_value"], randomization_p_values(fit.coins))

    def where_ok(*names: str) -> dict[str, Array]:
        return {n: np.where(fit.status == "ok", columns.get(n, np.nan), np.nan) for n in names}

    numbers = where_ok("effect", "std_error", "ci_low", "ci_high", "p_value")
    table = pd.DataFrame(
        {
            "state": fit.keys,
            **numbers,
            "q_value": q_values(numbers["p_value"]),
            "n_policy": fit.n_policy.astype(np.int64),
            "n_default": fit.n_default.astype(np.int64),
            "status": fit.status,
            "estimator": estimator,
            "estimand": fit.estimand,
            "discount": float(fit.discount),
            "level": float(level),
            **where_ok("mean_policy", "mean_default"),
        }
    ).sort_values("effect", ascending=False, kind="stable", ignore_index=True)
    coins = fit.details.get("coin_check") or coin_check(log)
    if coins.passed is False:
        warn(coins.verdict)
    failed = [check.verdict for check in (coins, *fit.checks) if check.passed is False]
    table["clear"] = is_supported(table) & (not failed)
    notes = (*fit.notes, *failed, *log_caveats(log.pilot), *[STREAMED] * is_streamed)
    notes = tuple(dict.fromkeys(notes))
    if isinstance(rules := logged_abstraction(log), Rules):
        notes = (rules.summary(), *notes)
        if rules.is_from_log:
            notes += tuple(view.suspect_sentences(better_actions(log.sample, fit.discount, seed)))
    asked = {"estimator": estimator, **options.asked(), "states": options.states}
    asked["resamples"] = fit.resamples or resamples
    origin = log.provenance.of_result(asked, notes)
    return Effects(table, origin, log, fit.details, fit.coins, estimate)


def _by_action(log: Log, options: Options) -> Effects:
    table, coins = other_action_effects(log, options)
    if table.empty:
        raise InputError("The log has only one action, so there is no other to compare.")
    table = table.sort_values("effect", ascending=False, kind="stable", ignore_index=True)
    notes = [*view.overlap_sentences(table), *log_caveats(log.pilot), *[STREAMED] * log.is_large]
    if coins.passed is False:
        warn(coins.verdict)
        notes.insert(0, coins.verdict)
    origin = log.provenance.of_result({**options.asked(), "by_action": True}, notes)
    columns = ["state", *ACTION_COLUMNS, *list(Effects._COLUMNS)[1:-2]]
    return Effects(typed_table(table[columns], Effects._COLUMNS), origin, log)


def better_actions(log: Log, discount: float, seed: int) -> pd.DataFrame:
    """Those that did clearly better than the policy's. Empty too if the log cannot show any."""
    try:
        table, _ = other_action_effects(log, Options(discount, resamples=LEAD_RESAMPLES, seed=seed))
    except InputError:
        return pd.DataFrame()
    return table[table["clear"] & (table["effect"] > 0)].sort_values("effect", ascending=False)


def _possible(columns: Mapping[str, Array], is_thin: Array, returns: Array) -> dict[str, Array]:
    """A model's correction of a few episodes can leave the range of all the log's returns."""
    span = np.ptp(returns)
    bounds = dict.fromkeys(("effect", "ci_low", "ci_high"), (-span, span))
    bounds |= dict.fromkeys(("mean_policy", "mean_default"), (returns.min(), returns.max()))
    return {
        name: np.where(is_thin, np.clip(columns[name], *bounds[name]), columns[name])
        for name in bounds.keys() & columns.keys()
    }
