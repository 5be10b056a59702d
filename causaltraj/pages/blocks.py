"""The parts of a page, with no layout. Their text is plain, and is escaped where it is shown."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from causaltraj.core.text import chance, number

TOP_ROWS = 15  # of a table that is printed


class Text(NamedTuple):
    text: str
    is_aside: bool = False


class Heading(NamedTuple):
    text: str


class Bullets(NamedTuple):
    lines: Sequence[str]
    is_aside: bool = False


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # these lead; the rest are numbers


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
    exact: str = ""  # the rule, where the title gives only its gist


class Cards(NamedTuple):
    cards: Sequence[Card]
    is_wide: bool = False


class Checks(NamedTuple):
    checks: Sequence[Any]  # each with `name`, `passed` and `verdict`


class Commands(NamedTuple):
    lines: Sequence[str]


class Code(NamedTuple):
    lines: Sequence[str]


Block = Text | Heading | Bullets | Table | Pictures | Cards | Checks | Commands | Code


class Section(NamedTuple):
    name: str  # of its anchor
    title: str
    blocks: Sequence[Block]


class Player(NamedTuple):
    """What an HTML page shows on top, with a script."""

    template: Path
    values: Callable[[], Mapping[str, Any]]
    stills: Section  # what Markdown shows in its place


class Page(NamedTuple):
    """Of one result. The frame adds the system's names, the glossary and the command."""

    answer: str  # in a sentence or two
    sections: Sequence[Section]  # Empty ones are left out.
    player: Player | None = None


def bullets_under(title: str, lines: Sequence[str]) -> list[Block]:
    """Nothing if there are no lines."""
    return [Heading(title), Bullets(lines)] if lines else []


def numbers_table(table: pd.DataFrame) -> Table:
    """Any table whose text columns come first."""
    is_text = [not pd.api.types.is_numeric_dtype(kind) for kind in table.dtypes]
    writers: list[Any] = [
        str if text else chance if name in ("p_value", "q_value") else number
        for name, text in zip(table, is_text, strict=True)
    ]
    rows = [
        [write(cell) for cell, write in zip(row, writers, strict=True)]
        for row in table.itertuples(index=False)
    ]
    return Table([name.replace("_", " ").capitalize() for name in table], rows, sum(is_text))
