"""Patched policies as the players of a paired trial."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from causaltraj.core.types import Array
from causaltraj.edits.patches import Fix, Patches
from causaltraj.logs.designs import Toss
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.rollout.controllers import Switched
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import System
from causaltraj.trials.guard import Guard
from causaltraj.trials.paired import PairedTrial
from causaltraj.trials.result import TrialResult


@dataclass(frozen=True, eq=False)
class PatchController:
    patches: Patches

    @property
    def perceive(self) -> Any:
        return self.patches.perceive

    def start_episode(self) -> Toss:
        decide = self.patches.decide
        return lambda step, reading, observation, draw: decide(reading)


class Fixes:
    """The candidates of one trial, each of which is a switch."""

    def __init__(self, fixes: Sequence[Fix], system: System) -> None:
        self.bits = {fix: 1 << index for index, fix in enumerate(dict.fromkeys(fixes))}
        self.all_patches = patches_for(system, list(self.bits))
        self.owner_bits = [bit for fix, bit in self.bits.items() for _ in fix]
        self._system = system

    def switches(self, fixes: Sequence[Fix]) -> int:
        return sum(self.bits[fix] for fix in set(fixes))

    def controller(self, fixes: Sequence[Fix]) -> "SwitchedPatches":
        return SwitchedPatches(patches_for(self._system, fixes), self, self.switches(fixes))

    def met(self, result: TrialResult, before: Sequence[Fix], after: Sequence[Fix]) -> Array:
        """Per episode, whether a patch came up that only one side has."""
        changed = self.switches(before) ^ self.switches(after)
        return np.array([bool(one.consulted & changed) for one in result.after.episodes], bool)

    def trial(self, rollouts: Rollouts, fresh: Iterator[EpisodeSeed], guard: Guard) -> PairedTrial:
        """Its players are tuples of these fixes."""
        return PairedTrial(rollouts, fresh, guard, self.controller)


@dataclass(frozen=True, eq=False)
class SwitchedPatches(PatchController, Switched):
    family: Fixes
    switches: int

    def consulted(self, states: Sequence[Any]) -> int:
        met = self.family.all_patches.met_in(states)
        return sum({self.family.owner_bits[index] for index in met})


def patches_for(system: System, fixes: Sequence[Fix]) -> Patches:
    patches = [patch for fix in fixes for patch in fix]
    return Patches(patches, system.default.space, system.default.masked)
