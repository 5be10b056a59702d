"""The result of `debug`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Self

import pandas as pd

from causaltraj.core.results import Result
from causaltraj.states.patches import Patch

REFERENCE = "reference"


@dataclass(frozen=True)
class FaultSearch:
    """What a search found besides its table, as plain data."""

    fixes: Sequence[
        Sequence[Patch]
    ] = ()  # by the table's `patch`, from 1, in the order of applying
    source: str | None = None  # of the features, if the patches are rules
    action_names: Mapping[str, str] = field(default_factory=dict)
    return_before: float = math.nan
    return_after: float = math.nan
    gain_interval: Sequence[float] = (math.nan, math.nan)
    episodes: int = 0  # behind those returns
    missable: float = math.nan

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Self:
        return cls(**{**data, "fixes": [tuple(map(Patch.from_data, f)) for f in data["fixes"]]})


@dataclass(frozen=True, eq=False, repr=False)
class Faults(Result):
    """Every patch that was tried, the confirmed ones first. Only those are faults.

    A row's gain is on top of the confirmed patches with a lower `patch` number. Rows that share
    that number help only together, and were tested as one.
    """

    _search: FaultSearch = field(default_factory=FaultSearch)
    # For `PatchedPolicy`, in the process that made the search.
    _code: Mapping[str, Any] = field(default_factory=dict)

    _COLUMNS: ClassVar[Mapping[str, type]] = {
        "state": str,
        **dict.fromkeys(("policy_action", "better_action"), object),
        **dict.fromkeys(("gain", "ci_low", "ci_high", "q_value"), float),
        "confirmed": bool,
        "episode_seed": object,
        "stage": str,
        **dict.fromkeys(("episodes", "patch"), int),
    }
    _NEEDED: ClassVar[tuple[str, ...]] = (*_COLUMNS, "search")
    _ATTACHED: ClassVar[Mapping[str, Callable[[Any], Any]]] = {"search": FaultSearch.from_data}
    _MAY_BE_EMPTY: ClassVar[bool] = True

    def _attached(self) -> dict[str, Any]:
        return {"search": asdict(self._search)}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_code": {}}

    @property
    def return_before(self) -> float:
        """The policy's mean return, on episodes that played no part in any choice."""
        return self._search.return_before

    @property
    def return_after(self) -> float:
        """That of the policy with the confirmed patches, on the same episodes."""
        return self._search.return_after

    @property
    def missable(self) -> float:
        """About the largest cost in mean return that a fault could have and fail the tests."""
        return self._search.missable

    @property
    def _confirmed(self) -> pd.DataFrame:
        return self._table[self._table["confirmed"]]

    def _action_name(self, action: Any) -> str:
        if pd.isna(action) or action == "":
            return "its own action"
        if action == REFERENCE:
            return "the reference policy's action"
        name = self._search.action_names.get(str(action))
        return f"“{name}”" if name else f"action {action}"

    def __repr__(self) -> str:
        counts = f"{len(self._confirmed):,} confirmed of {len(self._table):,} tried"
        returns = f"{self.return_before:.4g} before, {self.return_after:.4g} after"
        return f"Faults({counts}; return {returns})"
