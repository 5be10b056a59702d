"""Gradient-boosted trees, by LightGBM."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array

LEAVES_IN_ROWS, MIN_ROWS = 200, 10
TREES: dict[str, Any] = {
    **{"num_iterations": 40, "num_leaves": 15, "min_data_in_leaf": 200, "max_bin": 63},
    **{"num_threads": 1, "deterministic": True, "force_row_wise": True, "verbose": -1},
}


def boosted_model(
    inputs: Array, target: Array, weight: Array | None = None
) -> Callable[[Array], Array]:
    """A regression. Its leaves are smaller where the rows are few."""
    lightgbm = import_lightgbm()
    least = int(np.clip(len(inputs) // LEAVES_IN_ROWS, MIN_ROWS, TREES["min_data_in_leaf"]))
    model = lightgbm.train(
        TREES | {"min_data_in_leaf": least}, lightgbm.Dataset(inputs, target, weight=weight)
    )
    return partial(model.predict, num_threads=1)


def boosted_fit(inputs: Array, target: Array, weight: Array | None = None) -> Array:
    """The fitted values of a regression."""
    lightgbm = import_lightgbm()
    model = lightgbm.train(TREES, lightgbm.Dataset(inputs, target, weight=weight))
    return model.predict(inputs, num_threads=1)


def import_lightgbm() -> ModuleType:
    try:
        import lightgbm
    except OSError as error:
        raise InputError(
            "Gates and rules need LightGBM, which cannot load its OpenMP library. On a Mac, run: "
            f"brew install libomp. On Debian or Ubuntu: apt-get install libgomp1. ({error})"
        ) from error
    return lightgbm
