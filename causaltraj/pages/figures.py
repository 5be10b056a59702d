"""Charts and frames as images. The palette is Okabe and Ito's, which survives colour blindness."""

from __future__ import annotations

import io
import textwrap
import warnings
from base64 import b64encode
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from causaltraj.core.text import short
from causaltraj.core.types import Array
from causaltraj.pages.blocks import Picture
from causaltraj.stats.multiplicity import DISCOVERY_LEVEL

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, VERMILION = "#0072B2", "#E69F00", "#009E73", "#D55E00"
SKY, PURPLE, INK, GREY, PALE = "#56B4E9", "#CC79A7", "#1c2430", "#8a929c", "#e3e7eb"
LINE_COLOURS = (BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY, INK)
LINE_DASHES = ("-", "--", "-.", ":")
DPI = 130
PAGE_WIDTH = 4.8  # In inches. On a phone, such a chart's labels of 9 points are 9 pixels high.
# For text that users wrote: a dollar sign must not start a formula.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
MAX_BARS = 20
LONGEST_SIDE = 720  # of a frame
FRAME_COLOURS = 64


def new_figure(width: float, height: float) -> Figure:
    """A figure outside pyplot, so that no global state is touched."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height), layout="constrained")
    figure._repr_png_ = partial(png, figure)  # type: ignore[attr-defined]  # for notebooks
    return figure


def tidy(axes: Any) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(color=GREY, labelsize=9)
    axes.grid(color=PALE, linewidth=0.7)
    axes.set_axisbelow(True)


def literal_legend(on: Any, handles: Iterable[Any], names: Sequence[str], **place: Any) -> None:
    """It is filled in afterwards, because Matplotlib hides names that start with "_"."""
    legend = on.legend(
        handles, ["x"] * len(names), ncols=3, frameon=False, fontsize=9, columnspacing=1, **place
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, **LITERAL)


def png(figure: Figure, dpi: int = DPI) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        figure.savefig(buffer, format="png", dpi=dpi, metadata={"Software": None})
    return buffer.getvalue()


def chart(name: str, alt: str, draw: Callable[..., Figure], *arguments: Any) -> Picture:
    """It is drawn only if a page shows it."""
    return Picture(name, alt, lambda: png(draw(*arguments)))


def intervals_figure(table: pd.DataFrame, names: str, values: str, label: str) -> Figure:
    """A row for each name: its value as a dot, hollow unless it is clear, and its interval."""
    # Rules are long and must be read whole, so they stand above their intervals.
    labels = [
        textwrap.fill(short(name, 180), 62) if " " in name else short(name) for name in table[names]
    ]
    lines = max((label.count("\n") + 1 for label in labels), default=1)
    is_long = max(map(len, labels), default=0) > 28
    figure = new_figure(PAGE_WIDTH, 1.1 + (0.23 + 0.15 * lines * is_long) * max(len(table), 3))
    axes = figure.subplots()
    places = np.arange(len(table))
    unsure = table["q_value"] >= DISCOVERY_LEVEL if "q_value" in table else places < 0
    unsure = ~table["clear"] if "clear" in table else unsure
    signs = np.where(table[values] < 0, VERMILION, BLUE)
    colours = np.where(unsure, GREY, signs).tolist()
    if "ci_low" in table:
        axes.hlines(places, table["ci_low"], table["ci_high"], colors=colours, linewidth=1.6)
    faces = np.where(unsure, "white", np.array(colours, str)).tolist()
    axes.scatter(table[values], places, 28, facecolors=faces, edgecolors=colours, zorder=3)
    axes.axvline(0, color=GREY, linewidth=0.9)
    axes.set_yticks(places, [""] * len(labels) if is_long else labels, **LITERAL)
    across = axes.get_yaxis_transform()
    for place, name in enumerate(labels * is_long):
        axes.text(0.01, place - 0.13, name, transform=across, va="bottom", fontsize=9, **LITERAL)
    axes.set(xlabel=label, ylim=(max(len(table), 1) - 0.4, -0.6 - 0.4 * is_long))
    tidy(axes)
    return figure


def frame_file(pixels: Array, longest_side: int = LONGEST_SIDE) -> bytes:
    """A PNG with few colours, which is a tenth of the size and suits drawn scenes."""
    from PIL import Image

    if pixels.ndim == 3 and pixels.shape[2] != 3:
        pixels = pixels.mean(axis=int(np.argmin(pixels.shape)))
    if pixels.dtype != np.uint8 or pixels.max() < FRAME_COLOURS:
        pixels = np.nan_to_num(pixels.astype(float))
        pixels = (255 * (pixels - pixels.min()) / (np.ptp(pixels) or 1)).astype(np.uint8)
    image = Image.fromarray(pixels)
    buffer = io.BytesIO()
    image.thumbnail((longest_side, longest_side))
    image.quantize(FRAME_COLOURS, Image.Quantize.FASTOCTREE if pixels.ndim == 3 else None).save(
        buffer, "png"
    )
    return buffer.getvalue()


def data_url(png: bytes) -> str:
    return "data:image/png;base64," + b64encode(png).decode()
