"""Which abstraction suits an observation space."""

from typing import Any

import numpy as np
from gymnasium import spaces

from causaltraj.core.errors import InputError
from causaltraj.states.abstractions import Bins, MiniGridPose, MiniGridView, StateAbstraction
from causaltraj.states.catalogue import is_auto, load_abstraction
from causaltraj.states.features import is_image
from causaltraj.states.rules import Rules
from causaltraj.tasks.quirks import mission_varies
from causaltraj.tasks.recognition import is_minigrid

# `plain_abstraction` cuts continuous observations into about this many cells, which a few
# thousand episodes can fill.
TARGET_CELLS = 1500
MAX_AUTO_BINS = 16


def choose_abstraction(given: Any, env: Any, has_policy: bool) -> StateAbstraction:
    """Rules are learned by playing the policy, so where there is none `auto` does without."""
    space = env.observation_space
    if is_auto(given):
        is_rich = (has_images(space) or _continuous_size(space)) and not _has_view(space)
        is_rich = is_rich or _has_float_lists(space)
        given = "rules" if is_rich and has_policy else plain_abstraction(space)
        if _has_view(space) and (
            _sees_more_than_view(space) or (has_policy and mission_varies(env))
        ):
            given = "minigrid-mission"
    abstraction = load_abstraction(given)
    if isinstance(abstraction, Rules) and not (has_policy or abstraction.is_fitted):
        raise InputError(
            "Rules are learned by playing the policy. Use collect, or record with "
            "design step and then convert with abstraction rules."
        )
    if isinstance(abstraction, MiniGridView) and not _has_view(space):
        raise InputError(f"{given} needs observations with an image and a direction. Try auto.")
    if isinstance(abstraction, MiniGridPose) and not is_minigrid(env):
        raise InputError("minigrid-pose needs a MiniGrid environment. Try auto.")
    if isinstance(abstraction, Bins) and not _continuous_size(space):
        raise InputError(f"{given} needs observations with continuous numbers. Try exact.")
    return abstraction


def has_images(space: Any) -> bool:
    return any(isinstance(part, spaces.Box) and is_image(part.shape) for part in _parts(space))


def has_floats(space: Any) -> bool:
    return _continuous_size(space) > 0


def _has_float_lists(space: Any) -> bool:
    """Floats whose number may change from step to step."""
    inner = (
        getattr(part, name, None)
        for part in _parts(space)
        for name in ("feature_space", "node_space")
    )
    return any(map(has_floats, inner))


def _sees_more_than_view(space: Any) -> bool:
    """Can a MiniGrid observation differ where its image and direction do not?"""
    mission = space.spaces.get("mission")
    is_constant = type(mission).__name__ == "MissionSpace" and not mission.ordered_placeholders
    return bool(set(space.spaces) - {"image", "direction", "mission" * is_constant})


def _parts(space: Any) -> list[Any]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [space]
    inner = space.spaces.values() if isinstance(space, spaces.Dict) else space.spaces
    return [part for member in inner for part in _parts(member)]


def _has_view(space: Any) -> bool:
    return isinstance(space, spaces.Dict) and {"image", "direction"} <= set(space.spaces)


def _continuous_size(space: Any) -> int:
    boxes = (part.low for part in _parts(space) if isinstance(part, spaces.Box))
    return sum(low.size for low in boxes if low.dtype.kind == "f")


def plain_abstraction(space: Any) -> str:
    """The choice that needs no policy."""
    if _has_view(space):
        return "minigrid-view"
    size = _continuous_size(space)
    if not size:
        return "exact"
    return f"bins:{np.clip(round(TARGET_CELLS ** (1 / size)), 2, MAX_AUTO_BINS)}"
