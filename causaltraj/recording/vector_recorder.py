"""Wrappers that randomize and log inside the user's own loop over a vector environment."""

import copy
import inspect
from functools import wraps
from multiprocessing.util import Finalize
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from causaltraj.core.errors import InputError
from causaltraj.core.specs import name_of
from causaltraj.core.types import AnyPath, Array
from causaltraj.logs.settings import given_options
from causaltraj.policies.protocols import AbstractionLike
from causaltraj.recording.experiment import PILOT_STEPS, open_experiment
from causaltraj.simulators.vectors import autoreset_mode

CHANGING_WRAPPERS = gym.vector.VectorObservationWrapper, gym.vector.VectorActionWrapper


class VectorRecorder(gym.vector.VectorWrapper):
    """A `Recorder` for a Gymnasium vector environment or a Stable-Baselines3 `VecEnv`.

    Each step's info gains `followed_policy` and `action` (the one taken). An episode is written
    once all that began before it have ended, so that the log does not favour short ones.

    Args:
        envs: The vector environment to wrap, in any autoreset mode. Its arrays must be NumPy's.
        out: The log's folder. One that was recorded with the same settings is extended.
        design: `state` (a coin per state and episode) or `step` (a coin per step).
        mutation_rate: The probability of the default action.
        default_action: `random`, `repeat`, or a fixed action.
        action_mask: Keep default actions to those that the action mask allows, as in `collect`.
        abstraction: What makes two observations the same state: a built-in's name, or your code.
        features: Numbers to keep for every step. By default, the observation if it has floats.
        seed: The seed of the coins. By default each new log draws its own and records it.
    """

    def __init__(
        self,
        envs: Any,
        out: AnyPath,
        *,
        design: str = "state",
        mutation_rate: float = 0.2,
        default_action: Any = "random",
        action_mask: bool = False,
        abstraction: AbstractionLike = "auto",
        features: Any = None,
        seed: int | None = None,
    ) -> None:
        options = given_options(locals())
        if not isinstance(envs, gym.vector.VectorEnv):
            raise InputError(
                f"Expected a vector environment, not {type(envs).__name__}. For one environment, "
                "use Recorder."
            )
        super().__init__(envs)
        self._mode = autoreset_mode(envs) or AutoresetMode.NEXT_STEP
        self._has_ended = np.zeros(envs.num_envs, bool)
        self._info: dict[str, Any] = {}
        spaces = envs.single_observation_space, envs.single_action_space
        self._experiment = open_experiment(
            envs.unwrapped.spec,
            _is_changed(envs),
            name_of(envs.unwrapped),
            spaces,
            envs.num_envs,
            out,
            options | {"design": design, "mutation_rate": mutation_rate, "seed": seed},
            self._random_play,
        )
        # Unlike atexit, this also runs when the recorder is dropped, and in a worker process.
        self._finish = Finalize(self, self._experiment.close, exitpriority=0)

    # So that help() shows the real parameters.
    @wraps(__init__, assigned=())  # type: ignore[misc]
    def __new__(cls, envs: Any = None, *arguments: Any, **options: Any) -> Any:
        if hasattr(envs, "env_method"):
            from causaltraj.recording.sb3_recorder import VecEnvRecorder

            bound = inspect.signature(cls.__init__).bind(None, envs, *arguments, **options)
            bound.apply_defaults()
            return VecEnvRecorder(bound.arguments)
        return super().__new__(cls)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        chosen = (options or {}).get("reset_mask")
        chosen = None if chosen is None else np.array(chosen, bool)
        observations, self._info = self.env.reset(seed=seed, options=options)
        if chosen is None:
            self._experiment.restart(observations)
        else:
            self._experiment.see(observations, chosen)
        self._has_ended[slice(None) if chosen is None else chosen] = False
        return observations, self._info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        experiment = self._experiment
        taken, followed = experiment.choose(
            actions, self._masks() if experiment.needs_masks else None
        )
        observations, rewards, terminated, truncated, self._info = self.env.step(taken.copy())
        problem = experiment.record(rewards, terminated, truncated)
        ended = np.logical_or(terminated, truncated)
        # In next-step mode, the step after an end only resets, and belongs to no episode.
        by_mode = {AutoresetMode.NEXT_STEP: self._has_ended, AutoresetMode.SAME_STEP: ended}
        experiment.see(observations, by_mode.get(self._mode, np.zeros_like(ended)))
        self._has_ended = ended
        if problem:
            raise InputError(problem)
        everywhere = np.ones(self.num_envs, bool)
        told = {"followed_policy": followed, "action": taken}
        told |= {f"_{name}": everywhere for name in told}
        return observations, rewards, terminated, truncated, {**self._info, **told}

    def close(self, **options: Any) -> None:
        """Write what is left."""
        try:
            self._finish()
        finally:
            super().close(**options)

    def __enter__(self) -> "VectorRecorder":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _masks(self) -> Any:
        if self._experiment.observed_masks is not None:
            return self._experiment.observed_masks
        if "action_mask" in self._info or not hasattr(self.env.unwrapped, "call"):
            return self._info.get("action_mask")
        return np.array(self.env.unwrapped.call("action_masks"))

    def _random_play(self, seed: int) -> list[Any]:
        actions = copy.deepcopy(self.env.action_space)
        actions.seed(0)
        batches = [copy.deepcopy(self.env.reset(seed=0)[0])]
        for _ in range(PILOT_STEPS):
            observations, _, terminated, truncated, _ = self.env.step(actions.sample())
            ended: Array = np.logical_or(terminated, truncated)
            if self._mode is AutoresetMode.DISABLED and ended.any():
                observations, _ = self.env.reset(options={"reset_mask": ended})
            batches.append(copy.deepcopy(observations))
        self.env.reset(seed=seed)  # Or every recorder would go on with the same episodes.
        return batches


def _is_changed(envs: Any) -> bool:
    while isinstance(envs, gym.vector.VectorWrapper):
        if isinstance(envs, CHANGING_WRAPPERS):
            return True
        envs = envs.env
    return bool(envs.spec and envs.spec.kwargs.get("wrappers"))
