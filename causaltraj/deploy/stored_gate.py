"""A gate and its curve, as far as a deployed policy reads them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, ClassVar

import msgspec
import numpy as np
import pandas as pd

from causaltraj.core.errors import InputError
from causaltraj.pages.results import Result, refuse_other_rows
from causaltraj.states.gate_models import (
    FeatureReader,
    GateModel,
    KeyReader,
    NetworkGate,
    TableGate,
    gate_from_data,
)
from causaltraj.stats.performance import BOUNDS_AND_FAILURES, Performance

GATE = "gate"
RANDOM = "random"
SPREAD = "spread"
TARGET = 0.9
SAFE = "safe_recovered"  # less its standard error


@dataclass(frozen=True)
class Chosen:
    """The policy, and the one that is regularized to keep 90%, on episodes that chose nothing."""

    before: Performance = field(default_factory=Performance)
    after: Performance = field(default_factory=Performance)
    steps_fraction: float = math.nan


@dataclass(frozen=True, eq=False, repr=False)
class StoredGate(Result):
    _model: GateModel = field(default_factory=lambda: TableGate({}, 0.0))
    chosen: Chosen = field(default_factory=Chosen)
    # For `score`, in the process that learned the gate.
    _code: Mapping[str, Any] = field(default_factory=dict)

    _COLUMNS: ClassVar[Mapping[str, type]] = {
        "method": str,
        **dict.fromkeys(("steps_fraction", "policy_steps", "mean_return", "recovered"), float),
        **dict.fromkeys(("ci_low", "ci_high", "setting"), float),
    }
    _NEEDED: ClassVar[tuple[str, ...]] = (*_COLUMNS, "model")
    # Files of format 2 lack these.
    _COLUMNS = {
        **_COLUMNS,
        "episodes": int,
        SAFE: float,
        **dict.fromkeys(BOUNDS_AND_FAILURES, float),
    }
    _ATTACHED: ClassVar[Mapping[str, Callable[[Any], Any]]] = {
        "model": gate_from_data,
        "chosen": partial(msgspec.convert, type=Chosen),
    }

    _WHAT: ClassVar[str] = "Gate"
    _NEEDS_ACTIONS: ClassVar[bool] = True

    def _attached(self) -> dict[str, Any]:
        return {"model": self._model.to_data(), "chosen": asdict(self.chosen)}

    @classmethod
    def _checked(cls, table: pd.DataFrame) -> pd.DataFrame:
        refuse_other_rows(table, "method", (GATE, RANDOM, SPREAD))
        if table[["steps_fraction", "setting"]].isna().any(axis=None):
            raise InputError("A point of the gate's curve has no steps_fraction or setting.")
        if "episodes" in table and (table["episodes"] < 1).any():
            raise InputError(
                "A point of the gate's curve has fewer than 1 in the column 'episodes'."
            )
        if not {0, 1} <= set(table["setting"][table["method"] == GATE]):
            raise InputError(
                "The gate's curve lacks an end: a row of the method gate with the setting 0 or 1. "
                "Use the file as it was saved."
            )
        return table

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_code": {}}

    def _reader(self, features: Any, abstraction: Any) -> FeatureReader | KeyReader:
        from causaltraj.deploy.mixed_policy import recorded_reader

        source = self._model.source if isinstance(self._model, NetworkGate) else None
        return recorded_reader(self.provenance, source, features, abstraction)


def setting_for(curve: pd.DataFrame, column: str, target: float) -> float:
    """The least setting at which the column, made monotone, reaches the target."""
    from scipy import optimize

    curve = curve.sort_values("setting")
    if curve[column].isna().any():
        return math.nan
    settings = curve["setting"].to_numpy()
    values = curve[column].to_numpy()
    if target <= values[0] or target >= 1:
        return float(target >= 1)
    # The ends are 0 and 1 by definition, and so are not averaged with their noisy neighbours.
    weights = curve["episodes"].to_numpy(float)[1:-1] if "episodes" in curve else None
    inner = optimize.isotonic_regression(values[1:-1], weights=weights).x
    values = np.r_[values[0], inner, values[-1]]
    above = int(np.argmax(values >= target))
    return float(np.interp(target, values[above - 1 : above + 1], settings[above - 1 : above + 1]))
