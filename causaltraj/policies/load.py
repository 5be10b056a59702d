"""The verb `load_policy`."""

import re
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from causaltraj.core.checks import check_choice, check_seed
from causaltraj.core.errors import InputError
from causaltraj.core.files import existing_file
from causaltraj.core.specs import is_spec, load_spec, name_of, spec_beside
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.actors import Network
from causaltraj.policies.compiled import CompiledProgram
from causaltraj.policies.memory import check_what_it_uses
from causaltraj.policies.onnx_policy import ONNX_SPEC, OnnxPolicy
from causaltraj.policies.outputs import KINDS
from causaltraj.policies.q_table import QTable
from causaltraj.policies.sb3_policy import Sb3Policy, is_sb3_model
from causaltraj.policies.torch_modules import evaluation_copy, module_and_method
from causaltraj.policies.torch_policy import TORCH_SUFFIXES, TorchPolicy

KIND_SUFFIX = re.compile(rf"(.*?):?=({'|'.join(KINDS)})", re.S)


def load_policy(
    policy: Any,
    *,
    stochastic: bool = False,
    vec_normalize: Any = None,
    kind: str | None = None,
    action_space: Any = None,
    seed: int = 0,
) -> Any:
    """Load an `.onnx` file, a Stable-Baselines3 or torch model, a Q-table, or `file.py:name`.

    A `.zip`, `.pt`, `.c` or `.py` file runs code when loaded. So does a VecNormalize file.

    Args:
        policy: A path, a spec, a model, a function, or an object with `act_batch` or
            `select_action`. An ONNX file's output can be named: `agent.onnx:OUTPUT`.
        stochastic: Sample the actions of a network, instead of taking the top one.
        vec_normalize: An SB3 policy's `VecNormalize` statistics, or their file.
        kind: How to read an ONNX or torch network's output: `logits`, `probs`, `action`,
            `squashed`, `mean`, `unit_mean` or `tanh_mean`. The same as `=KIND` after its name.
        action_space: The environment's, for when you call the policy yourself. A network then
            clips, stretches and numbers its actions as it does inside a verb.
        seed: Seeds the sampling when you call the policy yourself.
    """
    check_seed(seed)
    if kind is not None:
        check_choice("kind of output", kind, KINDS)
    loaded = _loaded(policy, stochastic, vec_normalize, kind, seed)
    if action_space is None or not isinstance(loaded, Network):
        return loaded
    return loaded.as_played(ActionSpace.of(action_space).to_settings())


def _loaded(policy: Any, stochastic: bool, vec_normalize: Any, kind: str | None, seed: int) -> Any:
    if isinstance(policy, str | PathLike):
        name = name_of(policy)
        if named := KIND_SUFFIX.fullmatch(name):
            name, kind = named[1], kind or named[2]
        path = Path(name)
        suffix = path.suffix.lower()
        if spec := ONNX_SPEC.fullmatch(
            name + (f"{':' * (suffix == '.onnx')}={kind}" if kind else "")
        ):
            policy, kind = OnnxPolicy(spec, stochastic, seed), None
        elif suffix in TORCH_SUFFIXES:
            policy, kind = (
                TorchPolicy(existing_file(path), "__call__", stochastic, seed, kind),
                None,
            )
        elif suffix == ".zip":
            policy, vec_normalize = (
                Sb3Policy(existing_file(path), stochastic, seed, vec_normalize),
                None,
            )
        elif suffix == ".npy":
            policy = QTable(existing_file(path), stochastic, seed)
        elif suffix == ".c":
            policy = CompiledProgram(existing_file(path), stochastic, seed)
        elif suffix == ".py" or is_spec(name):
            found = _named_code(name)
            if hasattr(found, "was_given"):  # An exported patch says what it mends.
                return _patched(found, stochastic, vec_normalize, seed)
            return _loaded(found, stochastic, vec_normalize, kind, seed)
        else:
            raise InputError(
                f"Cannot tell what kind of policy {path} is. Name an .onnx file, a "
                "Stable-Baselines3 .zip, a TorchScript .pt, a Q-table's .npy, or a function as "
                "file.py:name or module:name."
            )
    if isinstance(policy, type):
        policy = _instance(policy)
    if is_sb3_model(policy):
        policy, vec_normalize = Sb3Policy(policy, stochastic, seed, vec_normalize), None
    elif isinstance(policy, np.ndarray):
        policy = QTable(policy, stochastic, seed)
    elif behind := module_and_method(policy):
        policy, kind = _torch_policy(policy, *behind, stochastic, seed, kind)
    elif not (callable(policy) or hasattr(policy, "act_batch")):
        policy = getattr(policy, "select_action", policy)
    if vec_normalize is not None:
        raise InputError(
            "vec_normalize goes with a Stable-Baselines3 model or .zip, at the moment that is "
            "loaded. Any other policy must do its own normalizing."
        )
    if kind is not None:
        raise InputError(f"The kind {kind} goes with an ONNX file or a torch module. Leave it out.")
    if not callable(policy) and not hasattr(policy, "act_batch"):
        raise InputError(
            f"A {type(policy).__name__} is not a policy. Give a function of the observation, an "
            "object with act_batch or select_action, an .onnx file or a Stable-Baselines3 model."
        )
    if stochastic and not isinstance(policy, Network):
        raise InputError(
            "stochastic applies to ONNX and Stable-Baselines3 policies. Your own policy samples "
            "by itself: give it an act_batch method, which receives seeded generators."
        )
    if not (hasattr(policy, "_actor") or hasattr(policy, "act_batch")):
        check_what_it_uses(policy)
    return policy


def _named_code(spec: str) -> Any:
    if not spec.endswith(".py"):
        return load_spec(spec, is_policy=True)
    defined = load_spec(f"{spec}:__dict__", is_policy=True)
    is_patch = "act" not in defined and hasattr(defined.get("patch"), "was_given")
    return load_spec(f"{spec}:{'patch' if is_patch else 'act'}", is_policy=True)


def _patched(patch: Any, stochastic: bool, vec_normalize: Any, seed: int) -> Any:
    """Its files are named as they lie beside it."""
    file = Path(patch.__code__.co_filename)
    if missing := [role for role, name in patch.was_given.items() if not name]:
        raise InputError(
            f"{file.name} needs the {missing[0]}, and knows no file that holds it. Write "
            f"`act = patch(...)` in a file of your own, and pass that."
        )
    given = {role: spec_beside(name, file.parent) for role, name in patch.was_given.items()}
    statistics = given.pop("vec_normalize", None)
    policy = _loaded(given.pop("policy"), stochastic, vec_normalize or statistics, None, seed)
    load = {"reference": load_policy}
    return patch(policy, **{role: load.get(role, load_spec)(name) for role, name in given.items()})


def _torch_policy(
    given: Any, module: Any, method: str, stochastic: bool, seed: int, kind: str | None
) -> tuple[Any, str | None]:
    """With the kind, if that was not used. One that says how it takes lanes is asked that way."""
    is_batched = any(getattr(own, "batched", False) is True for own in (given, module))
    has_own_way = hasattr(given, "act_batch") or (
        is_batched and (hasattr(module, "reset") or method != "__call__")
    )
    if not has_own_way:
        return TorchPolicy(module, method, stochastic, seed, kind), None
    own = evaluation_copy(module)
    return own if method == "__call__" or hasattr(given, "act_batch") else getattr(
        own, method
    ), kind


def _instance(kind: type) -> Any:
    try:
        return kind()
    except TypeError as error:
        raise InputError(f"Name an instance of {kind.__name__}, not the class: {error}") from error
