"""Drawings of grid worlds: an agent's view, effects over a layout, and two episodes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from causaltraj.core.text import number
from causaltraj.logs.log import Log
from causaltraj.reporting.drawing import style
from causaltraj.reporting.drawing.style import new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Every cell but floor and wall carries a sign too. No cell has a colour that an effect could have.
CELLS = {
    "?": ("#e4e7eb", "", ""),
    ".": ("#ffffff", "", ""),
    "#": ("#8d959f", "", ""),
    "L": ("#16181c", "\N{MULTIPLICATION SIGN}", "#ffb000"),
    "G": ("#7fd08a", "\N{BLACK STAR}", style.INK),
    "D": ("#f0e442", "D", style.INK),
    "K": ("#f0e442", "K", style.INK),
    "O": ("#f0e442", "\N{BLACK CIRCLE}", style.INK),
}
EFFECT_COLOURS = ["#c2361b", "#f7f7f7", style.BLUE]
AGENT_MARKS = ">v<^o"  # by direction, and last for none
MAX_LAYOUTS = 3
CORNERS = np.array([(0.5, -0.5), (0.5, 0.5), (-0.5, 0.5), (-0.5, -0.5)])


class Sketch(NamedTuple):
    layout: str  # rows joined by "/"
    x: int
    y: int
    direction: int


def sketch_figure(sketch: Sketch) -> "Figure":
    from matplotlib.figure import Figure

    rows = sketch.layout.split("/")
    cell = 1.7 / max(len(rows), min(len(rows[0]), 9))
    figure = Figure(figsize=(cell * len(rows[0]), cell * len(rows)))
    _draw_layout(axes := figure.add_axes((0, 0, 1, 1)), rows)
    axes.plot(
        sketch.x, sketch.y, AGENT_MARKS[sketch.direction], color=style.BLUE, markersize=45 * cell
    )
    return figure


def effect_maps(log: Log, effects: pd.DataFrame) -> list["Figure"]:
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
        _draw_layout(axes := figure.subplots(), layout.split("/"))
        episodes = log.episodes["episode"][log.episodes["layout"] == layout]
        steps = log.steps[log.steps["episode"].isin(episodes)]
        visits = steps[["x", "y", "direction", "state"]].value_counts().reset_index()
        poses = visits.drop_duplicates(["x", "y", "direction"]).join(trusted, "state", "inner")
        for pose in poses.itertuples():
            facing = np.r_[[(0, 0)], np.roll(CORNERS, -pose.direction, axis=0)[:2]]
            shape = (CORNERS if pose.direction < 0 else facing) + np.array([pose.x, pose.y])
            axes.add_patch(Polygon(shape, facecolor=colours.to_rgba(pose.effect), linewidth=0))
            if pose.clear:
                axes.plot(*shape.mean(axis=0), "o", color="white", mec=style.INK, markersize=3.5)
        axes.set_title(f"{len(episodes):,} episodes", fontsize=9)
        figure.colorbar(
            colours, ax=axes, location="bottom", label="Effect", extend="both", pad=0.02
        )
    return figures


def episode_figure(name: str, episode: Mapping[str, Any]) -> "Figure":
    figure = new_figure(3.6, 4.2)
    followed = np.array(episode["followed"], bool)
    _draw_layout(axes := figure.subplots(), episode["layout"].split("/"))
    # Steps that stay in one cell fan out around its centre, so that each can be seen.
    turn = 2.4 * np.arange(len(episode["cells"]))
    path = np.array(episode["cells"]) + 0.16 * np.column_stack([np.cos(turn), np.sin(turn)])
    axes.plot(*path.T, color=style.INK, linewidth=0.8, alpha=0.7)
    axes.plot(*path[:-1][followed].T, "o", color=style.BLUE, markersize=5, label="policy acts")
    hollow: dict[str, Any] = {"mfc": "white", "mec": style.VERMILION, "mew": 1.4, "ms": 4.5}
    axes.plot(*path[:-1][~followed].T, "s", label="default action", **hollow)
    axes.set_title(
        f"{name.capitalize()}: return {number(episode['return'])}\n"
        f"policy acts in {followed.sum()} of {len(followed)} steps",
        fontsize=10,
    )
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def _draw_layout(axes: Any, rows: Sequence[str]) -> None:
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
