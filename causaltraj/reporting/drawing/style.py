"""Colours and figure plumbing. The palette is Okabe and Ito's, which survives colour blindness."""

import io
import warnings
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, VERMILION = "#0072B2", "#E69F00", "#009E73", "#D55E00"
SKY, PURPLE, INK, GREY, PALE = "#56B4E9", "#CC79A7", "#1c2430", "#8a929c", "#e3e7eb"
LINE_COLOURS = (BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY, INK)
LINE_DASHES = ("-", "--", "-.", ":")
DPI = 130
LEAST_PIXELS_AN_INCH = 72  # so that a label of 9 points is 9 pixels high
# For text that users wrote: a dollar sign must not start a formula.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}


def new_figure(width: float, height: float) -> "Figure":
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


def png(figure: "Figure", dpi: int = DPI) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        figure.savefig(buffer, format="png", dpi=dpi, metadata={"Software": None})
    return buffer.getvalue()


def least_width(image: bytes) -> int:
    """In pixels, the narrowest that a page may show a chart."""
    from PIL import Image

    return round(Image.open(io.BytesIO(image)).width / DPI * LEAST_PIXELS_AN_INCH)
