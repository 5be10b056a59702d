"""Observations as flat rows of numbers, which is how a log keeps them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from causaltraj.core.moments import Observations
from causaltraj.core.types import Array

LARGEST_WHOLE_ARRAY = 4096
THUMBNAIL_SIDE = 40
Keys = tuple[str | int, ...]


def leaves(observation: Any) -> Iterator[tuple[str, Any]]:
    """The named parts of a nested observation, dict keys in sorted order."""
    return ((name, leaf) for name, _, leaf in located_leaves(observation))


def located_leaves(
    observation: Any, name: str = "", keys: Keys = ()
) -> Iterator[tuple[str, Keys, Any]]:
    if isinstance(observation, dict):
        for key in sorted(observation, key=str):
            inner = f"{name}.{key}" if name else str(key)
            yield from located_leaves(observation[key], inner, (*keys, key))
    elif isinstance(observation, tuple):
        for index, part in enumerate(observation):
            yield from located_leaves(part, f"{name or 'observation'}[{index}]", (*keys, index))
    else:
        yield name or "observation", keys, observation


class Place(NamedTuple):
    """Where one number lies in an observation."""

    keys: Keys  # that lead to its array
    position: tuple[int, ...]  # in that array
    is_float: bool


def places_of(observation: Any) -> list[Place]:
    """Of the numbers that `flatten` gives, if the observation has no large image."""
    arrays = ((keys, np.asarray(leaf)) for _, keys, leaf in located_leaves(observation))
    return [
        Place(keys, position, array.dtype.kind == "f")
        for keys, array in arrays
        if array.dtype.kind in "biuf"
        for position in np.ndindex(array.shape)
    ]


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


def flat_parts(seen: Observations) -> list[Array] | None:
    """[lanes, numbers] of each part that `flatten` keeps. None if they do not stack as they are."""
    try:
        if type(whole := seen.arrays) is np.ndarray and whole.ndim == 2 and whole.dtype.kind == "f":
            return [whole]
        arrays = [leaf for _, leaf in leaves(whole) if leaf.dtype.kind != "U"]
    except (ValueError, KeyError, TypeError):
        return None
    if all(
        a.dtype.kind in "biuf" and (a.ndim < 3 or a[0].size <= LARGEST_WHOLE_ARRAY) for a in arrays
    ):
        return [array.reshape(len(seen), -1) for array in arrays] or None
    return None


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


def observation_of(features: Array, layout: Sequence[Mapping[str, Any]]) -> Any:
    """Nested as the parts' names say, in single precision."""
    parts = unflatten(features, layout)
    if all(re.fullmatch(r"observation(\[\d+\])?", name) for name in parts):
        return parts["observation"] if "observation" in parts else tuple(parts.values())
    nested: dict[str, Any] = {}
    for name, part in parts.items():
        *outer, key = name.split(".")
        reduce(lambda own, inner: own.setdefault(inner, {}), outer, nested)[key] = part
    return nested


def row_lists(rows: Array) -> pa.Array:
    """[rows, ...] as a column of a log, with each row's numbers in one list."""
    offsets = np.arange(len(rows) + 1, dtype=np.int32) * int(np.prod(rows.shape[1:]))
    return pa.ListArray.from_arrays(offsets, rows.ravel())


def float_lists(matrix: Array) -> pa.Array:
    return row_lists(np.asarray(matrix, np.float32))
