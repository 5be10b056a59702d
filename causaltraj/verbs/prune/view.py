"""`Curves` in words, tables and plots."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import partial
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from causaltraj.core.errors import InputError
from causaltraj.core.text import number, percent, short, told_apart
from causaltraj.pages.blocks import Block, Picture, Pictures, Table, Text
from causaltraj.pages.figures import (
    GREY,
    INK,
    LINE_COLOURS,
    LINE_DASHES,
    literal_legend,
    new_figure,
    png,
    tidy,
)
from causaltraj.pages.maps import episode_figure
from causaltraj.pages.results import Result, framed
from causaltraj.ranking.catalogue import SBFL_METHODS
from causaltraj.states.catalogue import built_in
from causaltraj.states.rules import Rules
from causaltraj.stats.performance import Performance
from causaltraj.verbs.prune.summaries import AREAS, raised_return, summarize, whole_and_pruned

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from causaltraj.verbs.prune.curves import Curves

SUMMARY_TITLES = {
    "area": "Area by situations",
    "steps_area": "Area by steps",
    "states_for_50": "Situations for 50%",
    "steps_for_50": "Steps for 50%",
    "states_for_90": "Situations for 90%",
    "steps_for_90": "Steps for 90%",
}
LEAD_KEPT = "Share of the policy's lead that is kept"
TARGET = 0.9
AXES = {
    "states_fraction": "Situations where the policy acts",
    "steps_fraction": "Share of the played steps in which the policy acts",
}


def printed(curves: Curves) -> list[Block]:
    returns = curves.to_frame().reindex(columns=["original_return", "default_return"]).mean()
    original, default = map(number, returns)
    blocks: list[Block] = [Text(raised)] if (raised := raised_sentence(curves)) else []
    blocks += [
        Text(f"Mean return: {original} by the policy, {default} by the default."),
        Text("The percentages that follow are of the policy's lead over the default."),
        curves_table(curves),
    ]
    if (pruned := _pruned_table(curves)).rows:
        title = "The policy, and the first pruned policy of each method that keeps 90% of its lead:"
        blocks += [Text(title), pruned]
    return framed(curves, blocks)


def _is_of_rules(result: Result) -> bool:
    return isinstance(built_in(result.provenance.abstraction), Rules)


def judged_areas(result: Result) -> Sequence[str]:
    """A rule can be as broad as it likes, so a share of the rules means nothing."""
    return AREAS[1:] if _is_of_rules(result) else AREAS


def curves_table(curves: Curves) -> Table:
    """Means over runs. A share is left out unless every run reached its target."""
    areas = judged_areas(curves)
    shares = [name for name in SUMMARY_TITLES if name not in AREAS]
    shares = [name for name in shares if name.startswith("steps") or not _is_of_rules(curves)]
    by_method = curves.summary().groupby("method", sort=False)[[*areas, *shares]]
    means = by_method.mean(skipna=False).round(9)
    means = means.sort_values(areas[0], ascending=False, kind="stable")
    rows = [
        [str(method), *map(area_text, figures[list(areas)]), *map(percent, figures[shares])]
        for method, figures in means.iterrows()
    ]
    return Table(["Method", *(SUMMARY_TITLES[name] for name in means)], rows)


def _pruned_table(curves: Curves) -> Table:
    """Of the first run."""
    table = curves.to_frame()
    rows: list[list[str]] = []
    for method, curve in table[table["run"] == table["run"].iloc[0]].groupby("method", sort=False):
        whole, pruned = whole_and_pruned(curve)
        if np.isfinite(pruned.mean_return):
            rows = rows or [["the whole policy", whole.return_text, whole.failed_text]]
            rows.append([str(method), pruned.return_text, pruned.failed_text])
    return Table(["Policy", "Mean return", "Failure rate"], rows)


def area_text(value: float) -> str:
    return f"{value:.3f}" if np.isfinite(value) else number(None)


def raised_sentence(curves: Curves, own: Performance | None = None) -> str:
    if (raised := raised_return(curves.to_frame())) is None:
        return ""
    original, point = raised
    pruned = point.returns.mean()
    returns = told_apart(own.mean_return if own and own.mean_return < pruned else original, pruned)
    return (
        f"Pruning raises the return, from {returns[0]} to {returns[1]}, with the policy kept in "
        f"only {percent(point.states_fraction)} of the situations ({point.method}). So in some "
        "of the others it does worse than the default action."
    )


def steps_sentences(before: float, after: float, share: float) -> list[str]:
    """The policy's steps an episode, as a whole and where it is overruled. None if unknown."""
    if not (np.isfinite(before + after) and share):
        return []
    saved = "" if after < 0.95 * before else " So none of the policy's steps are saved."
    return [
        f"The policy then acts in {step_count(after)} steps of an episode that lasts "
        f"{step_count(after / share)}. Left alone, it acts in all, and an episode lasts "
        f"{step_count(before)}.{saved}"
    ]


def step_count(mean: float) -> str:
    return f"{mean:,.0f}" if mean >= 10 else number(mean, 2)


