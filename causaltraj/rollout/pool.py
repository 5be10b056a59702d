"""The open copies of an environment."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

from causaltraj.tasks.quirks import speed_up

if TYPE_CHECKING:
    from causaltraj.rollout.system import System


class Copies(NamedTuple):
    """How an environment's copies may be used."""

    max_open: int = 1  # in one worker; or the lanes that play in one round
    is_exclusive: bool = False  # workers that share a process must take turns
    is_plain_loop: bool = False  # one copy in one process plays all episodes, one after another
    reason: str = ""  # how a vector simulator was played, for a result's notes
    width: int = 1  # the most episodes that one seed of a trial stands for, each in a lane


class CopyPool:
    def __init__(self, system: "System") -> None:
        self._system = system
        self._open: list[Any] = []
        self._idle: list[Any] = []
        self._others: dict[str, CopyPool] = {}
        self.longest = 0  # the steps of any episode so far
        # By the number of lanes that play: each seed's round, and its first place in that.
        self.places: dict[int, dict[Any, tuple[Any, int]]] = defaultdict(dict)

    def take(self) -> Any:
        if self._idle:
            return self._idle.pop()
        if self._open and self._system.lanes is not None:  # It only shows their spaces.
            return self._open[0]
        env = self._system.make_env()
        self._open.append(env)
        if self._system.settings.fast_path:
            speed_up(env, self._system.caches["views"])
        return env

    def give_back(self, env: Any) -> None:
        self._idle.append(env)

    def beside(self, system: "System") -> "CopyPool":
        """The pool for a system that may wrap the environment otherwise. It closes with this."""
        name = system.make_env.name
        if name == self._system.make_env.name:
            return self
        return self._others.setdefault(name, CopyPool(system))

    def close(self) -> None:
        self._idle.clear()
        while self._open:
            self._open.pop().close()
        for other in self._others.values():
            other.close()
