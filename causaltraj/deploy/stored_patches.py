"""A table of faults, as far as a deployed policy reads it. Its rows are the patches."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from hashlib import sha256
from typing import Any, ClassVar, Self

import msgspec
import pandas as pd

from causaltraj.core.errors import InputError
from causaltraj.core.results import Result
from causaltraj.deploy.patches import Patch
from causaltraj.models.rules import Condition, Rule
from causaltraj.policies.actions import ActionSpace
from causaltraj.stats.performance import Performance

REFERENCE = "reference"
EDITED = (
    "The confirmed rows were edited after the search. The gains and returns were measured before "
    "that, and do not describe the patches as they now stand."
)


@dataclass(frozen=True)
class FaultSearch:
    """What a search found besides its table, as plain data."""

    rules: Mapping[str, tuple[Condition, ...]] = field(default_factory=dict)  # by their words
    source: str | None = None  # of the features, if the patches are rules
    action_names: Mapping[str, str] = field(default_factory=dict)
    return_before: float = math.nan
    return_after: float = math.nan
    gain_interval: Sequence[float] = (math.nan, math.nan)
    episodes: int = 0  # behind those returns
    missable: float = math.nan
    before: Performance = field(default_factory=Performance)  # on those episodes
    after: Performance = field(default_factory=Performance)
    measured: str | None = None  # the digest of the patches that gave `return_after`

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Self:
        if "rules" not in data:  # Release bc27a6e stored whole patches beside the table.
            patches = (patch for fix in data["fixes"] for patch in fix)
            rules = {state: bounds for state, _, _, bounds in patches if bounds is not None}
            data = {**data, "rules": rules}
        return msgspec.convert(data, cls)


@dataclass(frozen=True, eq=False, repr=False)
class StoredPatches(Result):
    search: FaultSearch = field(default_factory=FaultSearch)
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
    _IS_LIST: ClassVar[bool] = True
    _NEEDS_ACTIONS: ClassVar[bool] = True
    _WHAT: ClassVar[str] = "Faults"

    def _attached(self) -> dict[str, Any]:
        return {"search": asdict(self.search)}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_code": {}}

    @property
    def confirmed_rows(self) -> pd.DataFrame:
        return self._table[self._table["confirmed"]]

    def confirmed_patches(self) -> list[Patch]:
        """In the order of applying them."""
        rows = self.confirmed_rows.sort_values("patch", kind="stable")
        return list(map(self._patch, rows.itertuples()))

    def _as_edited(self) -> Self:
        self.confirmed_patches()  # This refuses a row that makes no patch.
        if self.search.measured in (None, patches_digest(self._table)):
            return self
        origin = self.provenance
        return replace(self, provenance=origin.of_result(origin.options, [EDITED, *self.notes]))

    def _patch(self, row: Any) -> Patch:
        rule = None
        if self.search.source is not None:
            if row.state not in self.search.rules:
                raise InputError(
                    f"The column 'state' holds {row.state!r}, which is no rule that the search "
                    "tried. A rule's words cannot be edited. Restore them, or delete the row."
                )
            rule = Rule(self.search.rules[row.state])
        own = None if _cell_text(row.policy_action) == "" else self._action(row, "policy_action")
        is_reference = _cell_text(row.better_action) == REFERENCE
        better = None if is_reference else self._action(row, "better_action")
        return Patch(row.state, own, better, rule)

    def _action(self, row: Any, column: str) -> int:
        """From its number or its name."""
        space = ActionSpace(**(self.provenance.action_space or {}))
        text = _cell_text(getattr(row, column))
        number = {name: n for n, name in self.search.action_names.items()}.get(text, text)
        is_number = re.fullmatch(r"-?\d{1,19}", number)
        if space.is_discrete and is_number and space.low[0] <= int(number) <= space.high[0]:
            return int(number)
        raise InputError(
            f"The column {column!r} holds {text!r} for the state {row.state!r}, which is not an "
            f"action of {space}."
        )


def patches_digest(table: pd.DataFrame) -> str:
    rows = table[table["confirmed"]][["patch", "state", "policy_action", "better_action"]]
    cells = sorted([_cell_text(cell) for cell in row] for row in rows.itertuples(index=False))
    return sha256(json.dumps(cells).encode()).hexdigest()[:16]


def _cell_text(cell: Any) -> str:
    return "" if pd.isna(cell) else str(cell)
