"""Signs that the agent which is studied is not the one that was trained."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from causaltraj.core.errors import InputError, warn
from causaltraj.core.text import number
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.actors import Network
from causaltraj.policies.sb3_policy import Sb3Policy
from causaltraj.policies.zoo_settings import ZooSettings
from causaltraj.simulators.as_trained import added_wrappers, needed_wrappers, with_needed_wrappers
from causaltraj.simulators.making import EnvMaker
from causaltraj.simulators.zoo_wrappers import is_for_training
from causaltraj.tasks.recognition import layers

LAST_EPISODES = 30
MIN_EPISODES = 5
FAR_SHARE = 0.25
FAR_ERRORS = 3


def sb3_model_in(policy: Any) -> Sb3Policy | None:
    """Also within a patched or pruned policy, which sees what that does."""
    while hasattr(policy, "takes_info") and hasattr(policy, "_policy"):
        policy = policy._policy
    return policy if isinstance(policy, Sb3Policy) else None


def tell_of_settings(zoo: ZooSettings, make_env: EnvMaker, kwargs: Mapping[str, Any]) -> None:
    """`kwargs` are those that were taken from the settings."""
    left = {key: value for key, value in zoo.env_kwargs.items() if key not in make_env.kwargs}
    applied = [
        *map(str, added_wrappers(make_env)),
        *(f"{key}={value!r}" for key, value in kwargs.items()),
    ]
    left_out = [wrapper.name for wrapper in zoo.wrappers if is_for_training(wrapper)]
    if applied or left_out or left:
        warn(
            f"Following {zoo.path}."
            + f" Applied: {', '.join(applied)}." * bool(applied)
            + f" Left out, as only for training: {', '.join(left_out)}." * bool(left_out)
            + f" Left to your own code, which makes the environment: {left}." * bool(left)
        )


def refuse_other_wrappers(default: Any, make_env: EnvMaker) -> None:
    """A default policy acts in the policy's own episodes, so it can have no wrappers of its own."""
    if (model := sb3_model_in(default)) is None or model.zoo is None:
        return
    own = with_needed_wrappers(make_env, model.zoo, model.observation_space)
    needed = list(map(str, needed_wrappers(model.zoo)))
    is_among = all(str(wrapper) in needed for wrapper in added_wrappers(make_env))
    has_kwargs = model.zoo.env_kwargs.keys() <= make_env.kwargs.keys()
    if own.wrappers != make_env.wrappers or not is_among or not has_kwargs:
        raise InputError(
            f"The default policy {model.name} acts in the policy's episodes, but {model.zoo.path} "
            "names other wrappers or env_kwargs than they have. Choose one that was trained alike."
        )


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
