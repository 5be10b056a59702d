"""Batches of nested values: arrays or torch tensors with a row for each lane."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from causaltraj.core.types import Array


def map_leaves(change: Callable[..., Any], value: Any, *others: Any) -> Any:
    """`change` takes a leaf of `value`, and the same leaf of each of the others."""
    if type(value) is np.ndarray:
        return change(value, *others)
    if isinstance(value, Mapping):
        return {key: map_leaves(change, value[key], *(o[key] for o in others)) for key in value}
    if isinstance(value, tuple):
        return tuple(map_leaves(change, *parts) for parts in zip(value, *others, strict=True))
    return change(value, *others)


def as_array(value: Any, dtype: Any = None) -> Array:
    """Also of a tensor, wherever it lives."""
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value, dtype)


def as_arrays(batch: Any) -> Any:
    """A vector environment batches text as a tuple, which is no tuple of parts."""
    if isinstance(batch, Mapping):
        return {key: as_arrays(part) for key, part in batch.items()}
    if isinstance(batch, tuple) and not isinstance(batch[0], str):
        return tuple(map(as_arrays, batch))
    return as_array(batch)


def stacked(rows: Sequence[Any]) -> Any:
    if type(rows[0]) is np.ndarray:
        return np.array(rows)
    return map_leaves(lambda *leaves: np.array(leaves), *rows)


def rows_of(batch: Any, lanes: Array) -> list[Any]:
    """Copies, since a simulator may write over its arrays. Lone numbers become Python's."""
    if isinstance(batch, Mapping):
        return [dict(zip(batch, row, strict=True)) for row in rows_of((*batch.values(),), lanes)]
    if isinstance(batch, tuple):
        return list(zip(*(rows_of(part, lanes) for part in batch), strict=True))
    chosen = as_array(batch)[lanes]
    return chosen.tolist() if chosen.ndim == 1 else list(chosen)


def with_rows(batch: Any, lanes: Array, rows: Any) -> Any:
    """A copy of the batch, in which these lanes have the rows of a smaller one."""

    def changed(whole: Array, part: Array) -> Array:
        whole = whole.copy()
        whole[lanes] = part
        return whole

    return map_leaves(changed, batch, rows)


def with_part(value: Any, keys: Sequence[Any], new: Any) -> Any:
    """A copy with another part at these keys: `new`, or what that makes of the old one."""
    if not keys:
        return new(value) if callable(new) else new
    parts = dict(value) if isinstance(value, dict) else dict(enumerate(value))
    parts[keys[0]] = with_part(parts[keys[0]], keys[1:], new)
    return parts if isinstance(value, dict) else tuple(parts.values())


def infos_of(infos: Any, lanes: Array, count: int) -> list[dict[str, Any]]:
    """A figure that is not per lane, such as a mean over all, says nothing of one episode."""
    if not isinstance(infos, Mapping):
        return [dict(infos[lane]) if infos else {} for lane in lanes]
    rows: list[dict[str, Any]] = [{} for _ in lanes]
    for key, batch in infos.items():
        if str(key).startswith("_") and key[1:] in infos:
            continue
        if isinstance(batch, Mapping):
            values = infos_of(batch, lanes, count)
        elif isinstance(batch, list) and len(batch) == count:
            values = [batch[lane] for lane in lanes]
        elif tuple(getattr(batch, "shape", ()))[:1] == (count,):
            values = rows_of(batch, lanes)
        else:
            continue
        has_key = infos.get(f"_{key}")
        having = range(len(rows)) if has_key is None else np.flatnonzero(as_array(has_key)[lanes])
        for row in having:
            rows[row][key] = values[row]
    return rows


def first_leaf(value: Any) -> Any:
    while isinstance(value, Mapping | tuple):
        value = next(iter(value.values() if isinstance(value, Mapping) else value), None)
    return value


def where_rows(is_first: Any, first: Array, second: Array) -> Array:
    """Row by row, whatever a row's shape."""
    return np.where(np.reshape(is_first, (-1, *[1] * (first.ndim - 1))), first, second)


def picked(values: Array, features: Array) -> Array:
    """Of [features, lanes] values, the feature that [..., lanes or 1] names for each lane."""
    if features.shape[-1] == 1:
        return values[features[..., 0]]
    count = values.shape[1]
    return values.take(features * count + np.arange(count))


def objects(items: Sequence[Any]) -> Array:
    """A column whose cells hold these as they are, also where they are tuples."""
    return np.fromiter(items, object, len(items))


class Tensors:
    """Remembers the device of the last observations. With arrays, it changes nothing."""

    def __init__(self) -> None:
        self._device: Any = None
        self._takes_arrays: set[int] = set()

    def __bool__(self) -> bool:
        return self._device is not None

    def note(self, observations: Any) -> bool:
        """Are these tensors?"""
        leaf = first_leaf(observations)
        self._device = leaf.device if hasattr(leaf, "detach") else None
        return self._device is not None

    def restored(self, value: Any) -> Any:
        if self._device is None:
            return value
        import torch

        return map_leaves(lambda leaf: torch.as_tensor(leaf, device=self._device), value)

    def call(self, function: Callable[[Any], Any], observation: Any) -> Any:
        """A user's function gets tensors, as in their own loop, unless it only takes arrays."""
        if self._device is None or id(function) in self._takes_arrays:
            return function(observation)
        try:
            return function(self.restored(observation))
        except (TypeError, AttributeError):
            self._takes_arrays.add(id(function))
            return function(observation)


def is_torch_module(thing: Any) -> bool:
    return any(kind.__module__ == "torch.nn.modules.module" for kind in type(thing).__mro__)
