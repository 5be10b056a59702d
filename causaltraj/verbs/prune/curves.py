"""The result of `prune`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from causaltraj.pages.results import Result, View
from causaltraj.stats.performance import BOUNDS_AND_FAILURES, Performance
from causaltraj.verbs.prune import view
from causaltraj.verbs.prune.summaries import ORIGINAL_COLUMNS, summarize, whole_and_pruned

SHAPE = ["states_fraction", "steps_fraction", "recovered"]
FIGURES = ("states_fraction", "steps_fraction", "mean_return", "recovered", "ci_low", "ci_high")


@dataclass(frozen=True, eq=False, repr=False)
class Curves(Result):
    """Per method, the reward recovered as more states get the policy back."""

    _VIEW: ClassVar[View] = view
    _COLUMNS: ClassVar[Mapping[str, type]] = {
        "run": str,
        "method": str,
        **dict.fromkeys((*FIGURES, "original_return", "default_return", "level"), float),
        "states_kept": int,
        "log_id": str,
        "seed": str,
        **dict.fromkeys(("returns", "original_returns", "steps_area_shifts"), list),
        "example": str,
        **dict.fromkeys((*BOUNDS_AND_FAILURES, *ORIGINAL_COLUMNS), float),
        **dict.fromkeys(("policy_steps", "original_steps"), float),
    }
    _NEEDED: ClassVar[tuple[str, ...]] = ("run", "method", *SHAPE)

    def summary(self) -> pd.DataFrame:
        """Per run and method: the areas, and the shares of states and steps that 50% and 90% take.

        Those shares belong to the first measured point that gets there, and are NaN if none does.
        `area` is over the share of states, and `steps_area` over the share of steps.
        Then come the return and the failure rate of the pruned policy at 90%, and the whole
        policy's as `original_`, each with its interval.
        """
        curves = (curve for _, curve in self._table.groupby(["run", "method"], sort=False))
        ends = [
            _named(pruned, "mean_return", "") | _named(whole, "original_return", "original_")
            for whole, pruned in map(whole_and_pruned, curves)
        ]
        return summarize(self._table).join(pd.DataFrame(ends))

    def __repr__(self) -> str:
        methods = self._table["method"].nunique()
        runs = self._table["run"].nunique()
        return f"Curves(methods: {methods}, runs: {runs}, points: {len(self._table):,})"


def _named(own: Performance, mean: str, prefix: str) -> dict[str, float]:
    others = {prefix + name: value for name, value in own.bounds_and_failures().items()}
    return {mean: own.mean_return, **others}


def join_runs(parts: Sequence[Curves]) -> Curves:
    """One table, in which curves of the same log and evaluation episodes are the same run.

    A curve that is given twice counts once. Another curve under the same name is numbered.
    """
    runs: dict[Any, str] = {}
    kept: dict[tuple[str, str], pd.DataFrame] = {}
    for part in parts:
        for (run, method), curve in part._table.groupby(["run", "method"], sort=False):
            if {"log_id", "seed", "returns"} <= set(curve):
                row = curve.iloc[0]
                run = runs.setdefault((row["log_id"], row["seed"], len(row["returns"])), run)
            for label in chain([method], (f"{method} ({n})" for n in count(2))):
                other = kept.setdefault((run, label), curve.assign(run=run, method=label))
                if np.array_equal(other[SHAPE], curve[SHAPE], equal_nan=True):
                    break
    notes = (note for part in parts for note in part.notes)
    first = parts[0].provenance
    table = pd.concat(kept.values(), ignore_index=True)
    return Curves(table, first.of_result(first.options, notes))
