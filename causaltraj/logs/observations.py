"""Observations as flat rows of numbers, which is how a log keeps them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from causaltraj.core.types import Array

LARGEST_WHOLE_ARRAY = 4096
THUMBNAIL_SIDE = 40


def leaves(observation: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The named parts of a nested observation, dict keys in sorted order."""
    if isinstance(observation, dict):
        for key in sorted(observation, key=str):
            yield from leaves(observation[key], f"{name}.{key}" if name else str(key))
    elif isinstance(observation, tuple):
        for index, part in enumerate(observation):
            yield from leaves(part, f"{name or 'observation'}[{index}]")
    else:
        yield name or "observation", observation


def _numeric_leaves(observation: Any) -> Iterator[tuple[str, Array]]:
    for name, leaf in leaves(observation):
        if isinstance(leaf, str) or (array := np.asarray(leaf)).dtype.kind not in "biuf":
            continue
        if array.size > LARGEST_WHOLE_ARRAY and array.ndim > 1:
            strides = (slice(None, None, -(-side // THUMBNAIL_SIDE)) for side in array.shape)
            array = array[tuple(strides)]
        yield name, array


def flatten(observation: Any) -> Array:
    """The observation's numbers as one new float32 vector. Large images are thinned."""
    if type(observation) is np.ndarray and observation.ndim == 1 and observation.dtype.kind == "f":
        return observation.astype(np.float32)
    parts = [array.ravel() for _, array in _numeric_leaves(observation)]
    return np.concatenate(parts, dtype=np.float32) if parts else np.empty(0, np.float32)


def feature_layout(observation: Any) -> list[dict[str, Any]]:
    """The name and shape of each part that `flatten` keeps, in its order."""
    return [{"name": name, "shape": list(a.shape)} for name, a in _numeric_leaves(observation)]


def feature_names(layout: Sequence[Mapping[str, Any]]) -> list[str]:
    return [
        part["name"] + (str(list(index)) if index else "")
        for part in layout
        for index in np.ndindex(*part["shape"])
    ]


def unflatten(features: Array, layout: Sequence[Mapping[str, Any]]) -> dict[str, Array]:
    ends = np.cumsum([int(np.prod(part["shape"])) for part in layout])
    pieces = np.split(np.asarray(features), ends[:-1])
    return {p["name"]: piece.reshape(p["shape"]) for p, piece in zip(layout, pieces, strict=True)}
