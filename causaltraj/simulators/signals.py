"""Rewards, flags and observations in whatever form environments return them."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.logs.observations import leaves
from causaltraj.states.choice import has_floats

IS_NEXT_START = "_is_next_start"  # in a last info, where the observation may be a new episode's


def as_number(value: Any, what: str = "reward") -> float:
    """From a number, or an array, tensor or list that holds one."""
    try:
        return float(np.asarray(value, dtype=float).item())
    except (TypeError, ValueError):
        raise InputError(
            f"The environment gave the {what} {str(value)[:60]}, which is not one number. Reduce "
            "it to one in a wrapper."
        ) from None


def reward_error(reward: Any) -> str:
    return f"The environment gave the reward {reward}, which is not finite. Rewards must be finite"


def as_flag(value: Any) -> bool:
    return value is not None and bool(as_number(value, "flag"))


def last_info(info: Any) -> Mapping[str, Any]:
    """Of an episode's last step. An environment that has reset itself keeps it apart."""
    final = (info or {}).get("final_info")
    return final if isinstance(final, Mapping) else info or {}


def nan_test(space: Any) -> Callable[[Any], bool] | None:
    """The quickest test for NaN in this space's observations; None if they hold no floats."""
    if not has_floats(space):
        return None
    if len(space.shape or ()) == 1 and space.shape[0] <= 64:
        return _short_vector_has_nan
    return _has_nan


def _short_vector_has_nan(observation: Any) -> bool:
    try:
        return math.isnan(sum(observation.tolist())) and _has_nan(observation)
    except (AttributeError, TypeError):  # It is not the array that its space promises.
        return _has_nan(observation)


def _has_nan(observation: Any) -> bool:
    arrays = (np.asarray(leaf) for _, leaf in leaves(observation))
    return any(array.dtype.kind == "f" and np.isnan(array).any() for array in arrays)


def nan_warning(where: str) -> str:
    return (
        f"The environment gave an observation that holds NaN, first seen in {where}. The policy's "
        "action and the state mean little there. If NaN stands for a missing reading, replace it "
        "in a wrapper."
    )