def dip_sentences(curve: pd.DataFrame) -> list[str]:
    """Of one curve: its deepest fall, if the two points' ranges do not meet."""
    curve = curve.sort_values("states_fraction").reindex(
        columns=["states_fraction", "recovered", "ci_low", "ci_high"]
    )
    falls = [
        (early.recovered - late.recovered, early, late)
        for early, late in combinations(curve.itertuples(), 2)
        if late.ci_high < early.ci_low
    ]
    return [
        f"The curve has a clear dip: it keeps {percent(early.recovered)} of the lead with "
        f"{percent(early.states_fraction)} of the situations, but {percent(late.recovered)} with "
        f"{percent(late.states_fraction)}. So some decisions do harm unless the policy also acts "
        "in others."
        for _, early, late in sorted(falls)[-1:]
    ]


def example_pictures(curves: pd.DataFrame) -> Pictures | None:
    if "example" not in curves or not curves["example"].fillna("").any():
        return None
    row = curves[curves["example"].fillna("") != ""].iloc[0]
    try:
        example = json.loads(row["example"])
        figures = {name: episode_figure(name, example[name]) for name in ("original", "pruned")}
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise InputError(f"The curves' column 'example' is damaged ({error}). Clear it.") from error
    return Pictures(
        [
            Picture(f"episodes-{n}", f"An episode of the {n} policy", partial(png, f))
            for n, f in figures.items()
        ],
        "A typical episode, by the whole policy and with the top "
        f"{percent(row['states_fraction'])} of the situations kept ({row['method']}).",
    )


def plot(curves: Curves) -> Figure:
    figure = new_figure(11, 4.6)
    for axes, share in zip(figure.subplots(1, 2), AXES, strict=True):
        draw_curves(axes, curves.to_frame(), share)
    return figure


def curve_figure(table: pd.DataFrame, share: str) -> Figure:
    figure = new_figure(4.8, 4.7)
    draw_curves(figure.subplots(), table, share)
    return figure


def draw_curves(axes: Any, table: pd.DataFrame, share: str) -> None:
    """One run gets its intervals as bands; several get the mean and its standard error."""
    from matplotlib.ticker import PercentFormatter

    value = reward_column(table)
    areas = summarize(table).groupby("method", sort=False)[list(AREAS)].mean().fillna(0)
    sbfl = areas[areas.index.isin(SBFL_METHODS)]
    # Eight near-twins would drown the chart, so only the best by either area stand out. Both
    # charts pick the same ones, and so give each method the same colour.
    faint = []
    if len(sbfl) and len(areas) > len(LINE_COLOURS):
        faint = [method for method in sbfl.index if method not in set(sbfl.idxmax())]
    marker = "." if table["run"].nunique() == 1 else ""  # Several runs share no points.
    handles = []
    names = []
    for index, method in enumerate([m for m in areas.index if m not in faint] + faint):
        x, y, low, high = _band(table[table["method"] == method], share, value)
        if method in faint:
            line = axes.plot(x, y, color=GREY, linewidth=0.7, alpha=0.6, zorder=1)[0]
            name = "other SBFL" if method == faint[0] else ""
        else:
            colour = LINE_COLOURS[index % len(LINE_COLOURS)]
            dash = LINE_DASHES[index % len(LINE_DASHES)]
            line = axes.plot(
                x, y, dash, color=colour, linewidth=1.6, zorder=4 if index else 5, marker=marker
            )[0]
            axes.fill_between(x, low, high, color=colour, alpha=0.14, linewidth=0)
            name = short(method, 34)
        if name:
            handles.append(line)
            names.append(name)
    literal_legend(axes, handles, names, loc="upper center", bbox_to_anchor=(0.5, -0.15))
    axes.set(xlabel=AXES[share], xlim=(0, 1))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    draw_reward_axis(axes, value)


def reward_column(table: pd.DataFrame) -> str:
    """Where the policy has no lead, no share of it can be drawn."""
    return "recovered" if table["recovered"].notna().any() else "mean_return"


def draw_reward_axis(axes: Any, column: str, is_labelled: bool = True) -> None:
    from matplotlib.ticker import PercentFormatter

    tidy(axes)
    if is_labelled:
        axes.set_ylabel("Mean return" if column == "mean_return" else LEAD_KEPT)
    if column == "mean_return":
        return
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.axhline(TARGET, color=INK, linewidth=0.7, linestyle=":")
    place = axes.get_yaxis_transform()
    axes.text(0.01, TARGET, f"{TARGET:.0%}", transform=place, va="bottom", fontsize=9)


def _band(curve: pd.DataFrame, share: str, value: str) -> tuple[Any, Any, Any, Any]:
    curve = curve.sort_values("states_fraction")
    if curve["run"].nunique() == 1:
        has_band = value == "recovered" and "ci_low" in curve
        low, high = (curve["ci_low"], curve["ci_high"]) if has_band else (curve[value],) * 2
        return curve[share], curve[value], low, high
    # Runs have their own grids. They are read off at common shares of the states.
    grid = np.linspace(0, 1, 201)
    x, y = (
        np.array([np.interp(grid, r["states_fraction"], r[name]) for _, r in curve.groupby("run")])
        for name in (share, value)
    )
    error = y.std(axis=0, ddof=1) / np.sqrt(len(y))
    return x.mean(axis=0), y.mean(axis=0), y.mean(axis=0) - error, y.mean(axis=0) + error
