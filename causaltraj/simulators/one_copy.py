"""One environment, from a factory that gives a Gymnasium vector environment."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from causaltraj.core.errors import InputError

PLAIN_WRAPPERS = ("RecordEpisodeStatistics", "DictInfoToList", "RecordVideo", "HumanRendering")


def one_copy(envs: Any) -> Any:
    while isinstance(envs, gym.vector.VectorWrapper) and type(envs).__name__ in PLAIN_WRAPPERS:
        envs = envs.env
    if isinstance(envs, SyncVectorEnv):
        for other in envs.envs[1:]:
            other.close()
        return envs.envs[0]
    if envs.num_envs == 1 and not isinstance(envs, AsyncVectorEnv):
        return _Unbatched(envs)
    envs.close()
    if isinstance(envs, AsyncVectorEnv):
        return envs.env_fns[0]()
    raise InputError(
        f"The {envs.num_envs:,} copies of a {type(envs).__name__} cannot be played one by one. "
        "Make it with one copy, or record your own loop over it with VectorRecorder."
    )


class _Unbatched(gym.Env[Any, Any]):
    def __init__(self, envs: Any) -> None:
        self.envs = envs
        self.observation_space = envs.single_observation_space
        self.action_space = envs.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        return self._first(*self.envs.reset(seed=seed, options=options))

    def step(self, action: Any) -> Any:
        empty: Any = create_empty_array(self.action_space, 1)
        actions = concatenate(self.action_space, [action], empty)
        observations, rewards, terminated, truncated, infos = self.envs.step(actions)
        observation, info = self._first(observations, infos)
        if info.get("final_obs") is not None:  # It has reset itself already.
            observation, info = info["final_obs"], info.get("final_info") or {}
        return observation, rewards[0], terminated[0], truncated[0], info

    def close(self) -> None:
        self.envs.close()

    def _first(self, observations: Any, infos: Any) -> tuple[Any, dict[str, Any]]:
        observation = next(iterate(self.envs.observation_space, observations))
        return copy.deepcopy(observation), _first_info(infos)


def _first_info(infos: dict[str, Any]) -> dict[str, Any]:
    first = {}
    for name, values in infos.items():
        if name.startswith("_"):  # Says which copies have the key.
            continue
        if isinstance(values, dict):
            first[name] = _first_info(values)
        else:
            first[name] = values[0] if np.ndim(values) else values
    return first
