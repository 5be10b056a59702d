"""Remembering results per observation, within a bound."""

from collections import defaultdict
from collections.abc import Hashable
from hashlib import blake2b
from typing import Any
from uuid import uuid4

import numpy as np

MAX_ENTRIES = 50_000
LARGEST_KEPT_BYTES = 512


class BoundedCache(dict[Hashable, Any]):
    """Starts afresh when full, which keeps a look-up as cheap as a plain dict's."""

    def remember(self, key: Hashable, value: Any) -> Any:
        if len(self) >= MAX_ENTRIES:
            self.clear()
        self[key] = value
        return value


def fingerprint(observation: Any) -> Hashable:
    """Equal for equal observations of one space, and different otherwise."""
    if isinstance(observation, np.ndarray):
        content = observation.tobytes()
        return content if len(content) <= LARGEST_KEPT_BYTES else blake2b(content).digest()
    if isinstance(observation, dict):
        return (*observation, *map(fingerprint, observation.values()))
    if isinstance(observation, (tuple, list)):
        return tuple(map(fingerprint, observation))
    return observation


class SharedCaches(defaultdict[Hashable, BoundedCache]):
    """By purpose, for a system's pilots and its log alike.

    A worker's copy starts empty, and its name tells the worker which earlier copy can fill in.
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__(BoundedCache)
        self.name = name or uuid4().hex

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedCaches, (self.name,)
