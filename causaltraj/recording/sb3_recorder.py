"""The vector recorder as a Stable-Baselines3 wrapper."""

import copy
from multiprocessing.util import Finalize
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnvWrapper

from causaltraj.core.errors import InputError
from causaltraj.core.specs import name_of
from causaltraj.logs.settings import given_options
from causaltraj.recording.experiment import PILOT_STEPS, open_experiment


class VecEnvRecorder(VecEnvWrapper):
    """A `VecEnv` resets a copy in the step that ends its episode."""

    def __init__(self, given: dict[str, Any]) -> None:
        """`given` holds the arguments of `VectorRecorder` by name."""
        envs = given["envs"]
        super().__init__(envs)
        self._infos: Any = ()
        self._experiment = open_experiment(
            envs.get_attr("spec", 0)[0] if envs.has_attr("spec") else None,
            isinstance(envs, VecEnvWrapper),
            name_of(envs.unwrapped),
            (envs.observation_space, envs.action_space),
            envs.num_envs,
            given["out"],
            given_options(given) | {key: given[key] for key in ("design", "mutation_rate", "seed")},
            self._random_play,
        )
        self._finish = Finalize(self, self._experiment.close, exitpriority=0)

    def reset(self) -> Any:
        observations = self.venv.reset()
        self._infos = self.venv.unwrapped.reset_infos
        self._experiment.restart(observations)
        return observations

    def step_async(self, actions: Any) -> None:
        masks = self._masks() if self._experiment.needs_masks else None
        self._taken, self._followed = self._experiment.choose(actions, masks)
        self.venv.step_async(self._taken.copy())

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        truncated = dones & np.array([info.get("TimeLimit.truncated", False) for info in infos])
        problem = self._experiment.record(rewards, dones & ~truncated, truncated)
        self._experiment.see(observations, np.array(dones, bool))
        resets = self.venv.unwrapped.reset_infos
        self._infos = [resets[n] if done else infos[n] for n, done in enumerate(dones)]
        if problem:
            raise InputError(problem)
        told = zip(infos, self._followed.tolist(), self._taken, strict=True)
        infos = [{**info, "followed_policy": flag, "action": action} for info, flag, action in told]
        return observations, rewards, dones, infos

    def close(self) -> None:
        try:
            self._finish()
        finally:
            self.venv.close()

    def __enter__(self) -> "VecEnvRecorder":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _masks(self) -> Any:
        if self._experiment.observed_masks is not None:
            return self._experiment.observed_masks
        if all("action_mask" in info for info in self._infos):
            return np.array([info["action_mask"] for info in self._infos])
        return (
            np.array(self.venv.env_method("action_masks"))
            if self.venv.has_attr("action_masks")
            else None
        )

    def _random_play(self, seed: int) -> list[Any]:
        space = copy.deepcopy(self.action_space)
        space.seed(0)
        self.venv.seed(0)
        batches = [copy.deepcopy(self.venv.reset())]
        for _ in range(PILOT_STEPS):
            actions = np.array([space.sample() for _ in range(self.num_envs)])
            batches.append(copy.deepcopy(self.venv.step(actions)[0]))
        self.venv.seed(seed)
        return batches
