"""Remembering results per observation, within a bound."""

from collections import defaultdict
from collections.abc import Hashable
from hashlib import blake2b
from typing import Any
from uuid import uuid4

import numpy as np

from causaltraj.core.types import Array

MAX_ENTRIES = 50_000
LARGEST_KEPT_BYTES = 512
FIRST_CELLS = 64
MAX_KEYS = 1024  # All lanes' tables are equally wide, so a lane with more gets a dict.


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


class LaneTables:
    """For each lane, a hash table of numbers that lasts one episode. A dict each would be slow."""

    def __init__(self) -> None:
        self._cells = np.zeros((0, FIRST_CELLS), [("key", np.int64), ("value", float)])
        self._sizes = np.zeros(0, int)
        self._dicts: dict[int, dict[int, float]] = {}

    def setdefault(self, lanes: Array, steps: Array, keys: Array, values: Array) -> Array:
        """As a dict's, in each of these lanes. At step 0, its table is emptied first."""
        if (missing := lanes[-1] + 1 - len(self._sizes)) > 0:
            self._cells = np.pad(self._cells, [(0, missing), (0, 0)])
            self._sizes = np.pad(self._sizes, (0, missing))
        if len(new := lanes[steps == 0]):
            self._cells[new] = self._sizes[new] = 0
            self._dicts = {lane: own for lane, own in self._dicts.items() if self._sizes[lane]}
        hashes = np.fromiter(map(hash, keys.tolist()), np.int64, len(keys))
        place = self._placed if self._sizes.max() < MAX_KEYS else self._placed_or_listed
        found = place(lanes, hashes | (hashes == 0), values)
        if 2 * self._sizes.max() > self._cells.shape[1]:
            old = self._cells
            self._cells = np.zeros((len(old), 2 * old.shape[1]), old.dtype)
            self._sizes[:] = 0
            for column in old.T:
                (own,) = column["key"].nonzero()
                self._placed(own, column["key"][own], column["value"][own])
        return found

    def _placed_or_listed(self, lanes: Array, hashes: Array, values: Array) -> Array:
        fits = self._sizes[lanes] < MAX_KEYS
        found = np.empty(len(lanes))
        found[fits] = self._placed(lanes[fits], hashes[fits], values[fits])
        for row in np.flatnonzero(~fits):
            if (lane := int(lanes[row])) not in self._dicts:
                self._dicts[lane] = dict(self._cells[lane].tolist())
            found[row] = self._dicts[lane].setdefault(int(hashes[row]), values[row])
        return found

    def _placed(self, lanes: Array, hashes: Array, values: Array, probe: int = 0) -> Array:
        """By linear probing. The key of an empty cell is 0."""
        width = self._cells.shape[1]
        cells = self._cells.ravel()
        places = lanes * width + ((hashes + probe) & (width - 1))
        held = cells.take(places)
        keys, found = held["key"], held["value"]
        if len(rows := (keys == 0).nonzero()[0]):
            keys[rows], found[rows] = hashes[rows], values[rows]
            cells[places[rows]] = held[rows]
            self._sizes[lanes[rows]] += 1
        if len(rows := (keys != hashes).nonzero()[0]):
            found[rows] = self._placed(lanes[rows], hashes[rows], values[rows], probe + 1)
        return found
