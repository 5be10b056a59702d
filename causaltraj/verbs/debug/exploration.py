"""Randomized play of a patched policy, from which further patches are proposed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from causaltraj.edits.patches import Fix, Patches
from causaltraj.logs.designs import FOLLOW, Coin, Override, Toss
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.rollout.service import Rollouts
from causaltraj.states.gate_models import Reading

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

    @property
    def perceive(self) -> Any:
        return self.patches.perceive

    def start_episode(self) -> Toss:
        heads = Coin(True, 1 - self.rate)
        tails = Coin(False, 1 - self.rate)
        n_aimed = 0

        def toss(step: int, reading: Reading, observation: Any, draw: float) -> Any:
            nonlocal n_aimed
            if self.untried and n_aimed < AIMED_PER_EPISODE and draw > 1 - AIMED_RATE:
                wanted = self.untried.get(reading.inputs, ())
                if legal := [a for a in wanted if self.patches.is_legal(a, reading)]:
                    n_aimed += 1
                    return Override(FOLLOW, legal[int((1 - draw) / AIMED_RATE * len(legal))])
            coin = tails if draw < self.rate else heads
            decision = self.patches.decide(reading)
            if isinstance(decision, Override):
                return Override(coin, decision.action)
            return coin if decision.followed else decision

        return toss
