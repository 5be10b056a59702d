"""The vector recorder as a Stable-Baselines3 wrapper."""

from multiprocessing.util import Finalize
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnvWrapper

from causaltraj.core.errors import InputError
from causaltraj.recording.copies import Copies
from causaltraj.recording.experiment import VectorExperiment, with_told


class VecEnvRecorder(VecEnvWrapper):
    """A `VecEnv` resets a copy in the step that ends its episode."""

    def __init__(self, given: dict[str, Any]) -> None:
        """`given` holds the arguments of `VectorRecorder` by name."""
        envs = given["envs"]
        super().__init__(envs)
        spec = envs.get_attr("spec", 0)[0] if envs.has_attr("spec") else None
        copies = Copies(envs, (envs.observation_space, envs.action_space), spec)
        self._experiment = VectorExperiment(copies, envs.num_envs, given)
        self._finish = Finalize(self, self._experiment.close, exitpriority=0)

    def reset(self) -> Any:
        if not self._finish.still_active():  # It was closed, or this process is a fork.
            self._experiment.reopen()
            self._finish = Finalize(self, self._experiment.close, exitpriority=0)
        core = self.venv.unwrapped
        seeds, options = list(core._seeds), list(core._options)  # The reset uses them up.
        observations = self.venv.reset()
        self._experiment.restart(np.ones(self.num_envs, bool), seeds, options)
        self._experiment.see(observations, core.reset_infos)
        return observations

    def step_async(self, actions: Any) -> None:
        self._told = self._experiment.choose(actions)
        self.venv.step_async(self._told["action"].copy())

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        ended = self._experiment.column(dones, "flags", bool)
        truncated = ended & [bool(info.get("TimeLimit.truncated")) for info in infos]
        problem = self._experiment.record(rewards, ended & ~truncated, truncated)
        resets = self.venv.unwrapped.reset_infos
        current = [resets[lane] if done else infos[lane] for lane, done in enumerate(ended)]
        self._experiment.see(observations, current, ended)
        if problem:
            raise InputError(problem)
        return observations, rewards, dones, with_told(infos, self._told)

    def close(self) -> None:
        try:
            self._finish()
        finally:
            self.venv.close()

    def __enter__(self) -> "VecEnvRecorder":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
