"""The result of `interact`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pandas as pd

from causaltraj.effects.interactions.graphs import GRAPH_COLUMNS
from causaltraj.effects.interactions.pairs import CELLS
from causaltraj.pages.results import Result, View
from causaltraj.verbs.interact import view

SHAPLEY_COLUMNS = ["state", "shapley", "ci_low", "ci_high"]


@dataclass(frozen=True, eq=False, repr=False)
class Interactions(Result):
    """Pairs of states whose decisions matter more, or less, together than apart; clearest first.

    `interaction` is the effect of following the policy in `state` when it is followed in `other`,
    less that effect when `other` is mutated.
    """

    _further: Mapping[str, Any] = field(default_factory=dict)  # the rows of the other tables

    _VIEW: ClassVar[View] = view
    _COLUMNS: ClassVar[Mapping[str, type]] = {
        **dict.fromkeys(("state", "other"), str),
        **dict.fromkeys(("interaction", "ci_low", "ci_high", "p_value", "q_value"), float),
        "kind": str,
        "episodes": int,
        **dict.fromkeys(CELLS.values(), float),
        **dict.fromkeys(("fresh_interaction", "fresh_low", "fresh_high", "fresh_q_value"), float),
        "confirmed": bool,
    }
    _NEEDED: ClassVar[tuple[str, ...]] = tuple(_COLUMNS)
    _ATTACHED: ClassVar[Mapping[str, Any]] = {"further": dict[str, list[dict[str, Any]]]}
    _IS_LIST: ClassVar[bool] = True

    @property
    def shapley(self) -> pd.DataFrame | None:
        """Each top state's share of the return that they earn together. It needs the system."""
        rows = self._further.get("shapley")
        return None if rows is None else pd.DataFrame(rows, columns=SHAPLEY_COLUMNS)

    @property
    def graph(self) -> pd.DataFrame | None:
        """The edges between coins, visits and the outcome, if a graph was asked for."""
        rows = self._further.get("graph")
        return None if rows is None else pd.DataFrame(rows, columns=GRAPH_COLUMNS)

    def __repr__(self) -> str:
        kinds = self._table["kind"]
        found = (f"{(kinds == kind).sum():,} {kind}" for kind in ("substitutes", "complements"))
        return f"Interactions({len(kinds):,} pairs: {', '.join(found)})"
