"""Telling a stock task under its wrappers."""

import sys
from collections.abc import Iterator
from typing import Any

import gymnasium as gym


def layers(env: Any) -> Iterator[Any]:
    """The wrappers from the outside in, then the environment itself."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env
    yield env


def step_owner(layer: Any) -> type:
    """The class whose `step` this wrapper or environment has."""
    return next(kind for kind in type(layer).__mro__ if "step" in vars(kind))


def stock_task(env: Any) -> str:
    """The name of Gymnasium's class whose own `step` this environment has. Empty if none."""
    owner = step_owner(env.unwrapped)
    return owner.__name__ if owner.__module__.startswith("gymnasium.envs.") else ""


def is_atari(env: Any) -> bool:
    return hasattr(env.unwrapped, "ale")


def is_minigrid(env: Any) -> bool:
    module = sys.modules.get("minigrid.minigrid_env")
    return module is not None and isinstance(env.unwrapped, module.MiniGridEnv)
