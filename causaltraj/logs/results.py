"""Result tables: frozen objects that read back from their files unchanged."""

import csv
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from html import escape
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd

from causaltraj.errors import InputError
from causaltraj.logs import cells
from causaltraj.logs.columns import with_plain_names
from causaltraj.logs.files import existing_file, output_path, write_atomically
from causaltraj.logs.schema import AnyPath
from causaltraj.logs.sources import TEXT_SUFFIXES, read_source

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TABLE_SUFFIXES = (".csv", ".parquet", ".json")
# Text that a spreadsheet would run, behind any apostrophes, so that the escape can be undone.
FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")
PLAIN_NUMBER = re.compile(cells.NUMBER)


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A table with notes in plain words. Notes and options travel in its file's first row."""

    _table: pd.DataFrame
    notes: tuple[str, ...] = ()
    _options: Mapping[str, Any] = field(default_factory=dict, kw_only=True)  # of the verb

    _COLUMNS: ClassVar[Mapping[str, type]] = {}
    _NEEDED: ClassVar[tuple[str, ...]] = ()

    def to_frame(self) -> pd.DataFrame:
        """A copy of the table."""
        return self._table.copy()

    def save(self, out: AnyPath) -> None:
        """Write the table as .csv, .parquet or .json."""
        blanks = [""] * (len(self._table) - 1)
        notes, options = "\t".join(self.notes), json.dumps(self._options, default=float)
        write_table(self._table.assign(notes=[notes, *blanks], options=[options, *blanks]), out)

    @classmethod
    def load(cls, source: "AnyPath | pd.DataFrame | Result") -> Self:
        """Read a table that `save` wrote, or one with the same columns."""
        if isinstance(source, cls):
            return source
        if isinstance(source, Result):
            raise InputError(f"Expected {cls.__name__}, not {type(source).__name__}.")
        kinds = {**cls._COLUMNS, "notes": str, "options": str}
        table = read_table(source, kinds, cls._NEEDED, cls.__name__)
        notes = [note for cell in table.get("notes", []) if cell for note in cell.split("\t")]
        try:
            options = dict(json.loads(next(filter(None, table.get("options", [])), "{}")))
        except (ValueError, TypeError) as error:
            raise InputError(f"The column 'options' is damaged ({error}). Clear it.") from error
        table = table.drop(columns=["notes", "options"], errors="ignore")
        return replace(cls._from_table(table, tuple(notes)), _options=options)

    @classmethod
    def _from_table(cls, table: pd.DataFrame, notes: tuple[str, ...]) -> Self:
        return cls(table, notes)

    def plot(self) -> "Figure":
        """The result as a Matplotlib figure."""
        from causaltraj.reporting.figures import plot_result

        return plot_result(self)

    def _preview(self) -> pd.DataFrame:
        return self._table.head(10)

    def _repr_html_(self) -> str:
        table = self._preview().to_html(index=False, float_format="{:.3g}".format, na_rep="")
        notes = "".join(f"<p>{escape(note)}</p>" for note in self.notes)
        return f"<p><b>{escape(repr(self))}</b></p>{table}{notes}"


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
        safe = table.assign(**{name: values.map(_csv_cell) for name, values in texts.items()})
        # Quoting all text keeps a semicolon in a key from starting a cell in other locales.
        content = safe.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC).encode()
    write_atomically(path, content)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return json.dumps(value.tolist(), separators=(",", ":"))
    if isinstance(value, str) and FORMULA.match(value) and not PLAIN_NUMBER.fullmatch(value):
        return "'" + value
    return value


def _unescaped(text: str) -> str:
    return text[1:] if text.startswith("'") and FORMULA.match(text) else text


def read_table(
    source: AnyPath | pd.DataFrame, kinds: Mapping[str, type], needed: tuple[str, ...], what: str
) -> pd.DataFrame:
    """Read the columns in `kinds` as str, int, float or list (of floats); keep others as is."""
    origin = "The table" if isinstance(source, pd.DataFrame) else existing_file(source)
    from_text = not isinstance(origin, str) and origin.suffix.lower() in TEXT_SUFFIXES
    table = with_plain_names(read_source(source if isinstance(origin, str) else origin, kinds))
    missing = [name for name in needed if name not in table]
    if missing or table.empty:
        lack = f"the column {missing[0]!r}" if missing else "rows"
        raise InputError(f"{origin} is not a table of {what.lower()}: it lacks {lack}.")
    present = {name: kind for name, kind in kinds.items() if name in table}
    mark = cells.decimal_mark([table[name] for name, kind in present.items() if kind is float])
    for name, kind in present.items():
        table[name] = _typed(table[name], kind, mark)
        if kind is str and from_text:
            table[name] = table[name].map(_unescaped)
    return table.reset_index(drop=True)


def _typed(values: pd.Series, kind: type, mark: str | None) -> pd.Series:
    if kind is str:
        return values.astype(str).fillna("")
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
