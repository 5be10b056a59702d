"""Trying an environment out before any episode counts."""

import inspect
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.simulators.signals import OLD_API as OLD_API
from causaltraj.simulators.signals import RESET, STEP, values_of


class GlobalNoise(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    seed: Callable[[int], Any]

    @property
    def mark(self) -> bytes:
        """It changes when a number is drawn."""
        state = self.get_state()
        return pickle.dumps(state.numpy() if hasattr(state, "numpy") else state)


def global_generators() -> dict[str, GlobalNoise]:
    """By library."""
    found = {
        "numpy": GlobalNoise(np.random.get_state, np.random.set_state, np.random.seed),
        "random": GlobalNoise(random.getstate, random.setstate, random.seed),
    }
    if own := getattr(sys.modules.get("torch"), "default_generator", None):
        found["torch"] = GlobalNoise(own.get_state, own.set_state, own.manual_seed)
    return found


@contextmanager
def own_global_noise() -> Iterator[None]:
    """Leave the user's global generators as they were."""
    saved = [(own, own.get_state()) for own in global_generators().values()]
    try:
        yield
    finally:
        for own, state in saved:
            own.set_state(state)


def seeds_globally(env: Any, seed: int) -> tuple[str, ...]:
    """The libraries whose global generator a reset seeds."""
    generators = global_generators()
    marks = []
    with own_global_noise():
        for start in (1, 2):
            for own in generators.values():
                own.seed(start)
            try:
                env.reset(seed=seed)
            except Exception:  # The first episode will say what is wrong, and where.
                return ()
            marks.append([own.mark for own in generators.values()])
    return tuple(name for name, a, b in zip(generators, *marks, strict=True) if a == b)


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
