"""Controllers that several verbs use. The designs of a log are controllers too."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Self

import numpy as np

from causaltraj.core.moments import FOLLOW, Control, Decision, Moment
from causaltraj.core.types import Array

# A set of kept states is an integer with one bit per listed state, set where the policy acts.
# Bit 0 stands for all states that are not listed.
UNSEEN = 0
EVERYWHERE, NOWHERE = -1, 0


@dataclass(frozen=True)
class Mutating:
    """The default acts at these steps, and the policy at all others."""

    steps: range

    @staticmethod
    def control(controllers: Sequence["Mutating"]) -> Control:
        starts, stops = np.array([(own.steps.start, own.steps.stop) for own in controllers]).T

        def decide(moment: Moment, players: Array) -> Decision:
            if len(players) == 1 and not controllers[players[0]].steps:
                return FOLLOW
            return Decision((moment.steps < starts[players]) | (moment.steps >= stops[players]))

        return decide


POLICY_ALONE = Mutating(range(0))
DEFAULT_ALONE = Mutating(range(sys.maxsize))


class Switched(ABC):
    """One of a family of controllers that differ by a set of switches.

    Two of them play the very same episode if they agree on every switch that it consults. That is
    how the service knows which episodes it need not play again.
    """

    family: Any
    switches: int  # a bit for each

    def evidence(self, moment: Moment) -> dict[str, Any]:
        """The columns that `consulted` reads."""
        return {"state": moment.states}

    @abstractmethod
    def consulted(self, steps: Mapping[str, Array]) -> int:
        """The switches, on or off, that bear on an episode with these steps."""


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

    @staticmethod
    def control(controllers: Sequence["KeptStates"]) -> Control:
        """They are of one family."""
        position = controllers[0].family.position
        size = len(position) // 8 + 1
        packed = (own.switches % 256**size for own in controllers)
        flags = b"".join(switches.to_bytes(size, "little") for switches in packed)
        table = np.frombuffer(flags, np.uint8).reshape(len(controllers), size)

        def decide(moment: Moment, players: Array) -> Decision:
            bits = np.array(list(map(position.get, moment.states.tolist(), repeat(UNSEEN))))
            return Decision((table[players, bits >> 3] >> (bits & 7)) & 1 == 1)

        return decide

    def consulted(self, steps: Mapping[str, Array]) -> int:
        visited = {self.family.position.get(state, UNSEEN) for state in set(steps["state"])}
        return sum(1 << bit for bit in visited)
