"""What a pruning curve comes to: its areas, the shares that a target takes, and any gain."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from causaltraj.core.types import Array
from causaltraj.stats.multiplicity import DISCOVERY_LEVEL
from causaltraj.stats.paired import Gain
from causaltraj.stats.performance import BOUNDS_AND_FAILURES, Performance

TARGETS = (50, 90)
DISTANT = 0.2  # of an axis
SHARES = tuple(f"{kind}_for_{t}" for t in TARGETS for kind in ("states", "steps"))
AREAS = ("area", "steps_area")
SUMMARIES = (AREAS[0], *SHARES, AREAS[1])
ORIGINAL_COLUMNS = tuple(f"original_{name}" for name in BOUNDS_AND_FAILURES)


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


def unmeasured_area(curve: pd.DataFrame, area: str) -> float:
    """The most that an area could be off, if its curve bent between points that lie far apart."""
    column = "states_fraction" if area == AREAS[0] else "steps_fraction"
    points = np.vstack([curve.sort_values(column)[[column, "recovered"]], [1, 1]])
    widths, rises = np.abs(np.diff(points, axis=0)).T
    return float((widths * rises)[widths > DISTANT].sum() / 2)


def steps_area_shifts(shares: Array, recovered: Array, deviations: Array) -> Array:
    """[episodes] How each moves that area, given its [points, episodes] pull on the shares."""
    order = np.argsort(shares, kind="stable")
    heights = np.r_[0, recovered[order], 1]
    return np.nan_to_num((heights[:-2] - heights[2:]) / 2) @ deviations[order]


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


def raised_return(table: pd.DataFrame) -> tuple[float, Any] | None:
    """The original's return, and the row of the pruned policy that beats it most.

    That takes a paired test, corrected for all points.
    """
    found = []
    for _, curve in table.groupby(["run", "method"]) if "original_returns" in table else ():
        original = max(curve["original_returns"], key=len)
        for point in curve.itertuples():
            if len(point.returns) != len(original) or not point.returns.mean() > original.mean():
                continue
            if Gain.of(point.returns - original).p_value * len(table) < DISCOVERY_LEVEL:
                found.append((original.mean(), point))
    return max(found, key=lambda pair: pair[1].returns.mean() - pair[0], default=None)
