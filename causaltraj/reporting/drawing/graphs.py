"""A causal graph in three columns: decisions, visits and the outcome."""

import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from causaltraj.core.text import percent, short
from causaltraj.effects.interactions.graphs import COIN_OF, OUTCOME, VISIT_OF
from causaltraj.reporting.drawing import style
from causaltraj.reporting.drawing.style import new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLUMN_TITLES = ("Decision in", "Reaching", "")


def graph_figure(graph: pd.DataFrame, label: Callable[[str], str]) -> "Figure":
    from matplotlib.patches import FancyArrowPatch

    nodes = sorted({*graph["source"], *graph["target"], OUTCOME})
    columns = [
        [node for node in nodes if node.startswith(kind)] for kind in (COIN_OF, VISIT_OF, OUTCOME)
    ]
    figure = new_figure(9, 1.6 + 0.85 * max(map(len, columns)))
    axes = figure.subplots()
    places = {}
    boxes = {}
    for x, (title, members) in enumerate(zip(COLUMN_TITLES, columns, strict=True)):
        axes.text(x, 1.06, title * bool(members), ha="center", color=style.INK, weight="bold")
        for row, node in enumerate(members):
            # The visits sit lower, so that a decision's own edge to the outcome passes them by.
            places[node] = x, 1 - (row + 0.5 + 0.35 * (x == 1)) / len(members)
            words = "Outcome" if node == OUTCOME else short(label(node.partition(":")[2]), 90)
            box = {"boxstyle": "round,pad=0.4", "fc": "white", "ec": style.INK}
            text = axes.text(
                *places[node],
                textwrap.fill(words, 26),
                ha="center",
                va="center",
                fontsize=8,
                bbox=box,
                **style.LITERAL,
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
            color=style.BLUE,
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
            color=style.INK,
            backgroundcolor="white",
        )
    return figure
