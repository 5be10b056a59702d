"""`Interactions` in words, tables and plots."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from causaltraj.core.text import counted, interval, number, percent, short, told_apart
from causaltraj.effects.interactions.graphs import COIN_OF, OUTCOME, VISIT_OF
from causaltraj.pages.blocks import Block, Bullets, Heading, Pictures, Section, Table, Text
from causaltraj.pages.figures import (
    BLUE,
    INK,
    LITERAL,
    MAX_BARS,
    PAGE_WIDTH,
    chart,
    intervals_figure,
    new_figure,
)
from causaltraj.stats.performance import estimate_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from causaltraj.verbs.interact.interactions import Interactions

TITLE = "Which decisions only matter together?"
MAX_PAIRS = 8
STABLE = 0.7
# Shares of what both earn together. One alone earns nearly all of it, or next to nothing.
NEARLY_ALL, NEXT_TO_NOTHING = 0.85, 0.15
COLUMN_TITLES = ("Decision in", "Reaching", "")


def printed(result: Interactions) -> list[Block]:
    return [Text(repr(result)), *pairs_section(result, str).blocks]


def plot(result: Interactions) -> Figure:
    if (graph := result.graph) is not None:
        return _graph_figure(graph, str)
    return _pairs_figure(result.to_frame(), str)


def pair_meaning(row: Any) -> str:
    """From the four returns, since the interaction's sign alone does not tell."""
    alone = row.mean_state_only, row.mean_other_only
    means = *alone, row.mean_both, row.mean_neither
    slack = max(NEXT_TO_NOTHING * (max(means) - min(means)), (row.ci_high - row.ci_low) / 2)
    together = row.mean_both - row.mean_neither
    if row.kind == "substitutes":
        if max(alone) > row.mean_both + slack:
            return "get in each other's way: one alone returns more than both"
        if together > 0 and min(alone) - row.mean_neither >= NEARLY_ALL * together:
            return "back each other up, so either will do"
        return "overlap: each adds less when the policy also acts in the other"
    if together > 0 and max(alone) - row.mean_neither <= NEXT_TO_NOTHING * together:
        return "need each other: without the policy in one, it gains little in the other"
    return "help each other: each adds more when the policy also acts in the other"


def pair_sentence(row: Any, label: Callable[[str], str]) -> str:
    means = told_apart(row.mean_both, row.mean_state_only, row.mean_other_only, row.mean_neither)
    fresh = ""
    if math.isfinite(row.fresh_interaction):
        fresh = (
            " New episodes confirm it." if row.confirmed else " New episodes did not confirm it."
        )
    return (
        f"“{label(row.state)}” and “{label(row.other)}” {pair_meaning(row)}. Episodes "
        f"that meet either return {means[0]} with the policy in both, {means[1]} with it in only "
        f"the first, {means[2]} in only the second, and {means[3]} in neither. The interaction is "
        f"{estimate_text(row.interaction, row.ci_low, row.ci_high)}.{fresh}"
    )


def pairs_section(result: Interactions, label: Callable[[str], str]) -> Section:
    table = result.to_frame()
    found = table[table["kind"] != ""]
    verdict = (
        f"Of {counted(len(table), 'pair')} tested, {len(found) or 'none'} clearly "
        f"{'interacts' if len(found) < 2 else 'interact'}."
    )
    shown = found.head(MAX_PAIRS)
    verdict += f" The clearest {MAX_PAIRS} are listed and drawn." * (len(found) > MAX_PAIRS)
    blocks: list[Block] = [
        Text(
            "Two decisions interact if what one is worth depends on the other. The interaction is "
            "the first one's effect when the policy also acts in the second, less its effect when "
            f"it does not. {verdict}"
        ),
        Bullets([pair_sentence(row, label) for row in shown.itertuples()]),
    ]
    if len(found):
        strongest = chart("interactions", "The strongest pairs", _pairs_figure, shown, label)
        blocks.append(Pictures([strongest]))
    if (shapley := result.shapley) is not None:
        rows = [
            [label(r.state), number(r.shapley), interval(r.ci_low, r.ci_high)]
            for r in shapley.itertuples()
        ]
        blocks += [
            Heading("Fair shares"),
            Text(
                "A situation's Shapley value is what the policy adds there, averaged over every "
                "order in which the top situations could get it back. Decisions that back each "
                "other up share their reward."
            ),
            Table(["Situation", "Shapley value", "Likely range"], rows),
        ]
    if (graph := result.graph) is not None:
        blocks += _graph_blocks(graph, label)
    return Section("pairs", TITLE, [*blocks, Bullets(result.notes, True)])


