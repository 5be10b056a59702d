"""Rewards, flags and observations in whatever form environments return them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from causaltraj.core.batches import as_array
from causaltraj.core.errors import InputError
from causaltraj.core.moments import Observations
from causaltraj.logs.observations import leaves

SMALL_ARRAY = 1000
IS_NEXT_START = "_is_next_start"  # in a last info, where the observation may be a new episode's
RESET, STEP = ("observation", "info"), ("observation", "reward", "terminated", "truncated", "info")
OLD_API = (
    "It has the old Gym API. In Gymnasium's, reset(seed=, options=) returns (observation, info), "
    "and step returns five values. Port it, or wrap it in Shimmy's GymV21CompatibilityV0."
)


def wrong_values(method: str, found: str, names: Sequence[str]) -> InputError:
    return InputError(
        f"The environment's {method} returned {found}, and must return ({', '.join(names)}). "
        "Return just those, in a wrapper directly around it, and put any other value, such as a "
        "cost, in the info."
    )


def values_of(method: str, result: Any, names: Sequence[str]) -> Sequence[Any]:
    """What `reset` or `step` returned, if it has a value for each name."""
    if not isinstance(result, tuple | list):
        raise wrong_values(method, f"one {type(result).__name__}", names)
    if names is STEP and len(result) == len(STEP) - 1:
        raise InputError(f"The environment's step returned four values. {OLD_API}")
    if len(result) != len(names):
        raise wrong_values(method, f"{len(result)} values", names)
    return result


def as_info(info: Any) -> Mapping[str, Any]:
    if isinstance(info, Mapping):
        return info
    if info is None or (isinstance(info, list | tuple | str) and not info):
        return {}
    raise InputError(
        f"The environment gave the info {str(info)[:60]}, which is no dict. Return a dict."
    )


def as_infos(infos: Any, count: int) -> Any:
    """A dict of batches, or a dict for each of so many lanes."""
    is_listed = isinstance(infos, list | tuple | np.ndarray) and len(infos) == count
    return list(map(as_info, infos)) if is_listed else as_info(infos)


def as_number(value: Any, what: str = "reward") -> float:
    """From a number, or an array, tensor or list that holds one."""
    try:
        return float(as_array(value, float).item())
    except (TypeError, ValueError):
        raise InputError(
            f"The environment gave the {what} {str(value)[:60]}, which is not one number. Reduce "
            "it to one in a wrapper."
        ) from None


def reward_error(reward: Any) -> str:
    return f"The environment gave the reward {reward}, which is not finite. Rewards must be finite"


def as_flag(value: Any) -> bool:
    if type(value) in (bool, np.bool_):
        return bool(value)
    return value is not None and bool(as_number(value, "flag"))


def last_info(info: Any) -> Mapping[str, Any]:
    """Of an episode's last step. An environment that has reset itself keeps it apart."""
    final = (info or {}).get("final_info")
    return final if isinstance(final, Mapping) else info or {}


def nan_row(seen: Observations) -> int | None:
    """The first whose observation holds NaN."""
    first = seen.rows[0] if seen.whole is None else None
    if isinstance(first, int):
        return None
    try:
        if type(first) is np.ndarray and first.size <= SMALL_ARRAY:
            is_suspect = _has_nan(seen.arrays)
        else:
            is_suspect = _has_nan(seen.whole) if first is None else any(map(_has_nan, seen))
    except ValueError:  # Their sizes differ.
        is_suspect = True
    return (
        next((row for row, one in enumerate(seen) if _has_nan(one)), None) if is_suspect else None
    )


def _has_nan(observation: Any) -> bool:
    if type(observation) is np.ndarray:
        return observation.dtype.kind == "f" and bool(np.count_nonzero(np.isnan(observation)))
    return any(_has_nan(np.asarray(leaf)) for _, leaf in leaves(observation))


def nan_warning(where: str) -> str:
    return (
        f"The environment gave an observation that holds NaN, first seen in {where}. The policy's "
        "action and the state mean little there. If NaN stands for a missing reading, replace it "
        "in a wrapper."
    )
