"""Drawings of grid worlds: an agent's view, effects over a layout, and two episodes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Polygon

from causaltraj.core.types import Array
from causaltraj.logs.log import Log
from causaltraj.reporting import style
from causaltraj.reporting.style import new_figure
from causaltraj.reporting.text import number

# Every cell but floor and wall carries a sign as well as a colour.
CELLS = {
    "?": ("#d5d9de", ""),
    ".": ("#ffffff", ""),
    "#": ("#59616b", ""),
    "L": ("#f2b48a", "\N{MULTIPLICATION SIGN}"),
    "G": ("#8fd6c2", "\N{BLACK STAR}"),
    "D": ("#f6e9a8", "D"),
    "A": ("#ffffff", "A"),
    "K": ("#f6e9a8", "K"),
    "O": ("#e8c4da", "\N{BLACK CIRCLE}"),
}
VIEW_SYMBOLS = "?.#.DKOOGLA"  # by MiniGrid's object number
AGENT = VIEW_SYMBOLS.index("A")
MOST_LAYOUTS = 3
CORNERS = np.array([(0.5, -0.5), (0.5, 0.5), (-0.5, 0.5), (-0.5, -0.5)])


def is_view(image: Array) -> bool:
    square = image.ndim == 3 and image.shape[0] == image.shape[1] <= 15 and image.shape[2] == 3
    return bool(square and image.min() >= 0 and image[..., 0].max() < len(VIEW_SYMBOLS))


def view_figure(image: Array) -> Figure:
    """A MiniGrid observation: the agent stands at the bottom and faces up."""
    figure = Figure(figsize=(1.7, 1.7))
    axes, side = figure.add_axes((0, 0, 1, 1)), len(image)
    _draw_layout(axes, ["".join(VIEW_SYMBOLS[int(k)] for k in row) for row in image[..., 0].T])
    if not (image[..., 0] == AGENT).any():  # A full view of the grid marks the agent itself.
        axes.plot(side // 2, side - 1, "^", color=style.BLUE, markersize=10)
    return figure


def effect_map(log: Log, effects: pd.DataFrame) -> Figure | None:
    """The effects at each pose of the commonest layouts; None if the log is of no grid world."""
    if "layout" not in log.episodes or "x" not in log.steps or effects["effect"].isna().all():
        return None
    layouts = log.episodes["layout"].value_counts().index[:MOST_LAYOUTS]
    known = effects.set_index("state")[["effect", "clear", "n_policy", "n_default"]]
    trusted = known[known[["n_policy", "n_default"]].min(axis=1) >= 5].dropna(subset="effect")
    if trusted.empty or layouts.empty:
        return None
    limit = float(np.quantile(trusted["effect"].abs(), 0.98)) or 1.0
    colours = ScalarMappable(Normalize(-limit, limit), colormaps["RdBu"])
    figure = new_figure(1.2 + 3.1 * len(layouts), 3.3)
    panels = figure.subplots(1, len(layouts), squeeze=False)[0]
    for axes, layout in zip(panels, layouts, strict=True):
        _draw_layout(axes, layout.split("/"))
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
    figure.colorbar(colours, ax=panels, shrink=0.8, label="Effect", extend="both")
    return figure


def episodes_figure(example: Mapping[str, Any]) -> Figure:
    figure = new_figure(7.4, 4.2)
    for axes, name in zip(figure.subplots(1, 2), ("original", "pruned"), strict=True):
        episode = example[name]
        _draw_layout(axes, episode["layout"].split("/"))
        followed = np.array(episode["followed"], bool)
        # Steps that stay in one cell fan out around its centre, so that each can be seen.
        turn = 2.4 * np.arange(len(episode["cells"]))
        path = np.array(episode["cells"]) + 0.16 * np.column_stack([np.cos(turn), np.sin(turn)])
        axes.plot(*path.T, color=style.INK, linewidth=0.8, alpha=0.7)
        axes.plot(*path[:-1][followed].T, "o", color=style.BLUE, markersize=5, label="policy acts")
        axes.plot(
            *path[:-1][~followed].T,
            "s",
            mfc="white",
            mec=style.VERMILION,
            mew=1.4,
            ms=4.5,
            label="default action",
        )
        axes.set_title(
            f"{name.capitalize()}: return {number(episode['return'])}\n"
            f"policy acts in {followed.sum()} of {len(followed)} steps",
            fontsize=10,
        )
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    return figure


def _draw_layout(axes: Any, rows: Sequence[str]) -> None:
    cells = [[CELLS.get(symbol, CELLS["O"]) for symbol in row] for row in rows]
    axes.imshow([[to_rgb(colour) for colour, _ in row] for row in cells], interpolation="nearest")
    height, width = len(rows), len(rows[0])
    axes.hlines(np.arange(height + 1) - 0.5, -0.5, width - 0.5, "#c3c9d0", linewidth=0.5)
    axes.vlines(np.arange(width + 1) - 0.5, -0.5, height - 0.5, "#c3c9d0", linewidth=0.5)
    for y, x in np.ndindex(height, width):
        if sign := cells[y][x][1]:
            axes.text(x, y, sign, ha="center", va="center", fontsize=10, color=style.INK)
    axes.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5))
    axes.set_axis_off()
