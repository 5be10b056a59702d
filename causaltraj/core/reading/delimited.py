"""Delimited text as spreadsheets and scripts save it, read as text."""

import csv
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.io.common import get_handle

from causaltraj.core import limits
from causaltraj.core.errors import InputError
from causaltraj.core.reading.counting import refuse_many_lines

DELIMITERS = ",;\t| "
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")
ENCODING = "utf-8-sig"
MAX_LINES_ABOVE_HEADER = 50
COMMENT_MARK = "# "  # with which np.savetxt starts a header


def plain_name(name: object) -> str:
    """A column's name without regard to case, spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", str(name).strip()).lower()


def read_delimited(path: Path, expected: Collection[str]) -> pd.DataFrame:
    """Every cell as text, indexed by line. The header is the line with most `expected` names."""
    try:
        with open_text(path) as file:
            lines = list(islice(file, MAX_LINES_ABOVE_HEADER))
        above, delimiter = _find_header(path, lines, {plain_name(name) for name in expected})
        is_spaced = delimiter == " " or lines[above].count(delimiter) == lines[above].count(
            delimiter + " "
        )
        options: dict[str, Any] = {"sep": delimiter, "skipinitialspace": is_spaced, "header": None}
        options |= {"dtype": str, "na_filter": False, "skip_blank_lines": False}
        with open_text(path) as file:
            refuse_many_lines(file, above + 1)
        with open_text(path) as file:
            for _ in range(above):
                file.readline()
            header = file.readline().removeprefix(COMMENT_MARK).lstrip(" ")
            if _has_row_names(lines[above:], delimiter):
                header = f'""{delimiter}{header}'
            cells = pd.read_csv(_Resumed(header, file), nrows=limits.MAX_ROWS + 2, **options)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except (pd.errors.ParserError, csv.Error) as error:
        raise InputError(
            f"{path} is not a well-formed table ({str(error).strip()}; the header is line 1). "
            "Put quotes around cells that hold the delimiter."
        ) from error
    limits.check_rows(len(cells) - 1)
    cells.index += above + 1
    table = cells.iloc[1:].set_axis(cells.iloc[0].to_list(), axis="columns")
    blank = pd.Series(True, index=table.index)
    for _, values in table.items():
        blank &= values.str.strip() == ""
    return table[~blank].rename_axis("line")


@contextmanager
def open_text(path: Path) -> Iterator[Any]:
    """The file's text, unpacked if its suffix says that it is compressed."""
    try:
        with get_handle(path, "r", encoding=ENCODING, compression="infer") as handles:
            yield handles.handle
    except (EOFError, OSError, ValueError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        is_of_text = isinstance(error, InputError | UnicodeDecodeError | pd.errors.ParserError)
        if is_of_text or path.suffix.lower() not in COMPRESSED_SUFFIXES:
            raise
        raise InputError(f"Cannot unpack {path} ({error}).") from error


class _Resumed(io.TextIOBase):
    """A file whose first line has been read and mended."""

    def __init__(self, first: str, rest: Any) -> None:
        self._first = first
        self._rest = rest

    def read(self, size: int | None = -1) -> str:
        first = self._first
        self._first = ""
        return first + str(self._rest.read(size))


def _has_row_names(lines: Sequence[str], delimiter: str) -> bool:
    """R's write.table starts each row with its name, and gives that column no header."""
    header, *rows = (row for row in csv.reader(lines, delimiter=delimiter) if row)
    names = {row[0] for row in rows}
    is_wider = bool(rows) and all(len(row) == len(header) + 1 and row[-1] for row in rows)
    is_like_r = lines[0].startswith('"') or all(map(str.isdigit, names))
    return is_wider and len(names) == len(rows) and is_like_r


def _find_header(path: Path, lines: Sequence[str], expected: set[str]) -> tuple[int, str]:
    """The lines above it, and its delimiter."""
    if not any(line.strip() for line in lines):
        raise InputError(f"{path} is empty.")
    if "\0" in lines[0]:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.")

    def likeness(candidate: tuple[int, str]) -> tuple[int, int]:
        number, delimiter = candidate
        line = lines[number][: csv.field_size_limit()].removeprefix(COMMENT_MARK)
        names = next(csv.reader([line], delimiter=delimiter), [])
        # Titles and names hold spaces too, so those separate only where nothing else does as well.
        return len(expected & {plain_name(name) for name in names}), len(names) * (delimiter != " ")

    return max(((n, d) for n in range(len(lines)) for d in DELIMITERS), key=likeness)


def with_plain_names(table: pd.DataFrame) -> pd.DataFrame:
    table = table.set_axis([plain_name(name) for name in table.columns], axis="columns")
    table = table.loc[:, table.columns != ""]
    if table.columns.has_duplicates:
        name = table.columns[table.columns.duplicated()][0]
        raise InputError(f"Two columns are named {name!r}. Rename or remove one.")
    return table
