"""Patched policies as the players of a paired trial."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from causaltraj.core.moments import Moment
from causaltraj.core.types import Array
from causaltraj.edits.patches import Fix, Patches, PatchTable
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.rollout.choosing import FIRST
from causaltraj.rollout.controllers import Switched
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import System
from causaltraj.trials.guard import Guard
from causaltraj.trials.paired import PairedTrial
from causaltraj.trials.result import TrialResult


class Fixes:
    """The candidates of one trial, each of which is a switch."""

    def __init__(self, fixes: Sequence[Fix], system: System) -> None:
        self.bits = {fix: 1 << index for index, fix in enumerate(dict.fromkeys(fixes))}
        self._system = system

    @cached_property
    def _table(self) -> PatchTable:
        return PatchTable([patches_for(self._system, list(self.bits))])

    def consulted(self, steps: Mapping[str, Array]) -> int:
        """The fixes that may bear on an episode with these steps. An edit of inputs always does."""
        found = self._table.matches(steps["state"], steps["own"], steps.get("mask"), FIRST)
        is_met = iter(np.count_nonzero(found, axis=1))
        met = {bit for fix, bit in self.bits.items() for p in fix if p.edits_input or next(is_met)}
        return sum(met)

    def switches(self, fixes: Sequence[Fix]) -> int:
        return sum(self.bits[fix] for fix in set(fixes))

    def controller(self, fixes: Sequence[Fix]) -> "SwitchedPatches":
        own = patches_for(self._system, fixes)
        return SwitchedPatches(own.patches, own.space, own.is_masked, self, self.switches(fixes))

    def met(self, result: TrialResult, before: Sequence[Fix], after: Sequence[Fix]) -> Array:
        """Per episode, whether a patch came up that only one side has."""
        changed = self.switches(before) ^ self.switches(after)
        return (result.after.consulted & changed).astype(bool)

    def trial(self, rollouts: Rollouts, fresh: Iterator[EpisodeSeed], guard: Guard) -> PairedTrial:
        """Its players are tuples of these fixes."""
        return PairedTrial(rollouts, fresh, guard, self.controller)


@dataclass(frozen=True, eq=False)
class SwitchedPatches(Patches, Switched):
    family: Fixes
    switches: int

    def evidence(self, moment: Moment) -> dict[str, Any]:
        columns = {"state": moment.states, "own": moment.own}
        return columns | ({"mask": moment.masks} if self.is_masked else {})

    def consulted(self, steps: Mapping[str, Array]) -> int:
        return self.family.consulted(steps)


def patches_for(system: System, fixes: Sequence[Fix]) -> Patches:
    patches = [patch for fix in fixes for patch in fix]
    return Patches(patches, system.default.space, system.default.masked)
