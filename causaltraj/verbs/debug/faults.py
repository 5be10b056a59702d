"""The result of `debug`."""

from dataclasses import dataclass
from typing import ClassVar

from causaltraj.core.files import output_path, write_atomically
from causaltraj.core.text import number
from causaltraj.core.types import AnyPath
from causaltraj.deploy.exports.patch_source import patch_source
from causaltraj.deploy.stored_patches import StoredPatches
from causaltraj.pages.results import View
from causaltraj.stats.performance import Performance
from causaltraj.verbs.debug import view


@dataclass(frozen=True, eq=False, repr=False)
class Faults(StoredPatches):
    """The edits that were tried, the confirmed ones first. Only those are faults.

    A row's gain is on top of the confirmed patches with a lower `patch` number. Rows that share
    that number were tested as one. `gain_alone` is that of the row's edit with no other.
    """

    _VIEW: ClassVar[View] = view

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
        """The most that another action in one state could gain. Infinite unless all were tried."""
        return self.search.missable

    def before_and_after(self) -> tuple[Performance, Performance]:
        search = self.search
        if search.before.episodes:
            return search.before, search.after
        returns = search.return_before, search.return_after  # all that format 2 has
        before, after = (Performance(value, episodes=search.episodes) for value in returns)
        return before, after

    def export(self, out: AnyPath, *, trade_offs: bool = False) -> None:
        """Write the confirmed edits to `out`, a .py file that needs only NumPy.

        Its function `patch(policy)` gives the mended policy. `trade_offs` is as in `PatchedPolicy`.
        """
        path = output_path(out, [".py"])
        write_atomically(path, patch_source(self, trade_offs).encode())

    def __repr__(self) -> str:
        tried = self.search.tried or len(self._table)
        counts = f"{len(self.confirmed_rows):,} confirmed of {tried:,} tried"
        returns = f"{number(self.return_before)} before, {number(self.return_after)} after"
        return f"Faults({counts}; return {returns})"
