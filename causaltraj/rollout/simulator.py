"""What a process keeps of a system between its tasks: open copies, policies and counts."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property

from causaltraj.core.errors import warn
from causaltraj.policies.asking import Asker
from causaltraj.rollout.choosing import Chooser
from causaltraj.rollout.pool import CopyPool
from causaltraj.rollout.system import System

# What a simulator counts: steps, and episodes that we cut, whose rewards a monitor in the wrappers
# corrected, whose return one in the info corrected, and that had no such info.
STEPS, CUT, METERED, REPORTED, UNREPORTED = range(5)


class Simulator:
    def __init__(
        self, system: System, tell: Callable[[str], None] = warn, pool: CopyPool | None = None
    ) -> None:
        """`tell` takes warnings, which a worker must hand to its parent."""
        self.system = system
        self.pool = pool or CopyPool(system)
        self.tally = Counter[int]()
        self._tell = tell
        self._policy = Asker(
            system.policy,
            system.default.space,
            system.settings.stochastic,
            wants_scores=system.needs_policy,
            answers=system.caches["answers", system.needs_policy],
        )
        self._default = system.default.asker(system.settings.stochastic)
        self.actor = self._policy.actor
        self.actors = [asker.actor for asker in (self._policy, self._default) if asker]

    @cached_property
    def chooser(self) -> Chooser:
        """Late, since an abstraction may still await its pilot."""
        states = self.system.abstraction.reader()
        return Chooser(self.system.default, states, self._policy, self._default)

    @property
    def can_interleave(self) -> bool:
        """Episodes that share a memory or a generator cannot take turns."""
        if self.system.plays_one_lane:
            return False
        if self.system.lanes is not None:
            return all(actor.can_play_lanes for actor in self.actors)
        return all(actor.can_take_turns for actor in self.actors) and not self.system.seeds_globally

    @property
    def max_playing(self) -> int:
        return self.system.copies.max_open if self.can_interleave else 1

    @property
    def is_pure(self) -> bool:
        """Do the actions depend on nothing but the observation and the step's draws?"""
        return all(actor.pure for actor in self.actors)

    def reset_policies(self) -> None:
        for actor in self.actors:
            actor.reset()

    def warn_once(self, message: str) -> None:
        """Once for the system, since each simulator would find the same again."""
        if not (told := self.system.caches["warnings"]):
            self._tell(told.remember(message, message))

    def close(self) -> None:
        self.pool.close()
