"""Paired evaluation of patches with common random numbers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from causaltraj.core.types import Array
from causaltraj.deploy.patches import Fix, Patches
from causaltraj.logs.designs import Toss
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.rollout.controllers import Switched
from causaltraj.rollout.requests import Outcomes, Request
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import System
from causaltraj.stats.paired import Gain
from causaltraj.stats.performance import failure_cost


class Paired(NamedTuple):
    """Per episode."""

    before: Outcomes
    after: Outcomes
    met: Array  # a patch came up that only one side has
    seeds: Sequence[EpisodeSeed]

    @classmethod
    def empty(cls) -> Self:
        return cls(Outcomes.of([]), Outcomes.of([]), np.empty(0, bool), [])

    @property
    def gains(self) -> Array:
        differences = self.after.returns - self.before.returns
        return np.where(np.abs(differences) <= 1e-11 * np.abs(self.before.returns), 0, differences)

    @property
    def added_failures(self) -> Array:
        return np.nan_to_num(self.after.failed) - np.nan_to_num(self.before.failed)

    @property
    def failed_change(self) -> float:
        is_known = not np.isnan(self.before.failed).all()
        return float(self.added_failures.mean()) if is_known else math.nan

    @property
    def scores(self) -> Array:
        """The gains that a search goes by, in which failures count against a patch."""
        return self.gains - failure_cost(self.before.returns) * self.added_failures

    def raises_failures(self, error_rate: float) -> bool:
        return Gain.of(self.added_failures).is_positive(error_rate)

    def first(self, count: int) -> "Paired":
        sides = self.before.first(count), self.after.first(count)
        return Paired(*sides, self.met[:count], self.seeds[:count])

    def example_seed(self) -> int | None:
        """Of the episode with the median gain, among those that gain. Else of one that met it."""
        gaining = np.argsort(self.gains, kind="stable")[(self.gains <= 0).sum() :]
        if len(gaining):
            return self.seeds[gaining[len(gaining) // 2]].reset
        return self.seeds[int(self.met.argmax())].reset if self.seeds else None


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
    """The candidates of one arena, each of which is a switch."""

    def __init__(self, fixes: Sequence[Fix], system: System) -> None:
        self.bits = {fix: 1 << index for index, fix in enumerate(dict.fromkeys(fixes))}
        self.all_patches = patches_for(system, list(self.bits))
        self.owner_bits = [bit for fix, bit in self.bits.items() for _ in fix]


@dataclass(frozen=True, eq=False)
class SwitchedPatches(PatchController, Switched):
    family: Fixes
    switches: int

    def consulted(self, states: Sequence[Any]) -> int:
        met = self.family.all_patches.met_in(states)
        return sum({self.family.owner_bits[index] for index in met})


class Arena:
    """It draws episodes of its own, and plays all its comparisons on those."""

    def __init__(
        self, rollouts: Rollouts, fixes: Sequence[Fix], fresh: Iterator[EpisodeSeed]
    ) -> None:
        self.is_cut = False  # the last comparison stopped at an episode that was too long to finish
        self._seeds: list[EpisodeSeed] = []
        self._rollouts = rollouts
        self._fixes = Fixes(fixes, rollouts.system)
        self._fresh = fresh

    def compare(
        self,
        base: Sequence[Fix],
        others: Sequence[Sequence[Fix]],
        episodes: int,
        allowance: float,
    ) -> list[Paired]:
        """Each of `others` against `base`, on the first `episodes`, as far as the steps allow."""
        controllers = list(map(self._controller, [base, *others]))
        groups = (
            [Request(seed, controller) for controller in controllers]
            for seed in map(self._seed, range(episodes))
        )
        rows, self.is_cut = self._rollouts.play_groups(groups, allowance=allowance)
        before = Outcomes.of([row[0] for row in rows])
        found = []
        for index, controller in enumerate(controllers[1:], 1):
            changed = controller.switches ^ controllers[0].switches
            after = Outcomes.of([row[index] for row in rows])
            met = np.array([bool(row[index].consulted & changed) for row in rows], bool)
            found.append(Paired(before, after, met, self._seeds[: len(rows)]))
        return found

    def _controller(self, fixes: Sequence[Fix]) -> SwitchedPatches:
        switches = sum(self._fixes.bits[fix] for fix in set(fixes))
        return SwitchedPatches(patches_for(self._rollouts.system, fixes), self._fixes, switches)

    def _seed(self, number: int) -> EpisodeSeed:
        if number == len(self._seeds):
            self._seeds.append(next(self._fresh))
        return self._seeds[number]


def patches_for(system: System, fixes: Sequence[Fix]) -> Patches:
    patches = [patch for fix in fixes for patch in fix]
    return Patches(patches, system.default.space, system.default.masked)
