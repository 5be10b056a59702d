"""Tests between estimators on one log, by resampling the same episodes for both."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from causaltraj.core.errors import InputError
from causaltraj.core.limits import MAX_STATE_RESAMPLES, check_size
from causaltraj.core.progress import progress_bar
from causaltraj.core.types import Array
from causaltraj.effects.catalogue import estimator_named, fit_estimator
from causaltraj.effects.fit import Fit, Options
from causaltraj.logs.log import Log
from causaltraj.pages.results import table_of
from causaltraj.stats.multiplicity import q_values
from causaltraj.stats.paired import t_test
from causaltraj.verbs.compare.comparison import ESTIMATOR_COLUMNS, Comparison

# A plain bootstrap is too narrow for states with fewer episodes than this in an arm.
MIN_EPISODES = 10
TOP_K = 10


def compare_estimators(
    log: Log, estimators: Sequence[str], options: Options, progress: bool
) -> Comparison:
    fits = {name: fit_estimator(log, name, _options_for(name, options)) for name in estimators}
    n_episodes = log.rows.n_episodes
    rng = np.random.default_rng(options.seed)
    size = log.rows.n_states * options.resamples * len(fits)
    check_size(size, MAX_STATE_RESAMPLES, "states x resamples", "Lower resamples.")
    for name, other in combinations(fits, 2):
        if not _testable(fits[name], fits[other]).any():
            raise InputError(
                f"No state has a number from both {name} and {other} with {MIN_EPISODES} "
                "episodes in each arm. Collect more episodes."
            )
    draws: dict[str, list[Array]] = {name: [] for name in fits}
    with progress_bar("Resampling episodes", options.resamples, show=progress) as advance:
        for _ in range(options.resamples):
            counts = 1.0 * np.bincount(rng.integers(n_episodes, size=n_episodes), None, n_episodes)
            for name, fit in fits.items():
                draws[name].append(fit.reweighted(counts))
            advance(1)

    rows = []
    notes = [f"States with at least {MIN_EPISODES} episodes in each arm are compared."]
    for name, other in combinations(fits, 2):
        left = fits[name]
        right = fits[other]
        gaps = np.array(draws[name]) - draws[other]
        found = _test_pair(left, right, gaps, log.rows.keys, options.level)
        rows += [{"estimator": name, "other": other} | row for row in found]
        if (left.estimand, left.discount) != (right.estimand, right.discount):
            notes.append(
                f"{name} and {other} estimate different quantities ({left.estimand} at discount "
                f"{left.discount:.6g}; {right.estimand} at discount {right.discount:.6g}), so a "
                "difference between them is no sign that either is wrong."
            )
    provenance = log.provenance.of_result({"estimators": estimators} | options.asked(), notes)
    return Comparison(table_of(rows, ESTIMATOR_COLUMNS), provenance)


def _options_for(estimator: str, options: Options) -> Options:
    covariates = options.covariates if "covariates" in estimator_named(estimator).takes else ()
    return replace(options, resamples=0, covariates=covariates)


def _testable(left: Fit, right: Fit) -> Array:
    enough = np.minimum(left.n_policy, left.n_default) >= MIN_EPISODES
    return enough & (left.status == "ok") & (right.status == "ok")


def _test_pair(
    left: Fit, right: Fit, draws: Array, keys: Array, level: float
) -> list[dict[str, Any]]:
    """`draws` is [resamples, states] differences."""
    used = _testable(left, right)
    ours = left.effect[used]
    theirs = right.effect[used]
    rounding = 1e-9 * max(np.abs(ours).max(), np.abs(theirs).max())
    gaps, draws = (np.where(np.abs(v) <= rounding, 0, v) for v in (ours - theirs, draws[:, used]))
    noise = np.where(np.isfinite(draws), draws - gaps, 0)
    errors = np.sqrt((noise**2).sum(axis=0) / np.maximum(np.isfinite(draws).sum(axis=0), 1))
    smaller_arm = np.minimum(left.n_policy, left.n_default)[used]
    states = pd.DataFrame({"kind": "state", "state": keys[used], "n": smaller_arm})
    states = states.assign(**_t_test(gaps, errors, np.minimum(smaller_arm, len(draws)) - 1, level))
    states["q_value"] = q_values(states["p_value"].to_numpy())

    # Overall: the interval is for the mean difference, and the test is of no difference in any
    # state, by the sum of squared standardized differences, so opposite signs cannot cancel.
    overall = _t_test(gaps.mean(), noise.mean(axis=1).std(ddof=1), len(draws) - 1, level)
    scale = np.where(errors > 0, errors, np.inf)
    null = ((noise / scale) ** 2).sum(axis=1)
    p_value = (1 + (null >= ((gaps / scale) ** 2).sum()).sum()) / (1 + len(null))
    top = min(TOP_K, max(1, len(ours) // 2))
    overall |= {
        "kind": "overall",
        "n": len(ours),
        "p_value": p_value,
        "rank_correlation": _rank_correlation(ours, theirs),
        "top_k_overlap": np.isin(np.argsort(-ours)[:top], np.argsort(-theirs)[:top]).mean(),
    }
    return [overall, *states.sort_values("p_value", kind="stable").to_dict("records")]


def _t_test(gap: Any, error: Any, degrees: Any, level: float) -> dict[str, Any]:
    test = t_test(gap, error, degrees, level)
    return test | {"difference": gap, "p_value": np.where(error > 0, test["p_value"], 1)}


def _rank_correlation(left: Array, right: Array) -> float:
    return float(stats.spearmanr(left, right)[0]) if np.ptp(left) and np.ptp(right) else np.nan
