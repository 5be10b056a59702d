"""Paired evaluation of patches with common random numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.types import Array
from causaltraj.deploy.patches import Fix, Patches
from causaltraj.logs.designs import Toss
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.rollout.controllers import Switched
from causaltraj.rollout.requests import Outcomes, Request
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import System


class Paired(NamedTuple):
    """Per episode."""

    before: Outcomes
    after: Outcomes
    met: Array  # the added patches' situation came up

    @property
    def gains(self) -> Array:
        differences = self.after.returns - self.before.returns
        return np.where(np.abs(differences) <= 1e-11 * np.abs(self.before.returns), 0, differences)


class Fixes:
    """The candidates of one arena, each of which is a switch."""

    def __init__(self, fixes: Sequence[Fix], system: System) -> None:
        self.fixes = list(dict.fromkeys(fixes))
        self.all_patches = patches_for(system, self.fixes)
        self.owner = [index for index, fix in enumerate(self.fixes) for _ in fix]

    def applying(self, fixes: Sequence[Fix]) -> "PatchController":
        switches = sum(1 << self.fixes.index(fix) for fix in set(fixes))
        return PatchController(self, switches, Patches.of(fixes, self.all_patches.first_action))


@dataclass(frozen=True, eq=False)
class PatchController(Switched):
    family: Fixes
    switches: int
    patches: Patches

    def start_episode(self) -> Toss:
        decide = self.patches.decide
        return lambda step, reading, observation, draw: decide(reading)

    def consulted(self, states: Sequence[Any]) -> int:
        matching = self.family.all_patches.matching
        met = {self.family.owner[index] for reading in states for index in matching(reading)}
        return sum(1 << index for index in met)


class Arena:
    """It draws episodes of its own, and plays all its comparisons on those."""

    def __init__(
        self, rollouts: Rollouts, fixes: Sequence[Fix], fresh: Iterator[EpisodeSeed]
    ) -> None:
        self.seeds: list[EpisodeSeed] = []
        self.steps = 0
        self.is_cut = False  # the last comparison stopped at an episode that was too long to finish
        self._rollouts = rollouts
        self._fixes = Fixes(fixes, rollouts.system)
        self._fresh = fresh

    def compare(
        self,
        base: Sequence[Fix],
        additions: Sequence[Sequence[Fix]],
        episodes: int,
        allowance: float,
    ) -> list[Paired]:
        """Each addition on top of `base`, on the first `episodes` or as many as the steps allow."""
        controllers = [self._fixes.applying([*base, *added]) for added in ([], *additions)]
        groups = (
            [Request(seed, controller) for controller in controllers]
            for seed in map(self._seed, range(episodes))
        )
        spent_before = self._rollouts.budget.spent
        rows, self.is_cut = self._rollouts.play_groups(groups, allowance=allowance)
        self.steps += self._rollouts.budget.spent - spent_before
        before = Outcomes.of([row[0] for row in rows])
        found = []
        for index, controller in enumerate(controllers[1:], 1):
            added = controller.switches & ~controllers[0].switches
            after = Outcomes.of([row[index] for row in rows])
            met = np.array([bool(row[index].consulted & added) for row in rows], bool)
            found.append(Paired(before, after, met))
        return found

    def _seed(self, number: int) -> EpisodeSeed:
        if number == len(self.seeds):
            self.seeds.append(next(self._fresh))
        return self.seeds[number]


def patches_for(system: System, fixes: Sequence[Fix]) -> Patches:
    default = system.default
    return Patches.of(fixes, default.space.low[0] if default.masked else None)
