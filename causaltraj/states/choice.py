"""Which abstraction suits an observation space."""

from typing import Any

import numpy as np
from gymnasium import spaces

from causaltraj.core.errors import InputError
from causaltraj.states.abstractions import MiniGridPose, MiniGridView, StateAbstraction
from causaltraj.states.bins import Bins
from causaltraj.states.catalogue import load_abstraction

# `auto` cuts continuous observations into about this many cells, which a few thousand
# episodes can fill.
TARGET_CELLS = 1500
MOST_AUTO_BINS = 16


def choose_abstraction(given: Any, space: Any, is_minigrid: bool) -> StateAbstraction:
    is_auto = isinstance(given, str) and given == "auto"
    abstraction = load_abstraction(_auto(space) if is_auto else given)
    if isinstance(abstraction, MiniGridView) and not _has_view(space):
        raise InputError(
            "minigrid-view needs observations with an image and a direction. Try auto."
        )
    if isinstance(abstraction, MiniGridPose) and not is_minigrid:
        raise InputError("minigrid-pose needs a MiniGrid environment. Try auto.")
    if isinstance(abstraction, Bins) and not _continuous_size(space):
        raise InputError(f"{given} needs observations with continuous numbers. Try exact.")
    return abstraction


def _has_view(space: Any) -> bool:
    return isinstance(space, spaces.Dict) and {"image", "direction"} <= set(space.spaces)


def _continuous_size(space: Any) -> int:
    if isinstance(space, spaces.Dict):
        return sum(map(_continuous_size, space.spaces.values()))
    if isinstance(space, spaces.Tuple):
        return sum(map(_continuous_size, space.spaces))
    return space.low.size if isinstance(space, spaces.Box) and space.low.dtype.kind == "f" else 0


def _auto(space: Any) -> str:
    if _has_view(space):
        return "minigrid-view"
    size = _continuous_size(space)
    if not size:
        return "exact"
    return f"bins:{np.clip(round(TARGET_CELLS ** (1 / size)), 2, MOST_AUTO_BINS)}"
