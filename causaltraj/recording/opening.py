"""Starting a vector recorder's experiment, whichever library steps the copies."""

import copy
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium as gym

from causaltraj.core.types import AnyPath
from causaltraj.logs.settings import SystemOptions
from causaltraj.recording.experiment import VectorExperiment
from causaltraj.simulators.environments import own_kwargs, own_max_steps

PILOT_STEPS = 200
VECTOR_KWARGS = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers", "max_episode_steps")


class _Spaces(gym.Env[Any, Any]):
    """Stands for one copy where only its spaces are known."""

    def __init__(self, spaces: tuple[Any, Any]) -> None:
        self.observation_space, self.action_space = spaces


def open_experiment(
    spec: Any,
    is_changed: bool,
    name: str,
    spaces: tuple[Any, Any],
    size: int,
    out: AnyPath,
    options: dict[str, Any],
    pilot: Callable[[int], list[Any]],
) -> VectorExperiment:
    """One of Gymnasium's own tasks is made once more, for the names of its numbers and actions."""
    experiment = [options.pop(key) for key in ("design", "mutation_rate", "seed")]
    single: Any = _Spaces(spaces)
    if spec is not None:
        name = spec.id
        single.spec = copy.copy(spec)
        single.spec.kwargs = {k: v for k, v in spec.kwargs.items() if k not in VECTOR_KWARGS}
        single.spec.max_episode_steps = spec.kwargs.get("max_episode_steps", spec.max_episode_steps)
    system = SystemOptions(
        **options, env_kwargs=own_kwargs(single), max_steps=own_max_steps(single)
    )
    if spec is not None and not is_changed and str(spec.entry_point).startswith("gymnasium.envs."):
        stock = gym.make(spec.id, **system.env_kwargs)
        single = stock if (stock.observation_space, stock.action_space) == spaces else single
    with closing(single):
        design, mutation_rate, seed = experiment
        return VectorExperiment(
            single, name, size, Path(out), system, design, mutation_rate, seed, pilot
        )
