"""What a state is and what the policy does there, for showing the top states."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.image import imsave

from causaltraj.core.types import Array
from causaltraj.logs.log import Log
from causaltraj.logs.observations import feature_names, unflatten
from causaltraj.reporting.maps import is_view, view_figure
from causaltraj.reporting.style import png
from causaltraj.reporting.text import number, short

MOST_FEATURES = 8
LONGEST_FRAME_SIDE = 320


def policy_actions(log: Log) -> pd.Series:
    """By state, the policy's usual action: by name where actions have names."""
    steps = log.steps
    if "policy_action" in steps:
        seen = steps[["state", "policy_action"]]
    elif "action" in steps:
        seen = steps.loc[steps["followed_policy"], ["state", "action"]]
    else:
        return pd.Series(dtype=str)
    seen = seen.set_axis(["state", "action"], axis="columns").dropna()
    if seen["action"].dtype == object or pd.api.types.is_float_dtype(seen["action"]):
        return seen.drop_duplicates("state").set_index("state")["action"].map(_vector_text)
    usual = seen.value_counts().reset_index().drop_duplicates("state").set_index("state")["action"]
    system = log.setup.system
    names = dict(enumerate(system.action_names, system.action_space["low"][0])) if system else {}
    return usual.map(lambda action: names.get(action, str(action)))


def _vector_text(action: Any) -> str:
    values = np.ravel(action)
    return short(", ".join(map(number, values)) if values.dtype.kind in "iuf" else action, 40)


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
