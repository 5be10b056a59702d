"""The parts of a report, with no layout. Their text is plain, and is escaped where it is shown."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from causaltraj.effects.fit import Diagnostic


class Text(NamedTuple):
    text: str
    is_aside: bool = False


class Heading(NamedTuple):
    text: str


class Bullets(NamedTuple):
    lines: Sequence[str]
    is_aside: bool = False


class Picture(NamedTuple):
    name: str  # of its file
    alt: str
    draw: Callable[[], bytes]  # a PNG; the terminal never asks for it


class Pictures(NamedTuple):
    """Side by side where there is room."""

    pictures: Sequence[Picture]
    caption: str = ""


class Card(NamedTuple):
    rank: int | None
    key: str
    title: str
    evidence: str
    verdict: str
    tone: str  # gain, loss or unsure
    picture: Picture | None
    alike: str = ""  # the other states with this description


class Cards(NamedTuple):
    cards: Sequence[Card]
    is_wide: bool = False


class Checks(NamedTuple):
    checks: Sequence[Diagnostic]


class Commands(NamedTuple):
    lines: Sequence[str]


class Code(NamedTuple):
    lines: Sequence[str]


class Section(NamedTuple):
    name: str  # of its anchor
    title: str
    blocks: Sequence[Any]
