"""Charts of effects, rankings, curves and comparisons."""

import textwrap
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from causaltraj.core.results import Result
from causaltraj.core.text import short
from causaltraj.effects.result import DISCOVERY_LEVEL, Effects
from causaltraj.ranking.catalogue import SBFL_METHODS
from causaltraj.reporting.drawing import style
from causaltraj.reporting.drawing.graphs import graph_figure
from causaltraj.reporting.drawing.style import LITERAL, new_figure, tidy
from causaltraj.reporting.tables import GATE_LABELS
from causaltraj.verbs.compare.comparison import Comparison
from causaltraj.verbs.debug.faults import Faults
from causaltraj.verbs.evaluate.evaluation import DIFFERENCE, RETURN, Evaluation
from causaltraj.verbs.explain.explanation import Explanation
from causaltraj.verbs.interact.interactions import Interactions
from causaltraj.verbs.prune.curves import AREAS, Curves, summarize
from causaltraj.verbs.regularize.gate import Gate
from causaltraj.verbs.simplify.program import Program

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_BARS = 20
LEAD_KEPT = "Share of the policy's lead that is kept"
TARGET = 0.9
AXES = {
    "states_fraction": "Situations where the policy acts",
    "steps_fraction": "Steps in which the policy acts",
}


GATE_AXES = {"steps_fraction": AXES["steps_fraction"], "policy_steps": "Policy steps an episode"}


def plot_result(result: Result) -> "Figure":
    table = result.to_frame()
    if isinstance(result, Effects):
        return effects_figure(table)
    if isinstance(result, Curves):
        figure = new_figure(11, 4.6)
        for axes, share in zip(figure.subplots(1, 2), AXES, strict=True):
            draw_curves(axes, table, share)
        return figure
    if isinstance(result, Gate):
        return gate_figure(table, list(GATE_AXES))
    if isinstance(result, Faults):
        shown = table.head(MAX_BARS).assign(clear=table["confirmed"])
        return _intervals(shown, "change", "gain", "Gain from the edit\n(filled where confirmed)")
    if isinstance(result, Evaluation):
        return evaluation_figure(table)
    if isinstance(result, Program):
        return sizes_figure(result, result.details.policy.mean_return)
    if isinstance(result, Explanation):
        return timeline_figure(result)
    if isinstance(result, Interactions):
        graph = result.graph
        return interactions_figure(table, str) if graph is None else graph_figure(graph, str)
    if isinstance(result, Comparison):
        return comparison_figure(result)
    return _intervals(table.head(MAX_BARS), "state", "score", "Score")


def evaluation_figure(table: pd.DataFrame) -> "Figure":
    rates = table[(table["policy"] != DIFFERENCE) & (table["measure"] != RETURN)]
    rates = rates.dropna(subset="value").sort_values("measure", kind="stable")
    named = rates.assign(name=rates["measure"] + ", " + rates["policy"])
    return _intervals(named.head(2 * MAX_BARS), "name", "value", "Share of episodes")


def sizes_figure(program: Program, policy_return: float) -> "Figure":
    table = program.to_frame()
    chosen = table[table["chosen"]]
    figure = new_figure(5.4, 3.8)
    axes = figure.subplots()
    axes.vlines(table["leaves"], table["return_low"], table["return_high"], style.BLUE, alpha=0.5)
    axes.plot(table["leaves"], table["mean_return"], ".-", color=style.BLUE, label="programs")
    ring: dict[str, Any] = {"color": style.VERMILION, "mfc": "none", "markersize": 11}
    axes.plot(chosen["leaves"], chosen["mean_return"], "o", label="chosen", **ring)
    axes.axhline(policy_return, color=style.GREY, ls="--", label="the policy")
    axes.set(xscale="log", xlabel="Leaves", ylabel="Mean return")
    ticks = [2**power for power in range(int(table["leaves"].max()).bit_length())]
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.minorticks_off()
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    tidy(axes)
    return figure


