"""Trying an environment out before any episode counts."""

import inspect
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.simulators.signals import OLD_API as OLD_API
from causaltraj.simulators.signals import RESET, STEP, values_of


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
    """And any other than Gymnasium's. A wrapper may mend one, so the outside is judged first."""
    with own_global_noise():
        for layer in (env, env.unwrapped)[: 1 + (env is not env.unwrapped)]:
            try:
                results = _first_results(layer, seed, stepping)
            except Exception:  # It did not show.
                continue
            if not results:
                name = type(env.unwrapped).__name__
                raise InputError(f"Cannot play the environment {name}. {OLD_API}")
            for result, method, names in zip(
                results, ("reset", "step"), (RESET, STEP), strict=False
            ):
                values_of(method, result, names)
            return


def _first_results(env: Any, seed: int, stepping: bool) -> list[Any]:
    """Of a reset and a step. Empty if it takes no seed, or gives a bare observation."""
    try:
        inspect.signature(env.reset).bind(seed=seed)
    except TypeError:
        return []
    start = env.reset(seed=seed)
    if not (
        isinstance(start, tuple | list) and any(isinstance(v, Mapping | None) for v in start[1:])
    ):
        return []
    return [start, env.step(env.action_space.sample())] if stepping else [start]
