"""Pickles from the days of `gym`, read without it."""

import base64
import io
import json
import pickle
from typing import Any

import numpy as np

# Archives hold these as functions of another Python's bytecode, and acting needs none of them.
SCHEDULES = (
    "lr_schedule",
    "learning_rate",
    "clip_range",
    "clip_range_vf",
    "exploration_schedule",
    "delta_std_schedule",
)
SERIALIZED = ":serialized:"


class _Record:
    """Stands in for an object that is not rebuilt, and keeps its attributes."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # A space's generator is of no use here, and old ones do not load in a new NumPy.
        if module.startswith(("gym.", "numpy.random")) or name == "VecNormalize":
            return type(name.rpartition(".")[2], (_Record,), {})
        return super().find_class(module, name)


def loads(content: bytes) -> Any:
    return _Unpickler(io.BytesIO(content)).load()


def replacements(data: bytes) -> dict[str, Any]:
    """The `custom_objects` with which Stable-Baselines3 can load an archive's data."""
    found: dict[str, Any] = dict.fromkeys(SCHEDULES, 0.0)
    for name, entry in json.loads(data).items():
        if name.endswith("_space") and isinstance(entry, dict) and SERIALIZED in entry:
            content = base64.b64decode(entry[SERIALIZED])
            if b"gym.spaces" in content:
                found[name] = _space(loads(content))
    return found


def _space(old: Any) -> Any:
    from gymnasium import spaces

    kind = type(old).__name__
    if kind == "Box":
        return spaces.Box(old.low, old.high, dtype=np.dtype(old.dtype).type)
    if kind == "Discrete":
        return spaces.Discrete(old.n, start=getattr(old, "start", 0))
    if kind == "Dict":
        return spaces.Dict([(name, _space(part)) for name, part in old.spaces.items()])
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(old.nvec)
    if kind == "MultiBinary":
        return spaces.MultiBinary(old.n)
    raise ValueError(f"it has a gym space of the kind {kind}")
