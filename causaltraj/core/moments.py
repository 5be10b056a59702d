"""One step of the lanes that are playing: what they see, and what a controller makes of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from causaltraj.core.batches import Tensors, map_leaves, rows_of, stacked, with_rows
from causaltraj.core.types import Array


class _Lazy:
    """As `cached_property`, without the lock that would slow every step."""

    def __init__(self, method: Callable[[Any], Any]) -> None:
        self._method = method
        self.__doc__ = method.__doc__

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        if owner is None:
            return self
        value = owner.__dict__[self._method.__name__] = self._method(owner)
        return value


lazy: Callable[[Callable[[Any], Any]], Any] = _Lazy


class Observations(Sequence[Any]):
    """Of some lanes, in rising order. Each form is made from the other when it is asked for."""

    def __init__(
        self, lanes: Array, rows: Any = None, whole: Any = None, tensors: Tensors | None = None
    ) -> None:
        """Give `rows`, or else `whole`: a vector simulator's arrays, idle lanes included."""
        self.lanes = lanes
        self.whole = whole
        self.tensors = tensors
        if rows is not None:
            self.rows = rows

    @classmethod
    def of(cls, rows: Sequence[Any]) -> "Observations":
        return rows if isinstance(rows, cls) else cls(np.arange(len(rows)), rows)

    @lazy
    def rows(self) -> Sequence[Any]:
        return rows_of(self.whole, self.lanes)

    @lazy
    def arrays(self) -> Any:
        """They may be the simulator's own, so nobody may keep or change them."""
        if self.whole is None:
            return stacked(self.rows)
        lanes = self.lanes
        return map_leaves(lambda a: a if len(a) == len(lanes) else a.take(lanes, 0), self.whole)

    def __len__(self) -> int:
        return len(self.lanes)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rows)

    def __getitem__(self, row: Any) -> Any:
        return self.rows[row] if self.whole is None else rows_of(self.whole, self.lanes[[row]])[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        is_array = isinstance(self.whole, np.ndarray)
        return np.array(self.arrays if is_array else self.rows, dtype)

    def part(self, key: Any) -> "Observations":
        """Of a dict or a tuple."""
        if self.whole is None:
            return Observations(self.lanes, [row[key] for row in self.rows])
        return Observations(self.lanes, whole=self.whole[key])

    def take(self, rows: Sequence[int] | Array) -> "Observations":
        own = None if self.whole is not None else [self.rows[row] for row in rows]
        return Observations(self.lanes[rows], own, self.whole, self.tensors)

    def replaced(self, arrays: Any) -> "Observations":
        if self.whole is None:
            rows = rows_of(arrays, np.arange(len(self)))
            return Observations(self.lanes, rows, tensors=self.tensors)
        whole = arrays if self.arrays is self.whole else with_rows(self.whole, self.lanes, arrays)
        return Observations(self.lanes, None, whole, self.tensors)

    def each(self, function: Callable[..., Any], *others: Sequence[Any]) -> list[Any]:
        """Of each observation, and that row of the others."""
        return by_lane(self.lanes, function, self.rows, *others)


def by_lane(lanes: Any, function: Callable[..., Any], *columns: Any) -> list[Any]:
    """The function of each row."""
    found: list[Any] = []
    try:
        found.extend(map(function, *columns))
    except (Exception, SystemExit) as error:
        in_lane(error, lanes[len(found)])
        raise
    return found


def in_lane(error: BaseException, lane: int) -> BaseException:
    """With the attribute `lane`, by which the engine names the episode."""
    vars(error)["lane"] = int(lane)
    return error


class LazyList(Sequence[Any]):
    """A list that is made when it is first read. Most policies never read a lane's context."""

    def __init__(self, length: int, make: Callable[[], Sequence[Any]]) -> None:
        self._length = length
        self._make = make

    @lazy
    def _items(self) -> Sequence[Any]:
        return self._make()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]


class Moment:
    """Each attribute has a row for every playing lane, and is worked out when it is first read."""

    seen: Observations
    infos: Sequence[Mapping[str, Any]]
    envs: Sequence[Any]
    masks: Any  # [lanes, flags] of the legal actions; None if the environment gives none
    requests: Sequence[Any]  # what a verb asked to have played
    steps: Array  # the step's number in its episode
    draws: Array  # [lanes, draws] uniform
    coins: Array  # the draws that are a controller's
    memories: Sequence[dict[Any, Any]]  # a controller's, empty at the start of an episode
    last: Array  # the action taken before, unless the step is the first
    states: Array  # keys, or the [lanes, numbers] that a model reads in their place
    own: Array  # the policy's action
    scores: Any  # [lanes, actions] its logits or Q-values; None if it shows none


class Decision(NamedTuple):
    """A lone value holds for every lane."""

    followed: Any = True  # elsewhere the default acts
    propensity: Any = None  # of following, given the episode so far; None where that is certain
    amend: Callable[[Array], Array] | None = None  # changes the policy's actions
    needs_policy: Any = True  # False where `amend` does not read them


FOLLOW = Decision()
# Takes the moment, and each lane's controller as its place in a list. If all lanes have the same,
# there is one place. A control that edits the policy's input also has `perceive`, which takes the
# observations so far, the moment and those places.
Control = Callable[[Moment, Array], Decision]


class Controller(Protocol):
    """Decides at each step whether the policy acts, and may change what it sees or does."""

    @staticmethod
    def control(controllers: Sequence[Any]) -> Control:
        """For controllers of this kind that play side by side."""
        ...
