"""Wrappers that randomize and log inside the user's own loop over a vector environment."""

import inspect
from collections.abc import Sequence
from functools import wraps
from multiprocessing.util import Finalize
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from causaltraj.core.batches import Tensors, as_array, infos_of, with_rows
from causaltraj.core.errors import InputError
from causaltraj.core.types import AnyPath, Array
from causaltraj.policies.protocols import AbstractionLike
from causaltraj.recording.copies import Copies
from causaltraj.recording.experiment import VectorExperiment, with_told
from causaltraj.recording.twins import stack_of
from causaltraj.simulators.lanes import FINAL_OBSERVATION_KEYS
from causaltraj.simulators.probes import OLD_API
from causaltraj.simulators.vectors import adapted, autoreset_mode, is_vector

MASK_OPTION, INDEX_OPTION = "reset_mask", "env_idx"  # Gymnasium's and ManiSkill's


class VectorRecorder(gym.vector.VectorWrapper):
    """A `Recorder` for a vector simulator: Gymnasium's, Stable-Baselines3's, EnvPool or your own.

    Each step's info gains `followed_policy`, `propensity`, `state` and `action` (the one taken).
    An episode is written once all that began before it have ended, so that the log does not favour
    short ones. None waits for an episode that has outlasted all the others.

    Args:
        envs: The vector environment to wrap, in any autoreset mode. It may work on tensors.
        out: The log's folder. One that was recorded with the same settings is extended.
        design: `state` (a coin per state and episode) or `step` (a coin per step).
        mutation_rate: The probability of the default action.
        default_action: `random`, `repeat`, or a fixed action.
        action_mask: Keep default actions to those that the action mask allows, as in `collect`.
        abstraction: What makes two observations the same state: a built-in's name, or your code.
        features: Numbers to keep for every step. By default, the observation if it has floats.
        feature_names: What rules and bins call those numbers, or the observation's.
        action_names: A name for each discrete action, or for each number of any other.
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
        feature_names: Sequence[str] | None = None,
        action_names: Sequence[str] | None = None,
        seed: int | None = None,
    ) -> None:
        given = dict(locals())
        if not is_vector(envs):
            raise InputError(
                f"Expected a vector environment, not {type(envs).__name__}. For one environment, "
                "use Recorder."
            )
        self._is_gymnasium = isinstance(envs, gym.vector.VectorEnv)
        super().__init__(envs if self._is_gymnasium else gym.vector.VectorEnv())
        self.env = envs
        lanes = adapted(envs)
        self._size = lanes.count
        self._is_pool = hasattr(envs, "async_reset")
        self._mode = AutoresetMode.NEXT_STEP if self._is_pool else autoreset_mode(envs)
        self._tensors = Tensors()
        self._shown: tuple[Any, Any] | None = None  # the last observations and infos
        spaces = lanes.observation_space, lanes.action_space
        copies = Copies(envs, spaces, getattr(stack_of(envs)[-1], "spec", None))
        self._experiment = VectorExperiment(copies, self._size, given)
        # Unlike atexit, this also runs when the recorder is dropped, and in a worker process.
        self._finish = Finalize(self, self._experiment.close, exitpriority=0)

    # So that help() shows the real parameters.
    @wraps(__init__, assigned=())  # type: ignore[misc]
    def __new__(cls, envs: Any = None, *arguments: Any, **options: Any) -> Any:
        if hasattr(type(envs), "env_method"):
            from causaltraj.recording.sb3_recorder import VecEnvRecorder

            bound = inspect.signature(cls.__init__).bind(None, envs, *arguments, **options)
            bound.apply_defaults()
            return VecEnvRecorder(bound.arguments)
        return super().__new__(cls)

    def __getattr__(self, name: str) -> Any:
        """A simulator of another kind has more that its users need, such as its `device`."""
        layers = () if name.startswith("_") else stack_of(vars(self).get("env"))
        for layer in layers:
            if hasattr(layer, name):
                return getattr(layer, name)
        raise AttributeError(name)

    def reset(self, *arguments: Any, **keywords: Any) -> tuple[Any, Any]:
        """Takes what the simulator's own does."""
        if not self._finish.still_active():  # It was closed, or this process is a fork.
            self._experiment.reopen()
            self._finish = Finalize(self, self._experiment.close, exitpriority=0)
        options = dict(keywords.get("options") or {})
        places = arguments[0] if arguments and self._is_pool else keywords.get("env_id")
        named = places, keywords.get("env_ids"), options.pop(INDEX_OPTION, None)
        indices = next((as_array(own) for own in named if own is not None), None)
        chosen = np.ones(self._size, bool)
        if (mask := options.pop(MASK_OPTION, None)) is not None:
            chosen = as_array(mask, bool).copy()
        elif indices is not None:
            chosen = np.isin(np.arange(self._size), indices)
        observations, infos = self.env.reset(*arguments, **keywords)
        self._tensors.note(observations)
        self._experiment.restart(chosen, self._seeds(keywords.get("seed")), [options] * self._size)
        if self._is_pool and indices is not None:  # It shows only those lanes.
            self._see(*self._among_all(observations, infos))
            return observations, infos
        self._see(observations, infos if chosen.all() else self._merged(chosen, infos))
        return observations, with_told(infos, self._experiment.told(), self._is_gymnasium)

    def step(self, actions: Any, env_id: Any = None) -> tuple[Any, Any, Any, Any, Any]:
        """`env_id` is EnvPool's, and must name all lanes in their order."""
        if env_id is not None and not np.array_equal(env_id, np.arange(self._size)):
            raise InputError("A recorder steps all lanes together. Leave out env_id.")
        experiment = self._experiment
        had_ended = experiment.has_ended
        told = experiment.choose(actions)
        if len(result := self.env.step(self._like(actions, told["action"]))) == 4:
            raise InputError(f"Cannot record the environment. {OLD_API}")
        observations, rewards, *flags, infos = result
        terminated, truncated = (experiment.column(own, "flags", bool) for own in flags)
        problem = experiment.record(rewards, terminated, truncated)
        ended = experiment.has_ended
        if self._mode is None and ended.any():
            self._mode = self._undeclared_mode(infos)
        # In next-step mode, the step after an end only resets, and belongs to no episode.
        by_mode = {AutoresetMode.NEXT_STEP: had_ended, AutoresetMode.SAME_STEP: ended}
        self._see(observations, infos, self._mode and by_mode.get(self._mode))
        if problem:
            raise InputError(problem)
        if self._tensors:
            told |= {name: self._tensors.restored(told[name]) for name in told.keys() - {"state"}}
        return observations, rewards, flags[0], flags[1], with_told(infos, told, self._is_gymnasium)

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

    def _see(self, observations: Any, infos: Any, are_new: Array | None = None) -> None:
        self._shown = observations, infos
        self._experiment.see(observations, infos, are_new)

    def _undeclared_mode(self, infos: Any) -> AutoresetMode:
        """Gymnasium's default is the next step. GPU simulators reset in the same one."""
        is_same = not self._is_gymnasium or any(key in infos for key in FINAL_OBSERVATION_KEYS)
        return AutoresetMode.SAME_STEP if is_same else AutoresetMode.NEXT_STEP

    def _seeds(self, seed: Any) -> Sequence[Any]:
        """As Gymnasium hands them to its copies."""
        if seed is None:
            return [None] * self._size
        return range(seed, seed + self._size) if np.ndim(seed) == 0 else seed

    def _merged(self, chosen: Array, infos: Any) -> Any:
        """A reset of some copies tells nothing of the others."""
        if self._shown is None:
            return infos
        lanes = np.arange(self._size)
        old, new = (infos_of(own, lanes, self._size) for own in (self._shown[1], infos))
        return [new[lane] if chosen[lane] else old[lane] for lane in lanes]

    def _among_all(self, observations: Any, infos: Any) -> tuple[Any, Any]:
        if self._shown is None:
            return observations, infos
        return with_rows(self._shown, infos["env_id"], (observations, infos))

    def _like(self, given: Any, actions: Array) -> Any:
        """A copy, since a simulator may clip in place. A tensor keeps its kind, place and shape."""
        is_tensor = hasattr(given, "new_tensor")
        return given.new_tensor(actions).reshape(given.shape) if is_tensor else actions.copy()
