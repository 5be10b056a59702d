"""Result tables as CSV, Parquet and JSON files, which survive a spreadsheet."""

import csv
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from causaltraj.core.errors import InputError
from causaltraj.core.files import existing_file, output_path, write_atomically
from causaltraj.core.reading import cells
from causaltraj.core.reading.delimited import with_plain_names
from causaltraj.core.reading.formats import TEXT_SUFFIXES, format_suffix, read_source
from causaltraj.core.types import AnyPath

TABLE_SUFFIXES = (".csv", ".parquet", ".json")
# Text that a spreadsheet would run, behind any apostrophes, so that the escape can be undone.
FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")
PLAIN_NUMBER = re.compile(cells.NUMBER)
# A spreadsheet cuts a cell at 32,767 characters. Longer text goes on in further columns, where
# a leading mark keeps a piece from being taken for a number or a formula.
LONGEST_CELL = 32_000
CONTINUED = "{}_continued_{}"
CONTINUATION_MARK = "~"


def write_table(table: pd.DataFrame, out: AnyPath) -> None:
    path = output_path(out, TABLE_SUFFIXES)
    if path.suffix.lower() == ".parquet":
        content = table.to_parquet(index=False)
    elif path.suffix.lower() == ".json":
        records = table.astype(object).where(table.notna(), None).to_dict("records")
        lines = ",\n".join(json.dumps(record, default=np.ndarray.tolist) for record in records)
        content = f"[\n{lines}\n]\n".encode()
    else:
        texts = table.select_dtypes(exclude=["number", "bool"])
        safe = table.copy()
        for name, values in texts.items():
            safe = safe.assign(**_split_long_cells(values.map(_csv_cell), str(name)))
        # Quoting all text keeps a semicolon in a key from starting a cell in other locales.
        content = safe.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC).encode()
    write_atomically(path, content)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return json.dumps(value.tolist(), separators=(",", ":"))
    if isinstance(value, str) and FORMULA.match(value) and not PLAIN_NUMBER.fullmatch(value):
        return "'" + value
    return value


def _split_long_cells(values: pd.Series, name: str) -> dict[str, pd.Series]:
    text = values.astype(str).fillna("")
    # A spreadsheet counts a character beyond the basic plane as two.
    size = LONGEST_CELL if text.str.isascii().all() else LONGEST_CELL // 2
    starts = range(size, max(text.str.len(), default=0), size)
    columns = {name: text.str[:size] if starts else values}
    for number, start in enumerate(starts, 1):
        piece = text.str[start : start + size]
        columns[CONTINUED.format(name, number)] = piece.mask(piece != "", CONTINUATION_MARK + piece)
    return columns


def _join_long_cells(table: pd.DataFrame) -> pd.DataFrame:
    for name in list(table):
        number = 1
        while (further := CONTINUED.format(name, number)) in table:
            table[name] += (
                table.pop(further).astype(str).fillna("").str.removeprefix(CONTINUATION_MARK)
            )
            number += 1
    return table


def _unescaped(text: str) -> str:
    return text[1:] if text.startswith("'") and FORMULA.match(text) else text


def read_table(
    source: AnyPath | pd.DataFrame, kinds: Mapping[str, type], needed: tuple[str, ...], what: str
) -> pd.DataFrame:
    """The table, with the columns that `kinds` calls str as they were written."""
    origin = "The table" if isinstance(source, pd.DataFrame) else existing_file(source)
    from_text = not isinstance(origin, str) and format_suffix(origin) in TEXT_SUFFIXES
    table = with_plain_names(read_source(source if isinstance(origin, str) else origin, kinds))
    table = _join_long_cells(table)
    missing = [name for name in needed if name not in table]
    if missing or table.empty:
        lack = f"the column {missing[0]!r}" if missing else "rows"
        raise InputError(f"{origin} is not a table of {what.lower()}: it lacks {lack}.")
    for name in (name for name in table if kinds.get(name) is str):
        table[name] = table[name].astype(str).fillna("").map(_unescaped if from_text else str)
    return table


def typed_table(table: pd.DataFrame, kinds: Mapping[str, type]) -> pd.DataFrame:
    """Columns as str, bool, int, float, list (of floats) or object (see `whole_or_text`)."""
    present = {name: kind for name, kind in kinds.items() if name in table}
    mark = cells.decimal_mark([table[name] for name, kind in present.items() if kind is float])
    typed = {name: _typed(table[name], kind, mark) for name, kind in present.items()}
    return table.assign(**typed).reset_index(drop=True)


def whole_or_text(values: pd.Series) -> pd.Series:
    """Whole numbers if every filled cell is one, as discrete actions are, and else text."""
    text = values.astype(str).fillna("").str.strip()
    if not text.str.fullmatch(r"(-?\d{1,19}([.,]0+)?)?").all():
        return text
    numbers = [int(re.split("[.,]", cell)[0]) if cell else None for cell in text]
    return pd.Series(numbers, values.index, "Int64" if None in numbers else "int64")


def _typed(values: pd.Series, kind: type, mark: str | None) -> pd.Series:
    if kind is str:
        return values.astype(str).fillna("")
    if kind is object:
        return whole_or_text(values)
    if kind is bool:
        return cells.flags(values)
    if kind is int:
        return cells.whole_numbers(values, mark)
    if kind is list:
        vectors = values.map(_vector)
        cells.refuse_first(values, vectors.isna(), "is not a list of numbers.")
        return vectors
    numbers = cells.numbers(values, mark)
    if not pd.api.types.is_numeric_dtype(values):
        filled = ~values.astype(str).fillna("").str.strip().str.lower().isin(["", "nan", "na"])
        cells.refuse_first(values, numbers.isna() & filled, "is not a number.")
    return numbers


def _vector(cell: Any) -> Any:
    try:
        vector = np.array(json.loads(cell) if isinstance(cell, str) else cell, dtype=float)
    except (ValueError, TypeError):
        return None
    return vector if vector.ndim == 1 else None
