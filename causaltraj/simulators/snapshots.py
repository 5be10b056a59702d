"""Saving an environment's state in mid-episode, restoring it in a copy, and renewing its noise."""

import gc
import io
import pickle
import random
import sys
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from causaltraj.simulators.environments import is_library_code
from causaltraj.simulators.lanes import LanesAsEnv, VectorLanes
from causaltraj.simulators.probes import global_generators
from causaltraj.tasks import quirks
from causaltraj.tasks.quirks import emulator_noise as emulator_noise
from causaltraj.tasks.recognition import layers

GENERATORS = np.random.Generator, np.random.RandomState, random.Random
SIMULATORS = gym.Env, gym.vector.VectorEnv, VectorLanes
GENERATOR_DEPTH = 4  # below each simulator
LONGEST_CONTAINER = 64


def may_snapshot(env: Any) -> bool:
    """The user's code may change what a snapshot leaves out."""
    return quirks.can_be_saved(env) and all(map(is_library_code, layers(env)))


@dataclass(frozen=True)
class Snapshot:
    """Plain data, so that it can travel to a worker. Functions and spaces stay each copy's own."""

    content: bytes
    emulator: Any

    @classmethod
    def of(cls, env: Any, observation: Any, info: Any) -> "Snapshot":
        places = {id(layer): place for place, layer in enumerate(layers(env))}

        class Pickler(pickle.Pickler):
            def persistent_id(self, thing: Any) -> int | None:
                return places.get(id(thing))

        buffer = io.BytesIO()
        Pickler(buffer).dump((list(map(_changing_attributes, layers(env))), observation, info))
        return cls(buffer.getvalue(), quirks.emulator_state(env))

    def restore(self, env: Any) -> tuple[Any, Any]:
        """The observation and the info of that moment."""
        own = list(layers(env))

        class Unpickler(pickle.Unpickler):
            persistent_load = staticmethod(own.__getitem__)

        attributes, observation, info = Unpickler(io.BytesIO(self.content)).load()
        for layer, saved in zip(own, attributes, strict=True):
            vars(layer).update(saved)
        quirks.restore_emulator(env, self.emulator)
        return observation, info


def _changing_attributes(layer: Any) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(layer).items()
        if name not in quirks.FIXED and not isinstance(value, FunctionType | gym.Space)
    }


class Resumed(gym.Wrapper[Any, Any, Any, Any]):
    """An environment whose episodes start at a snapshot."""

    def __init__(self, env: Any, snapshot: Snapshot) -> None:
        super().__init__(env)
        self._snapshot = snapshot

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        return self._snapshot.restore(self.env)


def renew_noise(env: Any, seed: int, emulator_noise: Any = None) -> None:
    """Reseed every generator that the environment or a wrapper holds."""
    for number, generator in enumerate(_held_generators(env)):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)([seed, number]).state
        elif _is_torchs(generator):
            generator.manual_seed(seed + number)
        else:
            generator.seed(seed + number)
    quirks.restore_emulator(env, emulator_noise, only_noise=True)


def noise_mark(env: Any) -> Hashable:
    """It changes when a number is drawn from the environment's generators or the global ones."""
    if quirks.is_sticky(env):
        return object()
    # Such a task draws even where its table has one outcome.
    is_certain = has_transition_table(env) and quirks.has_one_outcome(env.unwrapped)
    return generator_states(env, env.unwrapped.np_random if is_certain else None)


def generator_states(env: Any, but: Any = None) -> Hashable:
    """Of the generators that the environment holds, and of the global ones."""
    generators = [g for g in _held_generators(env) if g is not but]
    marks = (own.mark for own in global_generators().values())
    return hash((pickle.dumps(list(map(_state, generators))), *marks))


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    state = generator.get_state() if hasattr(generator, "get_state") else generator.getstate()
    return state.numpy() if _is_torchs(generator) else state


def _is_torchs(thing: Any) -> bool:
    return isinstance(thing, getattr(sys.modules.get("torch"), "Generator", ()))


def has_transition_table(env: Any) -> bool:
    return quirks.is_tabular(env) and _is_plain(env)


def _is_plain(env: Any) -> bool:
    wrappers = gym.wrappers
    plain = Resumed, wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker
    return may_snapshot(env) and all(isinstance(one, plain) for one in list(layers(env))[:-1])


def _held_generators(env: Any) -> list[Any]:
    own = list(layers(env))
    if all(map(is_library_code, own)) and not isinstance(own[-1], LanesAsEnv):
        found = [part for layer in own for part in vars(layer).values() if _is_generator(part)]
    else:
        found = list(_generators(env, 0, set()))
    return list({id(generator): generator for generator in found}.values())


def _is_generator(thing: Any) -> bool:
    has_state = not isinstance(thing, random.SystemRandom)
    return has_state and (isinstance(thing, GENERATORS) or _is_torchs(thing))


def _generators(thing: Any, depth: int, met: set[int]) -> Iterator[Any]:
    """Also those in spaces, closures, short containers, further objects and inner simulators."""
    if _is_generator(thing):
        yield thing
    elif id(thing) not in met and not isinstance(thing, type | ModuleType):
        parts = _parts(thing)
        if isinstance(thing, SIMULATORS) or (isinstance(parts, dict) and "num_envs" in parts):
            met.add(id(thing))
            depth = GENERATOR_DEPTH
        elif not depth or len(parts) > LONGEST_CONTAINER:
            return
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from _generators(part, depth - 1, met)


def _parts(thing: Any) -> Any:
    if isinstance(thing, FunctionType):
        return [*gc.get_referents(*thing.__closure__ or ()), *(thing.__defaults__ or ())]
    if isinstance(thing, partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if isinstance(thing, MethodType | BuiltinMethodType):
        return [thing.__self__]
    return thing if isinstance(thing, list | tuple | dict) else getattr(thing, "__dict__", ())


def situation(env: Any) -> Hashable | None:
    """All that decides the episode's future but the time; None where that is not known."""
    return quirks.whole_state(env) if _is_plain(env) else None
