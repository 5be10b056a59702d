"""Tests between ranking methods, from their pruning curves."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.pages.results import table_of
from causaltraj.stats.multiplicity import holm
from causaltraj.stats.paired import Gain, t_quantile
from causaltraj.verbs.compare.comparison import METHOD_COLUMNS, Comparison
from causaltraj.verbs.prune.curves import Curves, join_runs
from causaltraj.verbs.prune.summaries import (
    AREAS,
    SUMMARIES,
    steps_area,
    summarize,
    unmeasured_area,
)

SINGLE_RUN = (
    "There is one run, so areas are paired by evaluation episode. That leaves out the log's own "
    "noise: another log would give other rankings. Use run --repeats to include it."
)


def compare_methods(
    curves: Sequence[Curves], level: float, resamples: int, seed: int
) -> Comparison:
    joined = join_runs(curves)
    table = joined._table
    notes = _notes_on(table)
    has_repeats = table["run"].nunique() > 1
    if has_repeats:
        units = _by_run(table, notes)
    else:
        units = _by_episode(table)
        notes.append(SINGLE_RUN)
    rng = np.random.default_rng(seed)
    rows = []
    for summary, values in units.items():
        for method in values:
            described = _describe(values[method].dropna().to_numpy(), level, resamples, rng)
            if summary in AREAS:
                runs = table[table["method"] == method].groupby("run")
                described["unmeasured"] = np.mean(
                    [unmeasured_area(own, summary) for _, own in runs]
                )
            rows.append({"kind": "method", "summary": summary, "method": method} | described)
        rows += _paired_tests(values, summary, level)
    found = table_of(rows, METHOD_COLUMNS)
    if not has_repeats:  # One run has one area, so there is none to trim.
        found[["iqm", "iqm_low", "iqm_high"]] = np.nan
    options = {"level": level, "resamples": resamples, "seed": seed}
    return Comparison(found, joined.provenance.of_result(options, notes))


def _notes_on(table: pd.DataFrame) -> list[str]:
    if table["recovered"].isna().any():
        raise InputError(
            "Some curves have no recovered share, as the policy was not clearly better than the "
            "default. There is nothing to compare."
        )
    if "log_id" in table and table.drop_duplicates("run")["log_id"].dropna().duplicated().any():
        return [
            "Some runs share a log, so they are not independent, and the tests leave out part of "
            "the log's own noise."
        ]
    return []


def _by_run(table: pd.DataFrame, notes: list[str]) -> dict[str, pd.DataFrame]:
    """Per summary, [runs, methods] values."""
    summaries = summarize(table)
    if summaries[list(SUMMARIES)].isna().any(axis=None):
        notes.append("A run that never reaches a target counts as needing all states and steps.")
    methods = summaries["method"].unique()
    wide = summaries.fillna(1.0).pivot(index="run", columns="method")
    if wide.isna().any(axis=None):
        notes.append("Not every run has every method. Each pair is tested on the runs it shares.")
    return {summary: wide[summary][methods] for summary in SUMMARIES}


def _by_episode(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Per area, [episodes, methods] values whose mean is that area: its ratio, linearized."""
    if not {"returns", "original_returns"} <= set(table):
        raise InputError("A single run needs the per-episode returns that prune writes.")
    areas: dict[str, dict[Any, Array]] = {name: {} for name in AREAS}
    for method, curve in table.groupby("method", sort=False):
        curve = curve.sort_values("states_fraction")
        original = curve["original_returns"].iloc[0]
        default = curve["returns"].iloc[0]
        if {len(original), *curve["returns"].map(len)} != {len(default)} or len(default) < 2:
            raise InputError(
                f"The curve of {method!r} is incomplete. Use the file as prune wrote it."
            )
        gained = np.stack(curve["returns"]) - default
        whole = original - default
        gains = (
            np.trapezoid(gained, curve["states_fraction"], axis=0),
            steps_area(curve["steps_fraction"], gained, whole),
        )
        for name, gain in zip(AREAS, gains, strict=True):
            area = gain.mean() / whole.mean()
            areas[name][method] = area + (gain - area * whole) / whole.mean()
        # The shares of steps are measured too. Curves of format 1 do not say how noisily.
        if len(shifts := curve.iloc[0].get("steps_area_shifts", ())) == len(default):
            areas["steps_area"][method] += shifts - shifts.mean()
    return {name: pd.DataFrame(values) for name, values in areas.items()}


def _describe(values: Array, level: float, resamples: int, rng: Any) -> dict[str, Any]:
    n = len(values)
    found = {"n": n, "mean": values.mean(), "iqm": stats.trim_mean(values, 0.25)}
    if n < 2:
        return found
    draws = rng.choice(values, (resamples, n))
    # Percentiles cannot leave the data's range, so with few runs Student's t must widen them.
    student = t_quantile(level, n - 1) * np.sqrt(n / (n - 1))
    for name, prefix, trim in (("mean", "ci", 0), ("iqm", "iqm", 0.25)):
        drawn = stats.trim_mean(draws, trim, axis=1)
        low, high = np.quantile(drawn, [(1 - level) / 2, (1 + level) / 2])
        found[f"{prefix}_low"] = min(low, found[name] - student * drawn.std())
        found[f"{prefix}_high"] = max(high, found[name] + student * drawn.std())
    return found | {"std_error": stats.sem(values)}


def _paired_tests(values: pd.DataFrame, summary: str, level: float) -> list[dict[str, Any]]:
    rows = []
    for method, other in combinations(values.columns, 2):
        both = values[[method, other]].dropna().to_numpy()
        if len(both) < 2:
            continue
        gaps = both[:, 0] - both[:, 1]
        gaps = np.where(np.abs(gaps) < 1e-12, 0, gaps)
        gain = Gain.by_student(gaps)
        p_value = gain.p_value
        if gain.std_error <= 1e-12:  # With no spread there is no t statistic, but a sign test.
            p_value = 0.5 ** (len(gaps) - 1) if gain.mean else 1.0
        low, high = gain.interval(level)
        better = np.sign(gaps if summary in AREAS else -gaps)
        rows.append(
            {
                "kind": "pair",
                "summary": summary,
                "method": method,
                "other": other,
                "n": len(gaps),
                "difference": gain.mean,
                "std_error": gain.std_error,
                "ci_low": low,
                "ci_high": high,
                "p_value": p_value,
                "prob_improvement": (better.mean() + 1) / 2,
            }
        )
    adjusted = holm(np.array([row["p_value"] for row in rows]))
    return [row | {"p_holm": p} for row, p in zip(rows, adjusted, strict=True)]
