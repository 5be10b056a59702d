"""The RL Zoo's wrappers that are for particular stock tasks."""

from importlib import import_module
from typing import Any

import gymnasium as gym
import numpy as np

from causaltraj.core.errors import InputError, import_extra
from causaltraj.tasks.recognition import stock_task

VELOCITIES = {
    "CartPoleEnv": [1, 3],
    "MountainCarEnv": [1],
    "Continuous_MountainCarEnv": [1],
    "PendulumEnv": [2],
    "LunarLander": [2, 3, 5],
}
WITHOUT_VELOCITIES = "NoVel-v"  # in the ids under which the Zoo registers those tasks, masked
GRID_PACKAGES = ("minigrid", "gym_minigrid")
GRID_VIEWS = (
    *("FlatObsWrapper", "ImgObsWrapper", "FullyObsWrapper", "OneHotPartialObsWrapper"),
    *("RGBImgObsWrapper", "RGBImgPartialObsWrapper", "ViewSizeWrapper"),
)


def without_velocities(env: Any) -> Any:
    if (task := stock_task(env)) not in VELOCITIES:
        raise InputError(
            "The policy was trained without velocities, and those of this environment are not "
            "known. Add the MaskVelocityWrapper that it was trained with (--wrapper)."
        )
    is_kept = ~np.isin(np.arange(env.observation_space.shape[0]), VELOCITIES[task])
    return gym.wrappers.TransformObservation(env, lambda seen: seen * is_kept, None)


def grid_view(name: str, env: Any, **kwargs: Any) -> Any:
    return getattr(import_module("minigrid.wrappers"), name)(env, **kwargs)


def atari_view(env: Any, **kwargs: Any) -> Any:
    """Clipped rewards are for training."""
    wrappers = import_extra("stable_baselines3.common.atari_wrappers", "sb3")
    return wrappers.AtariWrapper(env, **kwargs | {"clip_reward": False})
