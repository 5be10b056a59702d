"""Effects over a grid world's layout, and the need for the policy over two features."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from causaltraj.core.text import short
from causaltraj.core.types import Array
from causaltraj.logs.log import Log
from causaltraj.pages.figures import BLUE, INK, LITERAL, ORANGE, PAGE_WIDTH, new_figure
from causaltraj.pages.maps import draw_layout
from causaltraj.states.vocabulary import Vocabulary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

EFFECT_COLOURS = ["#c2361b", "#f7f7f7", BLUE]
MAX_LAYOUTS = 3
CORNERS = np.array([(0.5, -0.5), (0.5, 0.5), (-0.5, 0.5), (-0.5, -0.5)])


def effect_maps(log: Log, effects: pd.DataFrame) -> list[Figure]:
    """The effects at each pose of the commonest layouts; none if the log is of no grid world."""
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import LinearSegmentedColormap, Normalize
    from matplotlib.patches import Polygon

    if "layout" not in log.episodes or "x" not in log.steps or effects["effect"].isna().all():
        return []
    layouts = log.episodes["layout"].value_counts().index[:MAX_LAYOUTS]
    known = effects.set_index("state")[["effect", "clear", "n_policy", "n_default"]]
    trusted = known[known[["n_policy", "n_default"]].min(axis=1) >= 5].dropna(subset="effect")
    if trusted.empty or layouts.empty:
        return []
    limit = float(np.quantile(trusted["effect"].abs(), 0.98)) or 1.0
    colours = ScalarMappable(
        Normalize(-limit, limit), LinearSegmentedColormap.from_list("", EFFECT_COLOURS)
    )
    figures = [new_figure(3.5, 4.1) for _ in layouts]
    for figure, layout in zip(figures, layouts, strict=True):
        draw_layout(axes := figure.subplots(), layout.split("/"))
        episodes = log.episodes["episode"][log.episodes["layout"] == layout]
        steps = log.steps[log.steps["episode"].isin(episodes)]
        visits = steps[["x", "y", "direction", "state"]].value_counts().reset_index()
        poses = visits.drop_duplicates(["x", "y", "direction"]).join(trusted, "state", "inner")
        for pose in poses.itertuples():
            facing = np.r_[[(0, 0)], np.roll(CORNERS, -pose.direction, axis=0)[:2]]
            shape = (CORNERS if pose.direction < 0 else facing) + np.array([pose.x, pose.y])
            axes.add_patch(Polygon(shape, facecolor=colours.to_rgba(pose.effect), linewidth=0))
            if pose.clear:
                axes.plot(*shape.mean(axis=0), "o", color="white", mec=INK, markersize=3.5)
        axes.set_title(f"{len(episodes):,} episodes", fontsize=9)
        figure.colorbar(
            colours, ax=axes, location="bottom", label="Effect", extend="both", pad=0.02
        )
    return figures


def need_figure(
    data: Mapping[str, Any], vocabulary: Vocabulary, ranks: Mapping[str, int]
) -> Figure:
    """With the rules' outlines and an episode's path."""
    from matplotlib.collections import LineCollection
    from matplotlib.ticker import PercentFormatter

    side = round(len(data["rule"]) ** 0.5)
    rule = np.reshape(data["rule"], (side, side))
    need = np.ma.masked_less(np.reshape(data["percent"], (side, side)), 0)
    xs, ys = np.linspace(data["low"], data["high"], side + 1).T
    figure = new_figure(PAGE_WIDTH, 5.2)
    axes = figure.subplots()
    mesh = axes.pcolormesh(xs, ys, need, cmap="Blues", vmin=-10, vmax=100)
    bar = figure.colorbar(
        mesh, label="Need for the policy", format=PercentFormatter(), location="bottom"
    )
    bar.ax.set_xlim(0, 100)
    axes.add_collection(LineCollection(_outlines(rule, xs, ys), colors=INK, linewidths=0.9))
    x, y = np.transpose(data["path"])
    axes.plot(x, y, color=ORANGE, linewidth=1.1)
    axes.plot(x[0], y[0], "o", color=ORANGE, markeredgecolor=INK)
    box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1}
    for number, key in enumerate(data["keys"]):
        if len(cells := np.argwhere(rule == number)) and key in ranks:
            row, column = cells[np.square(cells - cells.mean(axis=0)).sum(axis=1).argmin()]
            place = xs[column : column + 2].mean(), ys[row : row + 2].mean()
            axes.text(*place, f"#{ranks[key]}", ha="center", va="center", fontsize=8, bbox=box)
    axes.set(xlim=xs[[0, -1]], ylim=ys[[0, -1]])
    for feature, axis in zip(data["features"], (axes.xaxis, axes.yaxis), strict=True):
        unit = vocabulary.meaning(feature).unit
        axis.set_label_text(
            short(vocabulary.names[feature], 60) + f" ({unit})" * bool(unit), **LITERAL
        )
    return figure


def _outlines(rule: Array, xs: Array, ys: Array) -> list[Any]:
    """The edges between cells of different rules."""
    upright = np.argwhere(rule[:, 1:] != rule[:, :-1])
    level = np.argwhere(rule[1:] != rule[:-1])
    return [
        *([(xs[c + 1], ys[r]), (xs[c + 1], ys[r + 1])] for r, c in upright),
        *([(xs[c], ys[r + 1]), (xs[c + 1], ys[r + 1])] for r, c in level),
    ]
