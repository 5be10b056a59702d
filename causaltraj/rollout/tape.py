"""The steps of the episodes that are under way, as columns of [ticks, lanes]."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.states.features import UNEVEN

FIRST_TICKS = 128


class Tape:
    def __init__(self, lanes: Array, tick: int = 0, earlier: "Tape | None" = None) -> None:
        """Only these lanes take room, in this order."""
        self._count = len(lanes)
        self._place_of = np.zeros(lanes.max() + 1, int)
        self._place_of[lanes] = np.arange(len(lanes))
        self._columns: dict[str, Array] = {}
        self._first = self._oldest = tick
        self._length: int = FIRST_TICKS
        if earlier is not None and earlier._count == self._count:  # New memory is slow.
            self._columns, self._length = earlier._columns, earlier._length

    def play(self, lanes: Array, oldest: int) -> None:
        """From now on these lanes are written, and no tick before `oldest` is read."""
        self._places = self._place_of[lanes]
        self._oldest = oldest

    def write(self, tick: int, columns: Mapping[str, Any]) -> None:
        if tick - self._first >= self._length:
            self._make_room()
        row = tick - self._first
        for name, values in columns.items():
            if (column := self._columns.get(name)) is None:
                values = np.asarray(values)
                shape = self._length, self._count, *values.shape[1:]
                column = self._columns[name] = np.empty(shape, values.dtype)
            if column.ndim > 2 and column.shape[2:] != values.shape[1:]:
                raise InputError(UNEVEN)
            column[row][self._places] = values

    def _make_room(self) -> None:
        dropped = self._oldest - self._first
        kept = self._length - dropped
        self._first = self._oldest
        self._length = max(self._length, 2 * kept)
        for name, column in self._columns.items():
            self._columns[name] = np.empty((self._length, *column.shape[1:]), column.dtype)
            self._columns[name][:kept] = column[dropped:]

    def read(self, tick: int, count: int, lanes: Array) -> dict[str, Array]:
        """Views of so many ticks, for neighbouring lanes. Past an episode's end they are void."""
        row, place = tick - self._first, self._place_of[lanes[0]]
        cells = slice(row, row + count), slice(place, place + len(lanes))
        return {name: column[cells] for name, column in self._columns.items()}

    @staticmethod
    def by_episode(columns: Mapping[str, Array], lengths: Array) -> dict[str, Array]:
        """With a row for each step, and each episode's steps adjacent."""
        if len(lengths) == 1:
            return {name: column[:, 0].copy() for name, column in columns.items()}
        lanes, ticks = (np.arange(lengths.max()) < lengths[:, None]).nonzero()
        cells = ticks * len(lengths) + lanes
        flat = ((name, c.reshape(-1, *c.shape[2:])) for name, c in columns.items())
        return {name: column.take(cells, 0) for name, column in flat}
