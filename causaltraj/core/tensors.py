"""Handing torch tensors to those who use them, while all in between works on arrays."""

from collections.abc import Callable
from typing import Any

from causaltraj.core.batches import first_leaf, map_leaves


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
