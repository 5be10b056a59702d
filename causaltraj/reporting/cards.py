"""What a state is and what the policy does there, for showing the top states."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.image import imsave

from causaltraj.core.types import Array
from causaltraj.logs.log import Log
from causaltraj.logs.observations import feature_names, unflatten
from causaltraj.reporting.maps import is_view, view_figure
from causaltraj.reporting.style import png
from causaltraj.reporting.text import number

MOST_FEATURES = 8
MOST_ACTIONS, LEAST_ACTION_SHARE = 4, 0.02
LONGEST_FRAME_SIDE = 480


def describe_state(
    log: Log, state: str, frames: Mapping[str, Array]
) -> tuple[bytes | None, list[Any]]:
    """A picture if there is one, and the (name, value) pairs of the state's small features."""
    layout = log.setup.provenance.observation_layout
    found = log.states["features"][log.states["state"] == state]
    picture = _image(frames[state]) if state in frames else None
    if not layout or len(found.iloc[0]) != sum(int(np.prod(part["shape"])) for part in layout):
        return picture, []
    values: list[tuple[str, str]] = []
    for part, array in zip(layout, unflatten(found.iloc[0], layout).values(), strict=True):
        if picture is None and "layout" in log.episodes and "x" in log.steps and is_view(array):
            picture = png(view_figure(array))
        elif array.ndim in (2, 3) and array.size > 4 * MOST_FEATURES:
            picture = picture or _image(array)
        else:
            values += zip(feature_names([part]), map(number, array.ravel()), strict=True)
    return picture, [] if values == [("observation", state)] else values[:MOST_FEATURES]


def _image(pixels: Array) -> bytes:
    if pixels.ndim == 3 and pixels.shape[2] != 3:
        pixels = pixels.mean(axis=int(np.argmin(pixels.shape)))
    stride = -(-max(pixels.shape) // LONGEST_FRAME_SIDE)
    pixels = np.nan_to_num(pixels[::stride, ::stride].astype(float))
    buffer = io.BytesIO()
    imsave(buffer, (pixels - pixels.min()) / (np.ptp(pixels) or 1), cmap="gray", format="png")
    return buffer.getvalue()
