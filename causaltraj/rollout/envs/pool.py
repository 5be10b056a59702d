"""The open copies of an environment."""

from typing import TYPE_CHECKING, Any, NamedTuple

from causaltraj.rollout.envs.environments import is_minigrid

if TYPE_CHECKING:
    from causaltraj.rollout.system import System


class Copies(NamedTuple):
    """How an environment's copies may be used."""

    max_open: int = 1  # in one worker
    is_single_use: bool = False  # an episode repeats only in a new copy
    is_exclusive: bool = False  # workers that share a process must take turns


class EnvPool:
    def __init__(self, system: "System") -> None:
        self._system = system
        self._open: list[Any] = []
        self._idle: list[Any] = []

    def take(self) -> Any:
        if self._idle:
            return self._idle.pop()
        env = self._system.make_env()
        self._open.append(env)
        if self._system.settings.fast_path and is_minigrid(env):
            from causaltraj.rollout.envs.minigrid_cache import install_view_cache

            install_view_cache(env, self._system.caches["views"])
        return env

    def give_back(self, env: Any) -> None:
        if self._system.copies.is_single_use:
            self._open = [other for other in self._open if other is not env]
            env.close()
        else:
            self._idle.append(env)

    def close(self) -> None:
        self._idle.clear()
        while self._open:
            self._open.pop().close()