def effects_figure(table: pd.DataFrame) -> "Figure":
    """The first states of the table that have an estimate."""
    shown = table[table["effect"].notna()].head(MAX_BARS)
    label = f"Effect on the return, with {table['level'].max():.0%} interval"
    if shown["q_value"].notna().any():
        label += "\n(filled where clear)"
    return _intervals(shown, "state", "effect", label)


def comparison_figure(comparison: Comparison) -> "Figure":
    table = comparison.to_frame()
    if comparison.is_of_logs:
        return changes_figure(table[table["kind"] == "state"].head(MAX_BARS))
    if "summary" in table:
        areas = table[(table["kind"] == "method") & (table["summary"] == "area")]
        areas = areas.sort_values("mean", ascending=False)
        return _intervals(areas, "method", "mean", "Area under the pruning curve")
    states = table[table["kind"] == "state"].head(MAX_BARS)
    return _intervals(states, "state", "difference", "Difference between the estimators")


def changes_figure(states: pd.DataFrame) -> "Figure":
    label = "Effect in log B, less that in log A\n(filled where clear)"
    return _intervals(states.dropna(subset="difference"), "state", "difference", label)


def interactions_figure(table: pd.DataFrame, label: Callable[[str], str]) -> "Figure":
    shown = table.head(MAX_BARS // 2)
    names = [
        f"{short(label(r.state), 85)} with {short(label(r.other), 85)}" for r in shown.itertuples()
    ]
    axis = "Interaction (filled where clear)\nbelow 0: they overlap; above 0: they help each other"
    return _intervals(
        shown.assign(pair=names, clear=shown["kind"] != ""), "pair", "interaction", axis
    )


def timeline_figure(explanation: Explanation) -> "Figure":
    figure = new_figure(9, 4.2)
    table = explanation.to_frame()
    points = table.dropna(subset="outlook")
    margins = table.dropna(subset="margin")
    upper, lower = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    band = points["step"], points["outlook_low"], points["outlook_high"]
    upper.fill_between(*band, color=style.BLUE, alpha=0.18, linewidth=0)
    upper.plot(points["step"], points["outlook"], ".-", color=style.BLUE, label="within reach")
    upper.plot(
        points["step"], points["policy_outlook"], ":", color=style.BLUE, label="policy alone"
    )
    upper.axhline(explanation.final_return, color=style.GREY, linestyle="--", label="this episode")
    if (lost := explanation.lost) is not None:
        upper.axvspan(lost[0] - 0.5, lost[1] + 0.5, color=style.VERMILION, alpha=0.3, label="lost")
    upper.set(ylabel="Return", xlim=(-0.5, len(table) - 0.5))
    lower.vlines(margins["step"], 0, margins["margin"], style.GREY)
    lower.plot(margins["step"], margins["margin"], ".", color=style.INK)
    lower.set(xlabel="Step", ylabel="Margin")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    tidy(upper)
    tidy(lower)
    return figure


def _intervals(table: pd.DataFrame, names: str, values: str, label: str) -> "Figure":
    # Rules are long, and must be read whole.
    labels = [
        textwrap.fill(short(name, 180), 60) if " " in name else short(name) for name in table[names]
    ]
    lines = max((label.count("\n") + 1 for label in labels), default=1)
    is_wide = max(map(len, labels), default=0) > 28
    figure = new_figure(9 if is_wide else 4.6, 1.1 + (0.08 + 0.15 * lines) * max(len(table), 3))
    axes = figure.subplots()
    places = np.arange(len(table))
    unsure = table["q_value"] >= DISCOVERY_LEVEL if "q_value" in table else places < 0
    unsure = ~table["clear"] if "clear" in table else unsure
    signs = np.where(table[values] < 0, style.VERMILION, style.BLUE)
    colours = np.where(unsure, style.GREY, signs).tolist()
    if "ci_low" in table:
        axes.hlines(places, table["ci_low"], table["ci_high"], colors=colours, linewidth=1.6)
    faces = np.where(unsure, "white", np.array(colours, str)).tolist()
    axes.scatter(table[values], places, 28, facecolors=faces, edgecolors=colours, zorder=3)
    axes.axvline(0, color=style.GREY, linewidth=0.9)
    axes.set_yticks(places, labels, **LITERAL)
    axes.set(xlabel=label, ylim=(max(len(table), 1) - 0.4, -0.6))
    tidy(axes)
    return figure


def gate_figure(table: pd.DataFrame, shares: Sequence[str]) -> "Figure":
    from matplotlib.ticker import PercentFormatter

    figure = new_figure(4.6 * len(shares), 4.6)
    value = "recovered" if table["recovered"].notna().any() else "mean_return"
    panels = figure.subplots(1, len(shares), sharey=True, squeeze=False)[0]
    for axes, share in zip(panels, shares, strict=True):
        for index, (method, curve) in enumerate(table.groupby("method", sort=False)):
            curve = curve.sort_values("setting")
            look = index % len(style.LINE_DASHES)
            colour = style.LINE_COLOURS[look]
            name = GATE_LABELS.get(str(method), "other")
            axes.plot(
                curve[share],
                curve[value],
                style.LINE_DASHES[look],
                color=colour,
                marker=".",
                label=name,
            )
            if value == "recovered":
                axes.fill_between(
                    curve[share],
                    curve["ci_low"],
                    curve["ci_high"],
                    color=colour,
                    alpha=0.14,
                    linewidth=0,
                )
        if value == "recovered":
            _mark_target(axes)
        axes.set_xlabel(GATE_AXES[share])
        if share == "steps_fraction":
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        tidy(axes)
    panels[0].set_ylabel("Mean return" if value == "mean_return" else LEAD_KEPT)
    if value == "recovered":
        panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(
        *panels[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=1 + len(shares),
        fontsize=9,
        frameon=False,
        title="The policy acts",
    )
    return figure


def curve_figure(table: pd.DataFrame, share: str) -> "Figure":
    figure = new_figure(4.8, 4.7)
    draw_curves(figure.subplots(), table, share)
    return figure


def draw_curves(
    axes: Any,
    table: pd.DataFrame,
    share: str,
) -> None:
    """One run gets its intervals as bands; several get the mean and its standard error."""
    from matplotlib.ticker import PercentFormatter

    value = "recovered" if table["recovered"].notna().any() else "mean_return"
    areas = summarize(table).groupby("method", sort=False)[list(AREAS)].mean().fillna(0)
    sbfl = areas[areas.index.isin(SBFL_METHODS)]
    # Eight near-twins would drown the chart, so only the best by either area stand out. Both
    # charts pick the same ones, and so give each method the same colour.
    faint = []
    if len(sbfl) and len(areas) > len(style.LINE_COLOURS):
        faint = [method for method in sbfl.index if method not in set(sbfl.idxmax())]
    handles = []
    names = []
    for index, method in enumerate([m for m in areas.index if m not in faint] + faint):
        x, y, low, high = _band(table[table["method"] == method], share, value)
        if method in faint:
            line = axes.plot(x, y, color=style.GREY, linewidth=0.7, alpha=0.6, zorder=1)[0]
            name = "other SBFL" if method == faint[0] else ""
        else:
            colour = style.LINE_COLOURS[index % len(style.LINE_COLOURS)]
            dash = style.LINE_DASHES[index % len(style.LINE_DASHES)]
            line = axes.plot(x, y, dash, color=colour, linewidth=1.9, zorder=4 if index else 5)[0]
            axes.fill_between(x, low, high, color=colour, alpha=0.14, linewidth=0)
            name = short(method, 34)
        if name:
            handles.append(line)
            names.append(name)
    # The legend is filled in afterwards because Matplotlib hides names that start with "_".
    place = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.15)}
    legend = axes.legend(
        handles, ["x"] * len(names), ncols=3, frameon=False, fontsize=9, columnspacing=1, **place
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, **LITERAL)
    axes.set(xlabel=AXES[share], xlim=(0, 1))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylabel("Mean return" if value == "mean_return" else LEAD_KEPT)
    if value != "mean_return":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        _mark_target(axes)
    tidy(axes)


def _mark_target(axes: Any) -> None:
    axes.axhline(TARGET, color=style.INK, linewidth=0.7, linestyle=":")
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
