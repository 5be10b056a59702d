"""Adding what the RL Zoo's settings name, and the user's environment does not have yet."""

import inspect
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from causaltraj.core.errors import InputError
from causaltraj.policies.zoo_settings import NamedWrapper, ZooSettings
from causaltraj.simulators.making import EnvMaker, skips_frames
from causaltraj.simulators.sb3_envs import frames_to_stack
from causaltraj.simulators.vectors import EnvPoolTask
from causaltraj.simulators.zoo_wrappers import KNOWN, is_for_training, known, wrapped
from causaltraj.tasks.recognition import layers
from causaltraj.tasks.zoo import WITHOUT_VELOCITIES

ADDED = "added wrappers"  # a role among a system's hashes
IF_COMPLETE = "If your environment is complete as it is, move that file away."


def needed_wrappers(settings: ZooSettings) -> list[NamedWrapper]:
    mask = [NamedWrapper("rl_zoo3.wrappers", "MaskVelocityWrapper", {})]
    own = [wrapper for wrapper in settings.wrappers if not is_for_training(wrapper)]
    return mask * (WITHOUT_VELOCITIES in settings.task) + own


def added_wrappers(make: EnvMaker) -> list[NamedWrapper]:
    return [wrap.args[0] for wrap in make.wrappers if getattr(wrap, "func", None) is wrapped]  # type: ignore[attr-defined]


def added_hash(make: EnvMaker) -> str | None:
    added = added_wrappers(make)
    return sha256(" ".join(map(str, added)).encode()).hexdigest() if added else None


def missing_kwargs(make: EnvMaker, settings: ZooSettings) -> dict[str, Any]:
    """Those that the user has not set. A function makes its own choices, unless it takes them."""
    missing = {key: value for key, value in settings.env_kwargs.items() if key not in make.kwargs}
    is_pool = isinstance(make.source, EnvPoolTask)
    if not missing or is_pool or isinstance(make.source, EnvSpec):
        return missing
    taken = inspect.signature(make.source).parameters
    missing, left = ({k: v for k, v in missing.items() if (k in taken) == t} for t in (True, False))
    if left:
        with closing(replace(make, kwargs={**make.kwargs, **missing})()) as env:
            spec = env.unwrapped.spec
            chosen = spec.kwargs.keys() | {"max_episode_steps"} if spec else left
        if unset := {key: value for key, value in left.items() if key not in chosen}:
            raise InputError(
                f"The settings beside {settings.path} give the environment {unset}, and your "
                "function does not. Pass them to gym.make there, or name the id."
            )
    return missing


def with_needed_wrappers(make: EnvMaker, settings: ZooSettings, wanted: Any) -> EnvMaker:
    """Each goes in its place among the user's. `wanted` is the model's space, if that is known."""
    needed = needed_wrappers(settings)
    if not needed:
        return make
    has = _has_each(make, needed, wanted)
    chain = list(make.wrappers)
    place: int | None = len(chain)  # None where the user's own code has put an outer one
    for wrapper, is_there in reversed(list(zip(needed, has, strict=True))):
        if is_there:
            named = (n for n, wrap in enumerate(chain) if _name_of(wrap) in _names(wrapper))
            place = next(named, None)
        elif known(wrapper) is None:
            raise InputError(
                f"{settings.path} names the wrapper {wrapper.module}.{wrapper}, which is not one "
                f"that we know. Add it with --wrapper {wrapper.module}:{wrapper.name}, or with a "
                f"function named {wrapper.name} that applies it with its arguments. {IF_COMPLETE}"
            )
        elif place is None or make.opened.lanes is not None:
            raise InputError(
                f"{settings.path} names {', '.join(map(str, needed))}, from the inside out, and "
                f"{wrapper} cannot be put into this environment. Name the plain environment by its "
                f"id, or add them all yourself. {IF_COMPLETE}"
            )
        else:
            chain.insert(place, partial(wrapped, wrapper))
            chain += KNOWN[wrapper.name].outermost
    return replace(make, wrappers=chain)


def _has_each(make: EnvMaker, needed: Sequence[NamedWrapper], wanted: Any) -> list[bool]:
    """A wrapper shows by its name, or else by what it does."""
    with closing(make()) as env:
        names = Counter(kind.__name__ for layer in layers(env) for kind in type(layer).__mro__)
        registered = env.spec and gym.registry.get(env.spec.id)
        spec = make.source if isinstance(make.source, EnvSpec) else registered
        names["TimeLimit"] -= bool(spec and spec.max_episode_steps)
        names |= Counter(map(_name_of, make.wrappers))
        has = []
        for wrapper in needed:
            name = max(_names(wrapper), key=names.__getitem__)
            has.append(names[name] > 0)
            names[name] -= 1
        kinds = [
            None if is_there else known(wrapper)
            for wrapper, is_there in zip(needed, has, strict=True)
        ]
        lacking = [wrapper for wrapper, kind in zip(needed, kinds, strict=True) if kind]
        is_shaped = _fits(env, [], wanted) and not _fits(env, lacking, wanted)
    only_skips = [bool(kind and kind.skips and not kind.reshapes) for kind in kinds]
    is_skipping = any(only_skips) and make.opened.lanes is None and skips_frames(make)
    return [
        is_there or bool(kind and kind.reshapes and is_shaped) or (skips and is_skipping)
        for is_there, kind, skips in zip(has, kinds, only_skips, strict=True)
    ]


def _fits(env: Any, wrappers: Sequence[NamedWrapper], wanted: Any) -> bool:
    with suppress(Exception):  # as when a wrapper gets what it has made itself
        for wrapper in wrappers:
            env = wrapped(wrapper, env)
        given = env.observation_space
        return _sizes(given) == _sizes(wanted) or frames_to_stack(given, wanted) > 1
    return False


def _sizes(space: Any) -> Any:
    """SB3 moves an image's channels itself."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _sizes(part) for key, part in space.items()}
    return sorted(size for size in space.shape if size > 1)


def _names(wrapper: NamedWrapper) -> tuple[str, ...]:
    return wrapper.name, *(KNOWN[wrapper.name].aliases if known(wrapper) else ())


def _name_of(wrap: Any) -> str:
    """Of a class or a function, also within a partial."""
    function = getattr(wrap, "func", wrap)
    return wrap.args[0].name if function is wrapped else getattr(function, "__name__", "")
