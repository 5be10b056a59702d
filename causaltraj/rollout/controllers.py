"""Controllers that several verbs use. The designs of a log are controllers too."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from causaltraj.logs.designs import FOLLOW, MUTATE, Toss, always_follow

# A set of kept states is an integer with one bit per listed state, set where the policy acts.
# Bit 0 stands for all states that are not listed.
UNSEEN = 0
EVERYWHERE, NOWHERE = -1, 0


@dataclass(frozen=True)
class Mutating:
    """The default acts at these steps, and the policy at all others."""

    steps: range

    def start_episode(self) -> Toss:
        steps = self.steps
        if not steps:
            return always_follow
        return lambda step, state, observation, draw: MUTATE if step in steps else FOLLOW


POLICY_ALONE = Mutating(range(0))
DEFAULT_ALONE = Mutating(range(sys.maxsize))


class Switched(ABC):
    """One of a family of controllers that differ by a set of switches.

    Two of them play the very same episode if they agree on every switch that it consults. That is
    how the service knows which episodes it need not play again.
    """

    family: Any
    switches: int  # a bit for each

    @abstractmethod
    def start_episode(self) -> Toss: ...

    @abstractmethod
    def consulted(self, states: Sequence[Any]) -> int:
        """The switches, on or off, that bear on an episode with these states."""


@dataclass(frozen=True, eq=False)
class StateBits:
    position: Mapping[str, int]

    @classmethod
    def of(cls, states: Iterable[str]) -> Self:
        return cls({state: bit for bit, state in enumerate(states, 1)})


@dataclass(frozen=True, eq=False)
class KeptStates(Switched):
    """A pruned policy."""

    family: StateBits
    switches: int

    def start_episode(self) -> Toss:
        coins = (MUTATE, FOLLOW)
        flags = self._flags
        position = self.family.position.get
        return lambda step, state, observation, draw: coins[flags[position(state, UNSEEN)]]

    def consulted(self, states: Sequence[Any]) -> int:
        visited = {self.family.position.get(state, UNSEEN) for state in set(states)}
        return sum(1 << bit for bit in visited)

    @cached_property
    def _flags(self) -> bytes:
        size = len(self.family.position)
        packed = (self.switches & ((2 << size) - 1)).to_bytes(size // 8 + 1, "little")
        return np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little").tobytes()
