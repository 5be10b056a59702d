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
from weakref import WeakKeyDictionary

import gymnasium as gym
import numpy as np

from causaltraj.simulators.environments import is_library_code
from causaltraj.tasks.recognition import is_atari, is_minigrid, layers

# These keep all their state in attributes. Box2D does not, and a user's own code may not.
FAMILIES = (
    *(f"gymnasium.envs.{name}." for name in ("toy_text", "classic_control", "mujoco")),
    *("minigrid.", "ale_py."),
)
# Attributes that no step changes, and that are large or tied to one copy.
FIXED = {
    *("P", "initial_state_distrib", "model", "mujoco_renderer", "ale", "gen_obs", "step"),
    *("spec", "_cached_spec", "metadata", "_saved_kwargs", "screen", "window", "clock"),
}

GENERATORS = np.random.Generator, np.random.RandomState, random.Random
GENERATOR_DEPTH = 4
LONGEST_CONTAINER = 64
_ONE_OUTCOME: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def may_snapshot(env: Any) -> bool:
    """The user's code may change what a snapshot leaves out. Atari's lacks the sticky action."""
    is_known = type(env.unwrapped).__module__.startswith(FAMILIES)
    return is_known and all(map(is_library_code, layers(env))) and not _is_sticky(env)


def _is_sticky(env: Any) -> bool:
    return is_atari(env) and env.unwrapped.ale.getFloat("repeat_action_probability") > 0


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
        emulator = env.unwrapped.ale.cloneState(include_rng=True) if is_atari(env) else None
        return cls(buffer.getvalue(), emulator)

    def restore(self, env: Any) -> tuple[Any, Any]:
        """The observation and the info of that moment."""
        own = list(layers(env))

        class Unpickler(pickle.Unpickler):
            persistent_load = staticmethod(own.__getitem__)

        attributes, observation, info = Unpickler(io.BytesIO(self.content)).load()
        for layer, saved in zip(own, attributes, strict=True):
            vars(layer).update(saved)
        if self.emulator is not None:
            env.unwrapped.ale.restoreState(self.emulator)
        return observation, info


def _changing_attributes(layer: Any) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(layer).items()
        if name not in FIXED and not isinstance(value, FunctionType | gym.Space)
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
    if emulator_noise is not None:
        ale = env.unwrapped.ale
        game = ale.cloneState(include_rng=False)
        ale.restoreState(emulator_noise)
        ale.restoreState(game)


def noise_mark(env: Any) -> Hashable:
    """It changes when a number is drawn from the environment's generators or the global ones."""
    if _is_sticky(env):
        return object()
    # A toy text task draws even where its table has one outcome.
    is_certain = has_transition_table(env) and _has_one_outcome(env.unwrapped)
    return generator_states(env, env.unwrapped.np_random if is_certain else None)


def generator_states(env: Any, but: Any = None) -> Hashable:
    """Of the generators that the environment holds, and of the global ones."""
    generators = [g for g in _held_generators(env) if g is not but]
    return hash(pickle.dumps(list(map(_state, (*generators, np.random, random)))))


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    state = generator.get_state() if hasattr(generator, "get_state") else generator.getstate()
    return state.numpy() if _is_torchs(generator) else state


def _is_torchs(thing: Any) -> bool:
    return isinstance(thing, getattr(sys.modules.get("torch"), "Generator", ()))


def has_transition_table(env: Any) -> bool:
    """Is it a toy text task, whose observation is its whole state?"""
    core = env.unwrapped
    is_hidden = getattr(core, "fickle_passenger", False)
    return may_snapshot(env) and hasattr(core, "P") and _is_plain(env) and not is_hidden


def _has_one_outcome(core: Any) -> bool:
    if core not in _ONE_OUTCOME:
        outcomes = (own for by_action in core.P.values() for own in by_action.values())
        _ONE_OUTCOME[core] = all(sum(one[0] > 0 for one in own) == 1 for own in outcomes)
    return _ONE_OUTCOME[core]


def _is_plain(env: Any) -> bool:
    wrappers = gym.wrappers
    plain = Resumed, wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker
    return all(isinstance(layer, plain) for layer in list(layers(env))[:-1])


def _held_generators(env: Any) -> list[Any]:
    depth = 1 if all(map(is_library_code, layers(env))) else GENERATOR_DEPTH
    return list({id(g): g for layer in layers(env) for g in _generators(layer, depth)}.values())


def _generators(thing: Any, depth: int) -> Iterator[Any]:
    """Also those inside spaces, closures, short containers and further objects."""
    if isinstance(thing, random.SystemRandom):  # It has no state.
        return
    if isinstance(thing, GENERATORS) or _is_torchs(thing):
        yield thing
    elif depth and not isinstance(thing, type | ModuleType):
        parts = _parts(thing)
        if len(parts) <= LONGEST_CONTAINER or isinstance(thing, gym.Env):
            for part in parts.values() if isinstance(parts, dict) else parts:
                yield from _generators(part, depth - 1) if not isinstance(part, gym.Env) else ()


def _parts(thing: Any) -> Any:
    if isinstance(thing, FunctionType):
        return [*gc.get_referents(*thing.__closure__ or ()), *(thing.__defaults__ or ())]
    if isinstance(thing, partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if isinstance(thing, MethodType | BuiltinMethodType):
        return [thing.__self__]
    return thing if isinstance(thing, list | tuple | dict) else getattr(thing, "__dict__", ())


def emulator_noise(env: Any, seed: int) -> Any:
    """A state that carries Atari's generator, which only loading the game can seed.

    None if the environment has no sticky actions. This resets it.
    """
    if not _is_sticky(env):
        return None
    env.unwrapped.reset(seed=seed)
    return env.unwrapped.ale.cloneState(include_rng=True)


def situation(env: Any) -> Hashable | None:
    """All that decides the episode's future but the time; None where that is not known."""
    core = env.unwrapped
    if not may_snapshot(env) or not _is_plain(env):
        return None
    if is_minigrid(env) and not hasattr(core, "instrs"):  # BabyAI's missions have stages.
        held = core.carrying and core.carrying.encode()
        return core.grid.encode().tobytes(), *core.agent_pos, core.agent_dir, held
    return int(core.s) if hasattr(core, "P") else None
