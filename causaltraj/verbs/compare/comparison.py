"""The result of `compare`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import pandas as pd

from causaltraj.pages.results import Result, View, refuse_other_rows
from causaltraj.verbs.compare import view

METHOD_COLUMNS = {
    **dict.fromkeys(("kind", "summary", "method", "other"), str),
    "n": int,
    **dict.fromkeys(("mean", "std_error", "iqm", "iqm_low", "iqm_high", "difference"), float),
    **dict.fromkeys(("ci_low", "ci_high", "p_value", "p_holm", "prob_improvement"), float),
    "unmeasured": float,
}
ESTIMATOR_COLUMNS = {
    **dict.fromkeys(("kind", "estimator", "other", "state"), str),
    "n": int,
    **dict.fromkeys(("difference", "std_error", "ci_low", "ci_high", "p_value", "q_value"), float),
    **dict.fromkeys(("rank_correlation", "top_k_overlap"), float),
}
LOG_COLUMNS = {
    **dict.fromkeys(("kind", "state"), str),
    "n": int,
    **dict.fromkeys(
        ("effect_a", "effect_b", "difference", "std_error", "ci_low", "ci_high"), float
    ),
    **dict.fromkeys(("p_value", "q_value", "visits_a", "visits_b", "visits_change"), float),
    **dict.fromkeys(("action_a", "action_b"), str),
    "action_change": float,
    "change": str,
}


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """Tests between ranking methods, estimators or two logs. The column `kind` tells rows apart.

    For methods the kinds are `method` and `pair`; for the others, `overall` and `state`. Two logs
    have a `return` row first, with their mean returns as `effect_a` and `effect_b`.
    """

    _VIEW: ClassVar[View] = view
    _COLUMNS: ClassVar[Mapping[str, type]] = METHOD_COLUMNS | ESTIMATOR_COLUMNS | LOG_COLUMNS
    _NEEDED: ClassVar[tuple[str, ...]] = ("kind", "difference", "p_value")

    @classmethod
    def _checked(cls, table: pd.DataFrame) -> pd.DataFrame:
        refuse_other_rows(table, "kind", ("method", "pair", "overall", "state", "return"))
        return table

    def select(self, kind: str) -> pd.DataFrame:
        """The rows of one `kind`, without the columns that they leave empty."""
        rows = self._table[self._table["kind"] == kind].drop(columns="kind")
        return rows.loc[:, ~(rows.isna() | rows.eq("")).all()].reset_index(drop=True)

    @property
    def is_of_logs(self) -> bool:
        return "effect_a" in self._table

    def __repr__(self) -> str:
        counts = self._table["kind"].value_counts(sort=False)
        return f"Comparison({', '.join(f'{n:,} {kind} rows' for kind, n in counts.items())})"
