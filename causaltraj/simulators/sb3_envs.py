"""Environments as Stable-Baselines3 sets them up: stacked, and ended by a lost life."""

from typing import Any

import gymnasium as gym
import numpy as np

from causaltraj.core.batches import map_leaves
from causaltraj.core.errors import import_extra
from causaltraj.core.types import Array
from causaltraj.states.features import is_image


class StackedFrames(gym.Wrapper[Any, Any, Any, Any]):
    """What `VecFrameStack` does, by its own code, for one environment."""

    def __init__(self, env: Any, count: int, channels_order: Any = None) -> None:
        super().__init__(env)
        stacking = import_extra("stable_baselines3.common.vec_env", "sb3")
        self._stack = stacking.StackedObservations(1, count, env.observation_space, channels_order)
        self.observation_space = self._stack.stacked_observation_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        observation, info = self.env.reset(seed=seed, options=options)
        return map_leaves(_first, self._stack.reset(map_leaves(_batch, observation))), info

    def step(self, action: Any) -> Any:
        observation, *rest = self.env.step(action)
        stacked, _ = self._stack.update(map_leaves(_batch, observation), [False], [{}])
        return map_leaves(_first, stacked), *rest


def _batch(value: Any) -> Array:
    return np.asarray(value)[None]


def _first(batch: Array) -> Array:
    return batch[0].copy()


def frames_to_stack(given: Any, wanted: Any) -> int:
    """How many observations of the space `given` make one of `wanted`; 1 if no stack does."""
    if isinstance(given, gym.spaces.Dict) and isinstance(wanted, gym.spaces.Dict):
        counts = {frames_to_stack(given.spaces.get(key), part) for key, part in wanted.items()}
        return counts.pop() if len(counts) == 1 else 1
    if not (
        isinstance(given, gym.spaces.Box) and isinstance(wanted, gym.spaces.Box) and given.shape
    ):
        return 1
    count = wanted.low.size // given.low.size
    axis = int(np.argmin(given.shape)) if is_image(given.shape) else -1
    stacked = np.repeat(given.low, count, axis)
    if is_image(given.shape):  # SB3 moves an image's channels itself.
        return count if sorted(stacked.shape) == sorted(wanted.shape) else 1
    return count if np.array_equal(stacked, wanted.low) else 1


class WholeResets(gym.Wrapper[Any, Any, Any, Any]):
    """`EpisodicLifeEnv` goes on with the old game at a reset. Episodes must be independent."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self.env.set_wrapper_attr("was_real_done", True)
        return self.env.reset(seed=seed, options=options)


class WholeGames(gym.Wrapper[Any, Any, Any, Any]):
    """The Zoo resets its wrappers at each lost life, and scores the whole game."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        has_lives = terminated and self.env.has_wrapper_attr("was_real_done")
        if has_lives and not self.env.get_wrapper_attr("was_real_done"):
            observation, _ = self.env.reset()
            terminated = False
        return observation, reward, terminated, truncated, info
