"""The need for the policy over two features, with the rules' outlines and an episode's path."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from causaltraj.core.text import short
from causaltraj.core.types import Array
from causaltraj.reporting.drawing import style
from causaltraj.reporting.drawing.style import LITERAL, new_figure
from causaltraj.states.vocabulary import Vocabulary

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def need_figure(
    data: Mapping[str, Any], vocabulary: Vocabulary, ranks: Mapping[str, int]
) -> "Figure":
    from matplotlib.collections import LineCollection
    from matplotlib.ticker import PercentFormatter

    side = round(len(data["rule"]) ** 0.5)
    rule = np.reshape(data["rule"], (side, side))
    need = np.ma.masked_less(np.reshape(data["percent"], (side, side)), 0)
    xs, ys = np.linspace(data["low"], data["high"], side + 1).T
    figure = new_figure(6.6, 5)
    axes = figure.subplots()
    mesh = axes.pcolormesh(xs, ys, need, cmap="Blues", vmin=-10, vmax=100)
    bar = figure.colorbar(mesh, label="Need for the policy", format=PercentFormatter())
    bar.ax.set_ylim(0, 100)
    axes.add_collection(LineCollection(_outlines(rule, xs, ys), colors=style.INK, linewidths=0.9))
    x, y = np.transpose(data["path"])
    axes.plot(x, y, color=style.ORANGE, linewidth=1.1)
    axes.plot(x[0], y[0], "o", color=style.ORANGE, markeredgecolor=style.INK)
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
