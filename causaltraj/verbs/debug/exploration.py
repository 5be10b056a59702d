"""Randomized play of a patched policy, from which further patches are proposed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from causaltraj.core.moments import Decision, Moment
from causaltraj.core.types import Array
from causaltraj.edits.patches import Fix, Patches, PatchTable
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.rollout.service import Rollouts

# In a table, an episode also tries this many actions that their state has not seen yet.
AIMED_PER_EPISODE, AIMED_RATE = 2, 0.5


class Proposer(Protocol):
    """Finds candidates in randomized steps."""

    def explore(
        self, rollouts: Rollouts, stream: EpisodeSeed, patches: Patches, steps: int
    ) -> None: ...

    def propose(self, patches: Patches) -> list[Fix]:
        """Candidates on top of `patches`, the most promising first."""
        ...


@dataclass(frozen=True, eq=False)
class Explorer:
    """Takes the default action at `rate`, and else the patched policy's."""

    patches: Patches
    rate: float
    untried: Mapping[str, Sequence[int]] = field(default_factory=dict)

    @staticmethod
    def control(controllers: Sequence["Explorer"]) -> "_Exploring":
        (explorer,) = controllers
        return _Exploring(explorer)


class _Exploring:
    def __init__(self, explorer: Explorer) -> None:
        self._explorer = explorer
        self._patched = PatchTable([explorer.patches])
        self.perceive = self._patched.perceive

    def __call__(self, moment: Moment, players: Array) -> Decision:
        rate = self._explorer.rate
        patched = self._patched(moment, players)
        actions = patched.amend(moment.own) if patched.amend else moment.own.copy()
        followed = (moment.coins >= rate) & patched.followed
        propensity = np.full(len(actions), 1 - rate) * patched.followed
        for row, action in self._aimed(moment) if self._explorer.untried else ():
            actions[row] = action
            followed[row] = propensity[row] = 1
        return Decision(followed, propensity, lambda own: actions)

    def _aimed(self, moment: Moment) -> Iterator[tuple[int, int]]:
        patches = self._explorer.patches
        draws = moment.coins
        for row in np.flatnonzero(draws > 1 - AIMED_RATE).tolist():
            wanted = self._explorer.untried.get(moment.states[row])
            if not wanted or (memory := moment.memories[row]).get("aimed") == AIMED_PER_EPISODE:
                continue
            if patches.is_masked and moment.masks is not None:
                wanted = [a for a in wanted if moment.masks[row, a - patches.space.low[0]]]
            if wanted:
                memory["aimed"] = memory.get("aimed", 0) + 1
                yield row, wanted[int((1 - draws[row]) / AIMED_RATE * len(wanted))]
