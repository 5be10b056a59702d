"""Trying an environment out before any episode counts."""

import inspect
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from causaltraj.core.errors import InputError

OLD_API = (
    "It has the old Gym API. In Gymnasium's, reset(seed=, options=) returns (observation, info), "
    "and step returns five values. Port it, or wrap it in Shimmy's GymV21CompatibilityV0."
)


@contextmanager
def own_global_noise() -> Iterator[None]:
    """Leave the user's global generators as they were."""
    saved = np.random.get_state(), random.getstate()  # noqa: NPY002
    try:
        yield
    finally:
        np.random.set_state(saved[0])  # noqa: NPY002
        random.setstate(saved[1])


def seeds_globally(env: Any, seed: int) -> bool:
    """Does a reset seed a global generator?"""
    draws = []
    with own_global_noise():
        for start in (1, 2):
            np.random.seed(start)  # noqa: NPY002
            random.seed(start)
            try:
                env.reset(seed=seed)
            except Exception:  # The first episode will say what is wrong, and where.
                return False
            draws.append((np.random.random(), random.random()))  # noqa: NPY002
    return any(first == second for first, second in zip(*draws, strict=True))


def refuse_old_api(env: Any, seed: int, *, stepping: bool) -> None:
    """A wrapper may bring an old environment up to date, so it is judged from the outside in."""
    with own_global_noise():
        is_old = _has_old_api(env, seed, stepping)
        if is_old is None and env is not env.unwrapped:
            is_old = _has_old_api(env.unwrapped, seed, stepping)
    if is_old:
        raise InputError(f"Cannot play the environment {type(env.unwrapped).__name__}. {OLD_API}")


def _has_old_api(env: Any, seed: int, stepping: bool) -> bool | None:
    """None if it raised, and so did not show."""
    with suppress(Exception):
        try:
            inspect.signature(env.reset).bind(seed=seed)
        except TypeError:
            return True
        start = env.reset(seed=seed)
        if not (
            isinstance(start, tuple | list)
            and len(start) == 2
            and isinstance(start[1], Mapping | None)
        ):
            return True
        return stepping and len(env.step(env.action_space.sample())) == 4
    return None
