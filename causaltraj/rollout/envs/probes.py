"""Trying an environment out before any episode counts."""

import random
from typing import Any

import numpy as np


def seeds_globally(env: Any) -> bool:
    """Does a reset seed a global generator? The user's own generators are left as they were."""
    saved = np.random.get_state(), random.getstate()  # noqa: NPY002
    draws = []
    try:
        for start in (1, 2):
            np.random.seed(start)  # noqa: NPY002
            random.seed(start)
            env.reset(seed=0)
            draws.append((np.random.random(), random.random()))  # noqa: NPY002
    except Exception:  # The first episode will say what is wrong, and where.
        return False
    finally:
        np.random.set_state(saved[0])  # noqa: NPY002
        random.setstate(saved[1])
    return any(first == second for first, second in zip(*draws, strict=True))
