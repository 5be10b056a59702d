"""Signs that the agent which is studied is not the one that was trained."""

from typing import Any

import gymnasium as gym
import numpy as np

from causaltraj.core.errors import warn
from causaltraj.core.text import number
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.actors import Network
from causaltraj.policies.sb3_policy import Sb3Policy
from causaltraj.tasks.recognition import layers

LAST_EPISODES = 30
MIN_EPISODES = 5
FAR_SHARE = 0.25
FAR_ERRORS = 3


def warn_of_doubts(policy: Any, env: Any, space: ActionSpace) -> None:
    for doubt in policy.doubts(space) if isinstance(policy, Network) else ():
        warn(doubt)
    normalizes = any(isinstance(layer, gym.wrappers.NormalizeObservation) for layer in layers(env))
    if normalizes and isinstance(policy, Sb3Policy) and policy.scales_observations:
        warn(
            f"Observations are normalized twice: by the VecNormalize statistics of {policy.name}, "
            "and by the environment's NormalizeObservation. Unless it was trained with both, this "
            "is another agent than yours. Leave out the wrapper."
        )


def warn_of_running_statistics(env: Any) -> None:
    for layer in layers(env):
        if getattr(layer, "update_running_mean", False) is True:
            warn(
                f"{type(layer).__name__} goes on updating its statistics, so each episode is "
                "scaled differently and none can be repeated. Load the statistics and set "
                "update_running_mean = False, or leave the wrapper out."
            )


def warn_if_below_training(policy: Any, max_steps: int | None, mean: float, episodes: int) -> None:
    """`mean` is the policy's own return here, over that many episodes."""
    recorded = policy.last_training_episodes if isinstance(policy, Sb3Policy) else []
    if len(recorded) < MIN_EPISODES or not episodes:
        return
    returns, lengths = np.transpose(recorded[-LAST_EPISODES:])
    if max_steps is not None and max_steps < lengths.mean():
        return
    error = returns.std(ddof=1) * np.sqrt(1 / len(returns) + 1 / episodes)
    if returns.mean() - mean > max(FAR_SHARE * abs(returns.mean()), FAR_ERRORS * error):
        warn(
            f"The policy returns {number(mean)} here, but {number(returns.mean())} in its last "
            f"{len(returns)} training episodes. Unless rewards or episodes are counted otherwise "
            "here, this is another agent than yours. Check the VecNormalize statistics "
            "(--vec-normalize), the wrappers, the environment's version, and --stochastic."
        )
