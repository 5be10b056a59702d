"""Features that are codes: a toy-text state's number, MiniGrid's view, or Atari's memory."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.types import Array
from causaltraj.tasks.words import COMPASS, OBJECTS, TAXI_STOPS, place_words

# A grid is named by its width, and a view by its side.
CODES = re.compile(r"taxi|blackjack|grid:[1-9]\d{0,3}|view:[1-9]\d?")
THINGS_IN_VIEW = ("wall", "lava", "goal", "door", "key", "ball", "box")
WHOLE = 2**24  # a modulus that changes nothing


class Digit(NamedTuple):
    """A feature: `numbers[index] // divisor % modulus`, or else whether that equals a value."""

    name: str
    index: int  # type: ignore[assignment]
    divisor: int = 1
    modulus: int = WHOLE
    equals: int | None = None
    labels: Sequence[str] = ()  # of its values


@cache
def digits_of(source: str) -> tuple[Digit, ...]:
    kind, _, size = source.partition(":")
    if kind == "grid":
        return Digit("row", 0, int(size)), Digit("column", 0, 1, int(size))
    if kind == "view":
        return _view_digits(int(size))
    if kind == "blackjack":
        return Digit("hand", 0), Digit("dealer", 1), Digit("usable ace", 2)
    return (
        Digit("row", 0, 100),
        Digit("column", 0, 20, 5),
        Digit("passenger", 0, 4, 5, labels=(*TAXI_STOPS, "aboard")),
        Digit("destination", 0, 1, 4, labels=TAXI_STOPS),
    )


def _view_digits(side: int) -> tuple[Digit, ...]:
    """The direction comes first among the observation's numbers, and then the image."""
    digits = [Digit("facing", 0, labels=COMPASS)]
    places = product(range(side), range(-(side // 2), side // 2 + 1))
    for ahead, right in sorted(places, key=lambda place: place[0] + abs(place[1])):
        index = 1 + 3 * (side * (side // 2 + right) + side - 1 - ahead)
        for thing in THINGS_IN_VIEW:
            is_held = not ahead and not right
            name = f"carrying a {thing}" if is_held else f"{thing} {place_words((ahead, right))}"
            digits.append(Digit(name, index, equals=OBJECTS.index(thing)))
        if (ahead, right) == (1, 0):
            digits += [Digit("closed door ahead", index + 2, equals=1)]
            digits += [Digit("locked door ahead", index + 2, equals=2)]
    return tuple(digits)


@cache
def _columns(source: str) -> Array:
    rows = [(d.index, d.divisor, d.modulus, d.equals or -1) for d in digits_of(source)]
    return np.array(rows).T


def decoded(source: str, numbers: Array) -> Array:
    """From an observation's flat numbers, or from a row of them for each lane."""
    index, divisor, modulus, equals = _columns(source)
    values = numbers.astype(np.int32).take(index, -1)
    if source.partition(":")[0] != "view":
        values = values // divisor % modulus
    return np.where(equals < 0, values, values == equals).astype(np.float32)


def ram(env: Any) -> Array | None:
    """An Atari game's memory. None for any other environment, or none."""
    emulator = getattr(getattr(env, "unwrapped", None), "ale", None)
    return None if emulator is None else emulator.getRAM()
