"""Delimited text as spreadsheets and scripts save it, read as text."""

import csv
import re
from collections.abc import Collection
from itertools import islice
from pathlib import Path

import pandas as pd

from causaltraj.core.errors import InputError
from causaltraj.core.limits import MAX_ROWS, check_rows

DELIMITERS = ",;\t|"
ENCODING = "utf-8-sig"
MOST_LINES_ABOVE_HEADER = 50


def plain_name(name: object) -> str:
    """A column's name without regard to case, spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", str(name).strip()).lower()


def read_delimited(path: Path, expected: Collection[str]) -> pd.DataFrame:
    """Every cell as text, indexed by line. The header is the line with most `expected` names."""
    try:
        above, delimiter, is_spaced = _find_header(path, {plain_name(name) for name in expected})
        with path.open(encoding=ENCODING, newline="") as file:
            for _ in range(above):
                file.readline()
            cells = pd.read_csv(
                file,
                sep=delimiter,
                skipinitialspace=is_spaced,
                header=None,
                dtype=str,
                na_filter=False,
                skip_blank_lines=False,
                nrows=MAX_ROWS + 2,
            )
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except (pd.errors.ParserError, csv.Error) as error:
        raise InputError(
            f"{path} is not a well-formed table ({str(error).strip()}; the header is line 1). "
            "Put quotes around cells that hold the delimiter."
        ) from error
    check_rows(len(cells) - 1)
    cells.index += above + 1
    table = cells.iloc[1:].set_axis(cells.iloc[0].to_list(), axis="columns")
    blank = pd.Series(True, index=table.index)
    for _, values in table.items():
        blank &= values.str.strip() == ""
    return table[~blank].rename_axis("line")


def _find_header(path: Path, expected: set[str]) -> tuple[int, str, bool]:
    """The lines above it, its delimiter, and whether a space follows every delimiter."""
    with path.open(encoding=ENCODING, newline="") as file:
        lines = list(islice(file, MOST_LINES_ABOVE_HEADER))
    if not any(line.strip() for line in lines):
        raise InputError(f"{path} is empty.")
    if "\0" in lines[0]:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.")

    def likeness(candidate: tuple[int, str]) -> tuple[int, int]:
        number, delimiter = candidate
        names = next(csv.reader([lines[number][: csv.field_size_limit()]], delimiter=delimiter))
        return len(expected & {plain_name(name) for name in names}), len(names)

    above, delimiter = max(((n, d) for n in range(len(lines)) for d in DELIMITERS), key=likeness)
    return above, delimiter, lines[above].count(delimiter) == lines[above].count(delimiter + " ")


def with_plain_names(table: pd.DataFrame) -> pd.DataFrame:
    table = table.set_axis([plain_name(name) for name in table.columns], axis="columns")
    table = table.loc[:, table.columns != ""]
    if table.columns.has_duplicates:
        name = table.columns[table.columns.duplicated()][0]
        raise InputError(f"Two columns are named {name!r}. Rename or remove one.")
    return table
