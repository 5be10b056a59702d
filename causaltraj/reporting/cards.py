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
MOST_ACTIONS, LEAST_ACTION_SHARE = 4, 0.02
LONGEST_FRAME_SIDE = 480


def policy_actions(log: Log) -> pd.Series:
    """By state, the mix of the policy's actions: by name where actions have names."""
    steps = log.steps
    if "policy_action" in steps:
        seen = steps[["state", "policy_action"]]
    elif "action" in steps:
        seen = steps.loc[steps["followed_policy"], ["state", "action"]]
    else:
        return pd.Series(dtype=str)
    seen = seen.set_axis(["state", "action"], axis="columns").dropna()
    if seen["action"].dtype == object or pd.api.types.is_float_dtype(seen["action"]):
        return _action_ranges(seen)
    system = log.setup.system
    names = dict(enumerate(system.action_names, system.action_space["low"][0])) if system else {}
    counts = seen.value_counts().reset_index()
    share = counts["count"] / counts.groupby("state")["count"].transform("sum")
    words = counts["action"].map(lambda action: names.get(action, str(action))).astype(str)
    words = words.where(share == 1, words + " " + share.map(_share_text))
    place = counts.groupby("state").cumcount()
    shown = (place == 0) | ((place < MOST_ACTIONS) & (share >= LEAST_ACTION_SHARE))
    return words[shown].groupby(counts["state"][shown]).agg(", ".join)


def _share_text(share: float) -> str:
    return "over 99%" if share > 0.99 else f"{share:.0%}"


def _action_ranges(seen: pd.DataFrame) -> pd.Series:
    """Each number of the action as its mean and standard deviation."""
    try:
        values = np.stack(seen["action"].to_list()).astype(float).reshape(len(seen), -1)
    except (ValueError, TypeError):  # A user's column may hold anything.
        return (
            seen.drop_duplicates("state").set_index("state")["action"].map(lambda a: short(a, 40))
        )
    by_state = pd.DataFrame(values[:, :MOST_ACTIONS]).groupby(seen["state"].to_numpy())
    means, spreads = by_state.mean(), by_state.std(ddof=0)
    more = ", \N{HORIZONTAL ELLIPSIS}" * (values.shape[1] > MOST_ACTIONS)
    texts = (
        ", ".join(
            number(m) if s < 1e-9 else f"{m:.2g} \N{PLUS-MINUS SIGN} {s:.2g}"
            for m, s in zip(*row, strict=True)
        )
        + more
        for row in zip(means.to_numpy(), spreads.to_numpy(), strict=True)
    )
    return pd.Series(list(texts), means.index)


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
