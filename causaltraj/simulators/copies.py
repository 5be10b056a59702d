"""Taking one environment out of a vector of like copies, where it can be replayed and forked."""

import dataclasses
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import TransformObservation

from causaltraj.core.caches import fingerprint
from causaltraj.simulators.probes import own_global_noise
from causaltraj.simulators.sb3_envs import StackedFrames
from causaltraj.tasks.recognition import layers

# They change nothing that a policy sees, or nothing that it is not given anyway.
PLAIN_WRAPPERS = (
    *("RecordEpisodeStatistics", "DictInfoToList", "RecordVideo", "HumanRendering"),
    *("VecMonitor", "VecCheckNan", "VecVideoRecorder"),
)
# An episode monitor holds the time and the file at which it began.
MONITOR_STATE = {"t_start", "episode_start_time"}


def one_copy(envs: Any, are_known_alike: bool) -> Any:
    """The rest is closed. None, with nothing closed, if no one copy can stand for all lanes."""
    kind = type(envs).__name__
    if kind in PLAIN_WRAPPERS:
        return one_copy(envs.env if isinstance(envs, VectorWrapper) else envs.venv, are_known_alike)
    if kind == "VecFrameStack":
        env = one_copy(envs.venv, are_known_alike)
        return env and StackedFrames(env, envs.stacked_obs.n_stack, _order_of(envs.stacked_obs))
    if kind == "VecTransposeImage":
        env = one_copy(envs.venv, are_known_alike)
        return env and TransformObservation(
            env, lambda seen: envs.transpose_observations(seen), envs.observation_space
        )
    # A subclass may do more than step its copies, and options may be waiting for their reset.
    is_plain_dummy = kind == "DummyVecEnv" and not any(envs._options)
    has_copies = type(envs) is SyncVectorEnv or is_plain_dummy
    if not (has_copies and (are_known_alike or _are_alike(envs.envs))):
        return None
    for other in envs.envs[1:]:
        other.close()
    return envs.envs[0]


def _order_of(stack: Any) -> Any:
    """The `channels_order` that made this stack."""
    if parts := getattr(stack, "sub_stacked_observations", None):
        return {key: _order_of(part) for key, part in parts.items()}
    return "first" if stack.channels_first else "last"


def _are_alike(copies: Sequence[Any]) -> bool:
    with own_global_noise(), suppress(Exception):
        return len(copies) == 1 or len(set(map(_description, copies))) == 1
    return False


def _description(env: Any) -> Any:
    """Its first observation from a fixed seed, and what its layers then hold."""
    observation, _ = env.reset(seed=0)
    return fingerprint(observation), json.dumps(list(layers(env)), default=_plain, skipkeys=True)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if hasattr(value, "unwrapped") or dataclasses.is_dataclass(value):
        held = {name: own for name, own in vars(value).items() if name not in MONITOR_STATE}
        return type(value).__name__, {**held, "env": None}
    cells = getattr(value, "__closure__", None) or ()
    numbers = [cell.cell_contents for cell in cells if np.isscalar(cell.cell_contents)]
    return type(value).__name__, numbers
