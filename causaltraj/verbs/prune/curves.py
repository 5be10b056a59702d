"""The result of `prune`, and the summaries of a pruning curve."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from causaltraj.core.results import Result
from causaltraj.core.types import Array
from causaltraj.effects.result import DISCOVERY_LEVEL
from causaltraj.stats.paired import Gain
from causaltraj.stats.performance import BOUNDS_AND_FAILURES, Performance

TARGETS = (50, 90)
SHARES = tuple(f"{kind}_for_{t}" for t in TARGETS for kind in ("states", "steps"))
AREAS = ("area", "steps_area")
SUMMARIES = (AREAS[0], *SHARES, AREAS[1])
SHAPE = ["states_fraction", "steps_fraction", "recovered"]
FIGURES = ("states_fraction", "steps_fraction", "mean_return", "recovered", "ci_low", "ci_high")
ORIGINAL_COLUMNS = tuple(f"original_{name}" for name in BOUNDS_AND_FAILURES)


@dataclass(frozen=True, eq=False, repr=False)
class Curves(Result):
    """Per method, the reward recovered as more states get the policy back."""

    _COLUMNS: ClassVar[Mapping[str, type]] = {
        "run": str,
        "method": str,
        **dict.fromkeys((*FIGURES, "original_return", "default_return", "level"), float),
        "states_kept": int,
        "log_id": str,
        "seed": str,
        **dict.fromkeys(("returns", "original_returns", "steps_area_shifts"), list),
        "example": str,
        **dict.fromkeys((*BOUNDS_AND_FAILURES, *ORIGINAL_COLUMNS), float),
    }
    _NEEDED: ClassVar[tuple[str, ...]] = (
        *("run", "method", "states_fraction", "steps_fraction", "recovered"),
    )

    def summary(self) -> pd.DataFrame:
        """Per run and method: the areas, and the shares of states and steps that 50% and 90% take.

        Those shares belong to the first measured point that gets there, and are NaN if none does.
        `area` is over the share of states, and `steps_area` over the share of steps.
        Then come the return and the failure rate of the pruned policy at 90%, and the whole
        policy's as `original_`, each with its interval.
        """
        curves = (curve for _, curve in self._table.groupby(["run", "method"], sort=False))
        ends = [
            _named(pruned, "mean_return", "") | _named(whole, "original_return", "original_")
            for whole, pruned in map(whole_and_pruned, curves)
        ]
        return summarize(self._table).join(pd.DataFrame(ends))

    def __repr__(self) -> str:
        methods = self._table["method"].nunique()
        runs = self._table["run"].nunique()
        return f"Curves(methods: {methods}, runs: {runs}, points: {len(self._table):,})"


def whole_and_pruned(curve: pd.DataFrame) -> tuple[Performance, Performance]:
    """The whole policy, and the first point of one curve that keeps 90%, if any does."""

    def performance(row: pd.Series, mean: str, others: Sequence[str]) -> Performance:
        figures = zip(BOUNDS_AND_FAILURES, map(float, row.reindex(others)), strict=True)
        episodes = len(row.get("returns", ()))
        return Performance(row.get(mean, np.nan), **dict(figures), episodes=episodes)

    curve = curve.sort_values("states_fraction")
    whole = performance(curve.iloc[0], "original_return", ORIGINAL_COLUMNS)
    reached = curve[curve["recovered"] >= max(TARGETS) / 100]
    if reached.empty:
        return whole, Performance()
    return whole, performance(reached.iloc[0], "mean_return", BOUNDS_AND_FAILURES)


def _named(own: Performance, mean: str, prefix: str) -> dict[str, float]:
    others = {prefix + name: value for name, value in own.bounds_and_failures().items()}
    return {mean: own.mean_return, **others}


def join_runs(parts: Sequence[Curves]) -> Curves:
    """One table, in which curves of the same log and evaluation episodes are the same run.

    A curve that is given twice counts once. Another curve under the same name is numbered.
    """
    runs: dict[Any, str] = {}
    kept: dict[tuple[str, str], pd.DataFrame] = {}
    for part in parts:
        for (run, method), curve in part._table.groupby(["run", "method"], sort=False):
            if {"log_id", "seed", "returns"} <= set(curve):
                row = curve.iloc[0]
                run = runs.setdefault((row["log_id"], row["seed"], len(row["returns"])), run)
            for label in chain([method], (f"{method} ({n})" for n in count(2))):
                other = kept.setdefault((run, label), curve.assign(run=run, method=label))
                if np.array_equal(other[SHAPE], curve[SHAPE], equal_nan=True):
                    break
    notes = (note for part in parts for note in part.notes)
    first = parts[0].provenance
    table = pd.concat(kept.values(), ignore_index=True)
    return Curves(table, first.of_result(first.options, notes))


def summarize(table: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for (run, method), curve in table.groupby(["run", "method"], sort=False):
        curve = curve.sort_values("states_fraction")
        area = np.trapezoid(curve["recovered"], curve["states_fraction"])
        rows.append({"run": run, "method": method, "area": area})
        for target in TARGETS:
            reached = curve[curve["recovered"] >= target / 100]
            for kind in ("states", "steps"):
                shares = reached[f"{kind}_fraction"]
                rows[-1][f"{kind}_for_{target}"] = shares.iloc[0] if len(shares) else np.nan
        rows[-1]["steps_area"] = steps_area(curve["steps_fraction"], curve["recovered"], 1.0)
    return pd.DataFrame(rows)


def steps_area(shares: Any, values: Any, whole: Any) -> Any:
    """Over the share of steps. The curve is carried on to the `whole` policy, so all end alike."""
    order = np.argsort(np.asarray(shares), kind="stable")
    points = np.array([*np.asarray(values)[order], whole])
    return np.trapezoid(points, [*np.asarray(shares)[order], 1], axis=0)


def steps_area_shifts(shares: Array, recovered: Array, deviations: Array) -> Array:
    """[episodes] How each moves that area, given its [points, episodes] pull on the shares."""
    order = np.argsort(shares, kind="stable")
    heights = np.r_[0, recovered[order], 1]
    return np.nan_to_num((heights[:-2] - heights[2:]) / 2) @ deviations[order]


class Raised(NamedTuple):
    original: float
    pruned: float
    method: str
    states_fraction: float


def raised_return(table: pd.DataFrame) -> Raised | None:
    """The best pruned policy that beats the original, by a paired test corrected for all points."""
    found = []
    for _, curve in table.groupby(["run", "method"]) if "original_returns" in table else ():
        original = max(curve["original_returns"], key=len)
        for point in curve.itertuples():
            is_higher = (
                len(point.returns) == len(original) and point.returns.mean() > original.mean()
            )
            if (
                is_higher
                and Gain.of(point.returns - original).p_value * len(table) < DISCOVERY_LEVEL
            ):
                found.append(
                    Raised(
                        original.mean(), point.returns.mean(), point.method, point.states_fraction
                    )
                )
    return max(found, key=lambda raised: raised.pruned - raised.original, default=None)
