"""The result of `rank`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import pandas as pd

from causaltraj.core.errors import InputError
from causaltraj.core.provenance import Provenance
from causaltraj.effects.fit import Diagnostic
from causaltraj.pages.results import Result, View
from causaltraj.ranking import view


@dataclass(frozen=True, eq=False, repr=False)
class Ranking(Result):
    """States from the most important to the least."""

    _stability: Callable[[], Diagnostic] | None = None
    _checks: tuple[Diagnostic, ...] = ()

    _VIEW: ClassVar[View] = view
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
        return (self._stability(), *self._checks) if self._stability else ()

    @classmethod
    def _checked(cls, table: pd.DataFrame) -> pd.DataFrame:
        for state in table["state"][table["state"].duplicated()].head(1):
            raise InputError(f"The ranking lists the state {state!r} twice. Keep one row.")
        table = table.assign(score=table.get("score", np.nan), method=table.get("method", "custom"))
        return table.sort_values("rank", kind="stable", ignore_index=True)

    def _refuse_clashing_keys(self, log: Provenance) -> None:
        if self.provenance.keys_clash_with(log):
            raise InputError(
                f"The ranking {self.method!r} was made under other bin edges or another fitted "
                f"abstraction than this log's ({self.provenance.abstraction} against "
                f"{log.abstraction}), so the same key names another state. Rank this log itself."
            )

    def __repr__(self) -> str:
        return f"Ranking({self.method}, {len(self._table):,} states)"
