"""The verb `load_policy`."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from causaltraj.core.checks import check_seed
from causaltraj.core.errors import InputError
from causaltraj.core.files import existing_file
from causaltraj.core.specs import is_spec, load_spec, name_of
from causaltraj.policies.actors import Network
from causaltraj.policies.onnx_policy import ONNX_SPEC, OnnxPolicy
from causaltraj.policies.q_table import QTable
from causaltraj.policies.sb3_policy import Sb3Policy, is_sb3_model
from causaltraj.policies.torch_policy import TORCH_SUFFIXES, TorchPolicy, is_torch_module


def load_policy(
    policy: Any, *, stochastic: bool = False, vec_normalize: Any = None, seed: int = 0
) -> Any:
    """Load an `.onnx` file, a Stable-Baselines3 or torch model, a Q-table, or `file.py:name`.

    A `.zip`, `.pt` or `.py` file runs code when loaded. So does a VecNormalize file.

    Args:
        policy: A path, a spec, a model, a function, or an object with `act_batch`. An ONNX
            file's output can be named, and its kind too: `agent.onnx:OUTPUT[=KIND]`.
        stochastic: Sample the actions of an ONNX or SB3 policy, instead of taking the top one.
        vec_normalize: An SB3 policy's `VecNormalize` statistics, or their file.
        seed: Seeds the sampling when you call the policy yourself.
    """
    check_seed(seed)
    if isinstance(policy, str | PathLike):
        path = Path(policy)
        if path.suffix.lower() == ".zip":
            return Sb3Policy(existing_file(path), stochastic, seed, vec_normalize)
        if path.suffix.lower() in (*TORCH_SUFFIXES, ".npy"):
            policy = existing_file(path)
        elif path.suffix == ".py":
            policy = f"{name_of(policy)}:act"
        if path.suffix.lower() == ".npy":
            policy = QTable(policy, stochastic, seed)
        elif path.suffix.lower() in TORCH_SUFFIXES:
            policy = TorchPolicy(policy, stochastic, seed)
        elif spec := ONNX_SPEC.fullmatch(name_of(policy)):
            policy = OnnxPolicy(spec, stochastic, seed)
        elif is_spec(name_of(policy)):
            policy = load_spec(name_of(policy), is_policy=True)
            if isinstance(policy, Path):
                return load_policy(
                    policy, stochastic=stochastic, vec_normalize=vec_normalize, seed=seed
                )
        else:
            raise InputError(
                f"Cannot tell what kind of policy {path} is. Name an .onnx file, a "
                "Stable-Baselines3 .zip, a TorchScript .pt, a Q-table's .npy, or a function as "
                "file.py:name or module:name."
            )
    if is_sb3_model(policy):
        return Sb3Policy(policy, stochastic, seed, vec_normalize)
    if isinstance(policy, np.ndarray):
        policy = QTable(policy, stochastic, seed)
    elif is_torch_module(policy):
        policy = TorchPolicy(policy, stochastic, seed)
    if vec_normalize is not None:
        raise InputError(
            "vec_normalize goes with a Stable-Baselines3 model or .zip, at the moment that is "
            "loaded. Any other policy must do its own normalizing."
        )
    if isinstance(policy, type):
        policy = _instance(policy)
    if not callable(policy) and not hasattr(policy, "act_batch"):
        raise InputError(
            f"A {type(policy).__name__} is not a policy. Give a function of the observation, an "
            "object with act_batch, an .onnx file or a Stable-Baselines3 model."
        )
    if stochastic and not isinstance(policy, Network):
        raise InputError(
            "stochastic applies to ONNX and Stable-Baselines3 policies. Your own policy samples "
            "by itself: give it an act_batch method, which receives seeded generators."
        )
    return policy


def _instance(kind: type) -> Any:
    try:
        return kind()
    except TypeError as error:
        raise InputError(f"Name an instance of {kind.__name__}, not the class: {error}") from error
