"""The single environments inside a vector one, as far as they can be reached."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium as gym

from causaltraj.core.errors import InputError
from causaltraj.core.specs import name_of
from causaltraj.recording.twins import kinds, remade, stack_of
from causaltraj.simulators.copies import PLAIN_WRAPPERS
from causaltraj.simulators.environments import own_kwargs, own_max_steps
from causaltraj.simulators.probes import own_global_noise

VECTOR_KWARGS = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers", "max_episode_steps")
REWARD_WRAPPERS = {"VectorRewardWrapper", "NormalizeReward"}


class Copies:
    def __init__(self, envs: Any, spaces: Sequence[Any], spec: Any) -> None:
        self.envs = envs
        *wrappers, core = stack_of(envs)
        names = kinds(core)
        self.name = name_of(core)
        self.local: Sequence[Any] = core.envs if names & {"SyncVectorEnv", "DummyVecEnv"} else ()
        self.call: Callable[..., Any] | None = None  # a method of each copy in another process
        if names & {"AsyncVectorEnv", "SubprocVecEnv"}:
            self.call = getattr(core, "env_method", None) or core.call
        outside: Any = _Spaces(spaces)
        if isinstance(spec, gym.envs.registration.EnvSpec):
            self.name = spec.id
            outside.spec = copy.copy(spec)
            outside.spec.kwargs = {k: v for k, v in spec.kwargs.items() if k not in VECTOR_KWARGS}
            limit = spec.kwargs.get("max_episode_steps", spec.max_episode_steps)
            outside.spec.max_episode_steps = limit
        self.options: dict[str, Any] = {
            "env_kwargs": own_kwargs(outside),
            "max_steps": own_max_steps(outside),
        }
        self.first = self.local[0] if self.local else None
        if not self.local:
            with own_global_noise(), suppress(Exception):  # Its spaces will do.
                self.first = self._another(core, outside.spec)
        changing = [own for own in wrappers if type(own).__name__ not in PLAIN_WRAPPERS]
        self.is_shown_as_it_is = (
            self.first is not None
            and all(kinds(own) & REWARD_WRAPPERS for own in changing)
            and [self.first.observation_space, self.first.action_space] == list(spaces)
        )
        self.single: Any = self.first if self.is_shown_as_it_is else outside
        self.are_replayable = bool(self.local or self.call) and not changing

    def _another(self, core: Any, spec: Any) -> Any:
        if hasattr(core, "env_fns"):
            return core.env_fns[0]()
        if self.call is not None:
            return remade(core.get_attr("spec", 0)[0])
        is_stock = str(spec.entry_point).startswith("gymnasium.envs.")
        return gym.make(spec.id, **self.options["env_kwargs"]) if is_stock else None

    def at(self, lanes: Sequence[int]) -> list[Any]:
        """As they are at this step."""
        if self.local:
            return [self.local[lane] for lane in lanes]
        answers: dict[Any, Any] = {}
        return [_Distant(partial(self._attribute, answers, lane)) for lane in lanes]

    def _attribute(self, answers: dict[Any, Any], lane: int, name: str) -> Any:
        def asked(*question: Any) -> Any:
            if (key := repr(question)) not in answers:
                answers[key] = self.call(*question)  # type: ignore[misc]
            return answers[key][lane]

        # A worker dies of a question that it cannot answer.
        if self.call is None or not asked("has_wrapper_attr", name):
            raise _NoAttribute(
                f"The environment of one lane has no {name!r} that can be read. Put what you need "
                "in the observation or the info."
            )
        layers = stack_of(self.first)
        is_method = name == "action_masks" or any(callable(getattr(o, name, 0)) for o in layers)
        return partial(asked, name) if is_method else asked("get_wrapper_attr", name)


class _NoAttribute(InputError, AttributeError):
    pass


class _Distant:
    """Stands for a copy that is not an object of this process."""

    def __init__(self, read: Callable[[str], Any]) -> None:
        self.get_wrapper_attr = read
        self.unwrapped = self

    def __getattr__(self, name: str) -> Any:
        return self.get_wrapper_attr(name)


class _Spaces(gym.Env[Any, Any]):
    """Stands for one copy where only its spaces are known."""

    def __init__(self, spaces: Sequence[Any]) -> None:
        self.observation_space, self.action_space = spaces
