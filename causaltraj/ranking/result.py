"""The result of `rank`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from causaltraj.effects.fit import Diagnostic
from causaltraj.errors import InputError
from causaltraj.logs.results import Result


@dataclass(frozen=True, eq=False, repr=False)
class Ranking(Result):
    """States from the most important to the least."""

    _settings: Mapping[str, Any] = field(default_factory=dict)  # the log's
    _diagnose: Callable[[], tuple[Diagnostic, ...]] = tuple

    _COLUMNS: ClassVar[Mapping[str, type]] = {
        "rank": int,
        "state": str,
        "score": float,
        "method": str,
    }
    _NEEDED: ClassVar[tuple[str, ...]] = ("rank", "state")

    @property
    def method(self) -> str:
        """The method's full name. For `auto`, that of the method it chose."""
        return str(self._table["method"].iloc[0])

    @property
    def states(self) -> list[str]:
        return list(self._table["state"])

    @cached_property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        """Checks with `name`, `passed` and `verdict`. They run on first use."""
        return self._diagnose()

    @classmethod
    def _from_table(cls, table: pd.DataFrame, notes: tuple[str, ...]) -> Self:
        for state in table["state"][table["state"].duplicated()].head(1):
            raise InputError(f"The ranking lists the state {state!r} twice. Keep one row.")
        table = table.assign(score=table.get("score", np.nan), method=table.get("method", "custom"))
        return cls(table.sort_values("rank", kind="stable", ignore_index=True), notes)

    def __repr__(self) -> str:
        return f"Ranking({self.method}, {len(self._table):,} states)"
