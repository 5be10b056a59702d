"""The wrappers that the RL Zoo's settings may name. A name only ever picks from this table."""

import copy
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

from causaltraj.core.errors import import_extra
from causaltraj.policies.zoo_settings import NamedWrapper
from causaltraj.simulators.sb3_envs import StackedFrames, WholeGames
from causaltraj.tasks import zoo

Wrapper = gym.Wrapper[Any, Any, Any, Any]
# Another package's class of a known name may do anything.
PACKAGES = (
    *("utils", "rl_zoo3", "sb3_contrib", "stable_baselines3", "gym", "gymnasium"),
    *zoo.GRID_PACKAGES,
)
# They change only the rewards that training got, or nothing that a model sees.
FOR_TRAINING = (
    *("DelayedRewardWrapper", "ClipRewardEnv", "ClipReward", "NormalizeReward", "TransformReward"),
    *("Monitor", "RecordEpisodeStatistics", "RecordVideo", "OrderEnforcing"),
    *("VecMonitor", "VecCheckNan", "VecTransposeImage", "VecVideoRecorder"),
)


class History(Wrapper):
    """Shows the last observations and then the last actions, oldest first and padded with zeros."""

    def __init__(self, env: Any, horizon: int = 2) -> None:
        super().__init__(env)
        space = env.observation_space
        self._is_keyed = isinstance(space, gym.spaces.Dict)
        own = space["observation"] if self._is_keyed else space
        self._blanks = [np.zeros_like(part.low) for part in (own, env.action_space)]
        self._past = [deque[Any](maxlen=horizon), deque[Any](maxlen=horizon)]
        self._horizon = horizon
        self._dtype = own.dtype
        low = np.concatenate([own.low] * horizon + [env.action_space.low] * horizon)
        high = np.concatenate([own.high] * horizon + [env.action_space.high] * horizon)
        whole = gym.spaces.Box(low, high, dtype=own.dtype)
        self.observation_space = (
            gym.spaces.Dict({**space, "observation": whole}) if self._is_keyed else whole
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        for past, blank in zip(self._past, self._blanks, strict=True):
            past.extend([blank] * self._horizon)
        observation, info = self.env.reset(seed=seed, options=options)
        return self._shown(observation), info

    def step(self, action: Any) -> Any:
        self._past[1].append(np.array(action, self._blanks[1].dtype))
        observation, *rest = self.env.step(action)
        return self._shown(observation), *rest

    def _shown(self, observation: Any) -> Any:
        own = observation["observation"] if self._is_keyed else observation
        self._past[0].append(np.array(own, self._dtype))
        whole = np.concatenate([*self._past[0], *self._past[1]])
        return {**observation, "observation": whole} if self._is_keyed else whole


class RepeatedActions(Wrapper):
    def __init__(self, env: Any, skip: int = 4) -> None:
        super().__init__(env)
        self._skip = skip

    def step(self, action: Any) -> Any:
        rewards = []
        for _ in range(self._skip):
            observation, reward, terminated, truncated, info = self.env.step(action)
            rewards.append(float(reward))
            if terminated or truncated:
                break
        return observation, sum(rewards), terminated, truncated, info


class SmoothedActions(Wrapper):
    """An exponential moving average, which starts at zero."""

    def __init__(self, env: Any, smoothing_coef: float = 0.0) -> None:
        super().__init__(env)
        self._kept = smoothing_coef

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self._average: Any = 0.0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        self._average = self._kept * self._average + (1 - self._kept) * np.asarray(action)
        return self.env.step(self._average)


class EndOnSuccess(Wrapper):
    """After so many successes in a row. The reward's offset is for training."""

    def __init__(self, env: Any, reward_offset: float = 0.0, n_successes: int = 1) -> None:
        super().__init__(env)
        self._needed = n_successes

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self._streak = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._streak = self._streak + 1 if info.get("is_success") else 0
        return observation, reward, terminated, truncated or self._streak >= self._needed, info


def _time_feature(env: Any, **kwargs: Any) -> Any:
    shield = gym.Wrapper[Any, Any, Any, Any](env)  # It writes into the space beneath it.
    shield.observation_space = copy.deepcopy(env.observation_space)
    return import_extra("sb3_contrib.common.wrappers", "sb3").TimeFeatureWrapper(shield, **kwargs)


def _resized(env: Any, shape: Any) -> Any:
    return wrappers.ResizeObservation(env, (shape, shape) if np.isscalar(shape) else tuple(shape))


def _stacked(env: Any, n_stack: int, channels_order: Any = None) -> Any:
    return StackedFrames(env, n_stack, channels_order)


def _stacked_by_gym(env: Any, num_stack: int, lz4_compress: bool = False) -> Any:
    return wrappers.FrameStackObservation(env, num_stack)


class Known(NamedTuple):
    make: Callable[..., Any]
    reshapes: bool = False  # the observations
    ends: bool = False  # episodes by a rule of its own
    skips: bool = False  # frames
    outermost: tuple[type, ...] = ()  # wrappers that it needs around all others
    aliases: tuple[str, ...] = ()  # of the class, in an environment that has it already


KNOWN = {
    "TimeFeatureWrapper": Known(_time_feature, reshapes=True),
    "HistoryWrapper": Known(History, reshapes=True),
    "HistoryWrapperObsDict": Known(History, reshapes=True),
    "FrameSkip": Known(RepeatedActions, skips=True),
    "ActionSmoothingWrapper": Known(SmoothedActions),
    "DoneOnSuccessWrapper": Known(EndOnSuccess, ends=True, aliases=("TruncatedOnSuccessWrapper",)),
    "TruncatedOnSuccessWrapper": Known(EndOnSuccess, ends=True),
    "MaskVelocityWrapper": Known(zoo.without_velocities),
    "AtariWrapper": Known(zoo.atari_view, reshapes=True, skips=True, outermost=(WholeGames,)),
    "VecFrameStack": Known(_stacked, reshapes=True, aliases=("StackedFrames",)),
    "FrameStack": Known(_stacked_by_gym, reshapes=True, aliases=("FrameStackObservation",)),
    "ResizeObservation": Known(_resized, reshapes=True),
    "YAMLCompatResizeObservation": Known(_resized, reshapes=True, aliases=("ResizeObservation",)),
    "GrayScaleObservation": Known(
        wrappers.GrayscaleObservation, reshapes=True, aliases=("GrayscaleObservation",)
    ),
    "TimeLimit": Known(wrappers.TimeLimit, ends=True),
    "MaxAndSkipObservation": Known(wrappers.MaxAndSkipObservation, skips=True),
    "RescaleAction": Known(wrappers.RescaleAction),
    "ClipAction": Known(wrappers.ClipAction),
    **{
        name: Known(getattr(wrappers, name), reshapes=True)
        for name in (
            *("FlattenObservation", "FilterObservation", "GrayscaleObservation"),
            *("FrameStackObservation", "TimeAwareObservation"),
        )
    },
    **{name: Known(partial(zoo.grid_view, name), reshapes=True) for name in zoo.GRID_VIEWS},
}


def known(wrapper: NamedWrapper) -> Known | None:
    return KNOWN.get(wrapper.name) if _is_stock(wrapper) else None


def is_for_training(wrapper: NamedWrapper) -> bool:
    return _is_stock(wrapper) and wrapper.name in FOR_TRAINING


def _is_stock(wrapper: NamedWrapper) -> bool:
    return wrapper.module.partition(".")[0] in PACKAGES


def wrapped(wrapper: NamedWrapper, env: Any) -> Any:
    return KNOWN[wrapper.name].make(env, **wrapper.kwargs)