def _graph_blocks(graph: pd.DataFrame, label: Callable[[str], str]) -> list[Block]:
    def words(node: str) -> str:
        kind, _, key = node.partition(":")
        if not key:
            return f"the {kind}"
        return f"{'the decision in' if node.startswith(COIN_OF) else 'reaching'} “{label(key)}”"

    stable = graph[graph["stability"] >= STABLE]
    leads = stable[
        stable["source"].str.startswith(COIN_OF) & stable["target"].str.startswith(VISIT_OF)
    ]
    paths = [
        f"The graph suggests that {words(r.source)} acts through {words(r.target)}."
        for r in leads.itertuples()
    ]
    rows = [
        [words(r.source), r.edge, words(r.target), percent(r.stability), percent(r.same_direction)]
        for r in graph.itertuples()
    ]
    return [
        Heading("Through which situations does a decision act?"),
        Bullets(paths or ["The graph has no stable edge from a decision to a later situation."]),
        Pictures(
            [chart("graph", "The causal graph", _graph_figure, graph, label)],
            "An arrow points from cause to effect. A dashed line, or one with no arrow, is partly "
            "undecided, and two arrowheads mean a hidden common cause. Figures are stabilities.",
        ),
        Table(["From", "Edge", "To", "Stability", "With these ends"], rows, 3),
    ]


def _pairs_figure(table: pd.DataFrame, label: Callable[[str], str]) -> Figure:
    shown = table.head(MAX_BARS // 2)
    names = [
        f"{short(label(r.state), 85)} with {short(label(r.other), 85)}" for r in shown.itertuples()
    ]
    axis = "Interaction (filled where clear)\nbelow 0: they overlap; above 0: they help each other"
    return intervals_figure(
        shown.assign(pair=names, clear=shown["kind"] != ""), "pair", "interaction", axis
    )


def _graph_figure(graph: pd.DataFrame, label: Callable[[str], str]) -> Figure:
    from matplotlib.patches import FancyArrowPatch

    nodes = sorted({*graph["source"], *graph["target"], OUTCOME})
    columns = [
        [node for node in nodes if node.startswith(kind)] for kind in (COIN_OF, VISIT_OF, OUTCOME)
    ]
    figure = new_figure(PAGE_WIDTH, 1.6 + 1.0 * max(map(len, columns)))
    axes = figure.subplots()
    places = {}
    boxes = {}
    for x, (title, members) in enumerate(zip(COLUMN_TITLES, columns, strict=True)):
        axes.text(x, 1.06, title * bool(members), ha="center", color=INK, weight="bold")
        for row, node in enumerate(members):
            # The visits sit lower, so that a decision's own edge to the outcome passes them by.
            places[node] = x, 1 - (row + 0.5 + 0.35 * (x == 1)) / len(members)
            words = "Outcome" if node == OUTCOME else short(label(node.partition(":")[2]), 90)
            box = {"boxstyle": "round,pad=0.4", "fc": "white", "ec": INK}
            text = axes.text(
                *places[node],
                textwrap.fill(words, 17),
                ha="center",
                va="center",
                fontsize=8,
                bbox=box,
                **LITERAL,
            )
            boxes[node] = text.get_bbox_patch()
    axes.set(xlim=(-0.45, 2.25), ylim=(-0.05, 1.12))
    axes.set_axis_off()
    figure.draw_without_rendering()  # The boxes get their sizes, at which the arrows stop.
    for edge in graph.itertuples():
        start = np.array(places[edge.source])
        end = np.array(places[edge.target])
        heads = "<|" * edge.edge.startswith("<") + "-" + "|>" * edge.edge.endswith(">")
        bend = 0.5 if start[0] == end[0] else 0.0
        arrow = FancyArrowPatch(
            tuple(start),
            tuple(end),
            arrowstyle=heads,
            mutation_scale=13,
            color=BLUE,
            patchA=boxes[edge.source],
            patchB=boxes[edge.target],
            connectionstyle=f"arc3,rad={bend}",
            alpha=0.25 + 0.75 * edge.stability,
            linestyle="--" if "o" in edge.edge else "-",
        )
        axes.add_patch(arrow)
        middle = 0.55 * start + 0.45 * end + [0.3 * bend * np.sign(end[1] - start[1]), 0]
        axes.text(
            middle[0],
            middle[1],
            percent(edge.stability),
            ha="center",
            fontsize=7.5,
            color=INK,
            backgroundcolor="white",
        )
    return figure
