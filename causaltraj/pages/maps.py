"""Drawings of grid worlds: a layout, an agent in it, and an episode's path."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from causaltraj.core.text import number
from causaltraj.pages.figures import BLUE, INK, VERMILION, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Every cell but floor and wall carries a sign too. No cell has a colour that an effect could have.
CELLS = {
    "?": ("#e4e7eb", "", ""),
    ".": ("#ffffff", "", ""),
    "#": ("#8d959f", "", ""),
    "L": ("#16181c", "\N{MULTIPLICATION SIGN}", "#ffb000"),
    "G": ("#7fd08a", "\N{BLACK STAR}", INK),
    "D": ("#f0e442", "D", INK),
    "K": ("#f0e442", "K", INK),
    "O": ("#f0e442", "\N{BLACK CIRCLE}", INK),
}
AGENT_MARKS = ">v<^o"  # by direction, and last for none


class Sketch(NamedTuple):
    layout: str  # rows joined by "/"
    x: int
    y: int
    direction: int


def sketch_figure(sketch: Sketch) -> Figure:
    from matplotlib.figure import Figure

    rows = sketch.layout.split("/")
    cell = 1.7 / max(len(rows), min(len(rows[0]), 9))
    figure = Figure(figsize=(cell * len(rows[0]), cell * len(rows)))
    draw_layout(axes := figure.add_axes((0, 0, 1, 1)), rows)
    axes.plot(sketch.x, sketch.y, AGENT_MARKS[sketch.direction], color=BLUE, markersize=45 * cell)
    return figure


def episode_figure(name: str, episode: Mapping[str, Any]) -> Figure:
    figure = new_figure(3.6, 4.2)
    followed = np.array(episode["followed"], bool)
    draw_layout(axes := figure.subplots(), episode["layout"].split("/"))
    # Steps that stay in one cell fan out around its centre, so that each can be seen.
    turn = 2.4 * np.arange(len(episode["cells"]))
    path = np.array(episode["cells"]) + 0.16 * np.column_stack([np.cos(turn), np.sin(turn)])
    axes.plot(*path.T, color=INK, linewidth=0.8, alpha=0.7)
    axes.plot(*path[:-1][followed].T, "o", color=BLUE, markersize=5, label="policy acts")
    hollow: dict[str, Any] = {"mfc": "white", "mec": VERMILION, "mew": 1.4, "ms": 4.5}
    axes.plot(*path[:-1][~followed].T, "s", label="default action", **hollow)
    axes.set_title(
        f"{name.capitalize()}: return {number(episode['return'])}\n"
        f"policy acts in {followed.sum()} of {len(followed)} steps",
        fontsize=10,
    )
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def draw_layout(axes: Any, rows: Sequence[str]) -> None:
    from matplotlib.colors import to_rgb

    cells = [[CELLS.get(symbol, CELLS["O"]) for symbol in row] for row in rows]
    axes.imshow([[to_rgb(colour) for colour, *_ in row] for row in cells], interpolation="nearest")
    height = len(rows)
    width = len(rows[0])
    axes.hlines(np.arange(height + 1) - 0.5, -0.5, width - 0.5, "#c3c9d0", linewidth=0.5)
    axes.vlines(np.arange(width + 1) - 0.5, -0.5, height - 0.5, "#c3c9d0", linewidth=0.5)
    for y, x in np.ndindex(height, width):
        if sign := cells[y][x][1]:
            axes.text(x, y, sign, ha="center", va="center", fontsize=10, color=cells[y][x][2])
    axes.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5))
    axes.set_axis_off()
