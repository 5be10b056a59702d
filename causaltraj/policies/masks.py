"""Finding the mask of legal actions: in the info, by `action_masks()`, or in the observation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from causaltraj.core.types import Array

MASK_KEYS = ("action_mask", "action_masks")


def env_mask(env: Any) -> Any:
    """The method's answer, as sb3-contrib would get it. None if no layer has that method."""
    try:
        method = env.get_wrapper_attr("action_masks")
    except AttributeError:
        return None
    return np.array(method())


def observed_mask(observation: Any) -> Any:
    parts = observation if isinstance(observation, Mapping) else {}
    return next((parts[key] for key in MASK_KEYS if key in parts), None)


def with_mask(info: Mapping[str, Any], env: Any, observation: Any) -> Any:
    """The info, with an `action_mask` if there is one to be had."""
    if "action_mask" in info:
        return info
    mask = env_mask(env)
    mask = observed_mask(observation) if mask is None else mask
    return info if mask is None else {**info, "action_mask": mask}


def stacked_masks(masks: Sequence[Any]) -> Array | None:
    """[lanes, flags], with the parts of a MultiDiscrete action one after another."""
    if any(mask is None for mask in masks):
        return None
    flat = [np.hstack(mask) if isinstance(mask, tuple) else mask for mask in masks]
    return np.array(flat, bool).reshape(len(masks), -1)
