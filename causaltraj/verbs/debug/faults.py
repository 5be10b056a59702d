"""The result of `debug`."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from causaltraj.deploy.stored_patches import REFERENCE, StoredPatches
from causaltraj.stats.performance import Performance

# Of the note that gives the returns.
OUTCOME_OPENINGS = PATCHED, NONE_CONFIRMED = "With the confirmed patches", "No fault was confirmed."


@dataclass(frozen=True, eq=False, repr=False)
class Faults(StoredPatches):
    """Every patch that was tried, the confirmed ones first. Only those are faults.

    A row's gain is on top of the confirmed patches with a lower `patch` number. Rows that share
    that number help only together, and were tested as one.
    """

    @property
    def return_before(self) -> float:
        """The policy's mean return, on episodes that played no part in any choice."""
        return self.search.return_before

    @property
    def return_after(self) -> float:
        """That of the policy with the confirmed patches, on the same episodes."""
        return self.search.return_after

    @property
    def missable(self) -> float:
        """About the largest cost in mean return that a fault could have and fail the tests."""
        return self.search.missable

    def before_and_after(self) -> tuple[Performance, Performance]:
        search = self.search
        if search.before.episodes:
            return search.before, search.after
        returns = search.return_before, search.return_after  # all that release bc27a6e stored
        before, after = (Performance(value, episodes=search.episodes) for value in returns)
        return before, after

    def action_name(self, action: Any) -> str:
        if pd.isna(action) or action == "":
            return "its own action"
        if action == REFERENCE:
            return "the reference policy's action"
        name = self.search.action_names.get(str(action))
        return f"“{name}”" if name else f"action {action}"

    def __repr__(self) -> str:
        counts = f"{len(self.confirmed_rows):,} confirmed of {len(self._table):,} tried"
        returns = f"{self.return_before:.4g} before, {self.return_after:.4g} after"
        return f"Faults({counts}; return {returns})"
