"""A column's cells as numbers, flags or keys, with errors that name the first bad row."""

import re
from decimal import Decimal

import numpy as np
import pandas as pd

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array

FLAG_WORDS = dict.fromkeys(("true", "t", "yes", "y"), True) | dict.fromkeys(
    ("false", "f", "no", "n"), False
)
NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
# 1,234 and 1.234 are each a thousand in one convention and a little over one in the other.
MAYBE_GROUPED = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"


PADDED_NUMBER = r"-?\d\.\d{6,}e[+-]\d\d|-?\d+\.0{3,}"


def refuse_first(cells: pd.Series, bad: "pd.Series | Array", problem: str) -> None:
    """Raise for the bad cell that comes first in the file. The index holds the row numbers."""
    culprits = cells[np.asarray(bad, dtype=bool)]
    if len(culprits):
        first = int(np.argmin(culprits.index))
        place = f"{cells.index.name or 'row'} {culprits.index[first]}"
        value = str(culprits.iloc[first])[:60]
        raise InputError(f"Column {cells.name!r}, {place}: {value!r} {problem}")


def decimal_mark(columns: list[pd.Series]) -> str | None:
    """The mark that the table's unambiguous numbers use; None if they show none, or both."""
    marks = set()
    for cells in columns:
        if not pd.api.types.is_numeric_dtype(cells):
            text = pd.Series(cells.astype(str).unique()).str.strip()
            clear = text[~text.str.fullmatch(MAYBE_GROUPED)]
            marks |= {m for m in ".," if clear.str.fullmatch(rf"[+-]?\d*[{m}]\d+([eE].*)?").any()}
    return marks.pop() if len(marks) == 1 else None


def numbers(cells: pd.Series, mark: str | None) -> pd.Series:
    """Floats, with NaN for whatever is no number."""
    if pd.api.types.is_numeric_dtype(cells):
        return cells.astype(float)
    text = cells.astype(str).str.strip().str.replace("\N{MINUS SIGN}", "-")
    doubtful = text.str.contains("." if mark == "," else ",", regex=False)
    refuse_first(
        cells,
        doubtful & text.str.fullmatch(MAYBE_GROUPED),
        "may have a decimal mark or a thousands separator. Save the numbers with one decimal "
        "mark throughout and no thousands separators.",
    )
    text = text.str.replace(",", ".", regex=False)
    return text.where(text.str.fullmatch(NUMBER)).astype(float)


def finite_numbers(cells: pd.Series, mark: str | None) -> pd.Series:
    values = numbers(cells, mark)
    refuse_first(
        cells, ~np.isfinite(values), "is not a finite number. Every row needs a plain one."
    )
    return values


def whole_numbers(cells: pd.Series, mark: str | None) -> pd.Series:
    values = finite_numbers(cells, mark)
    bad = (values % 1 != 0) | (values < 0) | (values > 2**53)
    refuse_first(cells, bad, "is not a whole number from 0 up.")
    return values.astype(np.int64)


def flags(cells: pd.Series) -> pd.Series:
    if cells.dtype == bool:
        return cells
    if cells.dtype.kind in "iuf" and cells.isin([0, 1]).all():
        return cells.astype(bool)
    text = cells.astype(str).str.strip().str.lower()
    values = text.map({word: _flag(word) for word in text.dropna().unique()})
    refuse_first(cells, values.isna(), "is not a flag. Write true or false, yes or no, 1 or 0.")
    return values.astype(bool)


def _flag(word: str) -> bool | None:
    if re.fullmatch(NUMBER, number := word.replace(",", ".")):
        return {0.0: False, 1.0: True}.get(float(number))
    return FLAG_WORDS.get(word)


def keys(cells: pd.Series) -> pd.Series:
    """Text as it was typed, but for whole numbers that a format has padded, as np.savetxt does."""
    if isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "iu":  # each number only once
        codes, whole = pd.factorize(cells)
        return pd.Series(whole.astype(str).take(codes), cells.index, name=cells.name)
    text = cells.map(_key_text, na_action="ignore") if cells.dtype == object else cells
    text = text.astype(str)
    refuse_first(cells, text.isna() | (text == ""), "is empty. Every row needs one.")
    distinct = pd.Series(text.unique())
    if distinct.str.fullmatch(PADDED_NUMBER).all() and (distinct.astype(float) % 1 == 0).all():
        return text.map({cell: str(int(Decimal(cell))) for cell in distinct})
    return text


def _key_text(value: object) -> str:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_key_text, value))})"
    return str(value)


def numbers_if_all(cells: pd.Series, mark: str | None) -> pd.Series:
    """A column of unknown kind: numbers if every filled cell is one, else as it is."""
    if not pd.api.types.is_string_dtype(cells):
        return cells
    try:
        values = numbers(cells, mark)
    except InputError:
        return cells
    if (values.isna() & cells.notna() & (cells.str.strip() != "")).any():
        return cells
    is_whole = ((values % 1 == 0) & (values.abs() < 2**53)).all()
    return values.astype(np.int64) if is_whole else values
