"""Abstractions: what makes two observations the same state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from causaltraj.core.caches import BoundedCache, fingerprint
from causaltraj.core.errors import InputError
from causaltraj.logs.keys import key_of
from causaltraj.states.features import Features
from causaltraj.tasks.words import COMPASS

KeyFunction = Callable[[Any, Any, Any], str]  # of the observation, the environment and the info


@dataclass(frozen=True)
class StateAbstraction(ABC):
    name: str  # as the user writes it, or the name of their code

    needs_policy: ClassVar[bool] = False  # its keys depend on what the policy says

    @abstractmethod
    def key_function(self) -> KeyFunction:
        """A new function, with its own cache."""

    @property
    def is_fitted(self) -> bool:
        """If not, it needs a pilot run before it gives keys."""
        return True

    def to_data(self) -> dict[str, Any]:
        """What fitting found, as plain data."""
        return {}

    def with_data(self, fitted: Mapping[str, Any]) -> Self:
        return self

    def with_features(self, features: Features | None) -> Self:
        return self

    def describe(self, key: str) -> str:
        """The state in words; empty if there is no more to say than its key."""
        return ""

    @property
    def argument(self) -> int:
        return int(self.name.partition(":")[2])


class Exact(StateAbstraction):
    def key_function(self) -> KeyFunction:
        return cached_keys(fingerprint, lambda observation: observation)


class Rounded(StateAbstraction):
    def key_function(self) -> KeyFunction:
        scale = 10.0**self.argument

        def rounded(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {name: rounded(part) for name, part in value.items()}
            if isinstance(value, tuple):
                return tuple(map(rounded, value))
            array = np.asarray(value)
            is_float = array.dtype.kind == "f"
            return np.rint(array.astype(float) * scale) / scale if is_float else value

        def identify(observation: Any) -> Hashable:
            if isinstance(observation, np.ndarray) and observation.dtype.kind == "f":
                return fingerprint(np.rint(observation.astype(float) * scale))
            return fingerprint(rounded(observation))

        return cached_keys(identify, rounded)


class MiniGridView(StateAbstraction):
    def key_function(self) -> KeyFunction:
        return cached_keys(
            lambda observation: (observation["image"].tobytes(), observation["direction"]),
            lambda observation: (observation["image"], observation["direction"]),
        )


class MiniGridMission(MiniGridView):
    """The mission in words, after a digest of everything else."""

    def key_function(self) -> KeyFunction:
        def key(observation: Any) -> str:
            rest = {name: part for name, part in observation.items() if name != "mission"}
            mission = observation.get("mission")
            return (
                f"{key_of(rest)} {key_of(mission)}"
                if isinstance(mission, str) and mission
                else key_of(observation)
            )

        return cached_keys(fingerprint, key)


class MiniGridPose(StateAbstraction):
    def key_function(self) -> KeyFunction:
        def key(observation: Any, env: Any, info: Any) -> str:
            if env is None:
                raise InputError("The abstraction minigrid-pose reads the environment. Pass env=.")
            core = env.unwrapped
            return f"({core.agent_pos[0]}, {core.agent_pos[1]}, {COMPASS[core.agent_dir]})"

        return key

    def describe(self, key: str) -> str:
        return "column {}, row {}, facing {}".format(*key.strip("()").split(", "))


@dataclass(frozen=True)
class UserCode(StateAbstraction):
    code: Any  # a function of the observation, or an object with a key method

    def key_function(self) -> KeyFunction:
        code = self.code
        if hasattr(code, "key"):
            return lambda observation, env, info: key_of(code.key(observation, env, info))
        return lambda observation, env, info: key_of(code(observation))


def _one_state(observation: Any) -> str:
    return "any"


ONE_STATE = UserCode("one state", _one_state)  # for pilots, before an abstraction is fitted


def cached_keys(identify: Callable[[Any], Hashable], value: Callable[[Any], Any]) -> KeyFunction:
    """The key of an observation's `value`, computed once for all that `identify` finds equal."""
    known = BoundedCache()

    def key(observation: Any, env: Any, info: Any) -> str:
        identity = identify(observation)
        return known.get(identity) or known.remember(identity, key_of(value(observation)))

    return key
