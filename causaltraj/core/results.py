"""Result tables: frozen objects that read back from their files unchanged."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import pandas as pd

from causaltraj.core.errors import InputError
from causaltraj.core.files import output_path
from causaltraj.core.provenance import Provenance
from causaltraj.core.result_files import TABLE_SUFFIXES, read_table, typed_table, write_table
from causaltraj.core.types import AnyPath

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PROVENANCE_COLUMNS = ("notes", "options", "provenance")


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A table and its provenance, which travels in the first row of its file."""

    _table: pd.DataFrame
    provenance: Provenance = field(default_factory=Provenance)

    _COLUMNS: ClassVar[Mapping[str, type]] = {}
    _NEEDED: ClassVar[tuple[str, ...]] = ()
    _ATTACHED: ClassVar[Mapping[str, Callable[[Any], Any]]] = {}  # how to rebuild each
    _SUFFIXES: ClassVar[tuple[str, ...]] = TABLE_SUFFIXES
    _MAY_BE_EMPTY: ClassVar[bool] = False

    @property
    def notes(self) -> tuple[str, ...]:
        """What to know when reading the table, in plain words."""
        return self.provenance.notes

    def to_frame(self) -> pd.DataFrame:
        """A copy of the table."""
        return self._table.copy()

    def save(self, out: AnyPath) -> None:
        """Write the table to `out`, a .csv, .parquet or .json file."""
        if output_path(out, self._SUFFIXES).suffix.lower() not in TABLE_SUFFIXES:
            from causaltraj.reporting.pages import write_result_page

            return write_result_page(self, Path(out))
        # With nothing to list, one blank row carries the provenance.
        table = self._table if len(self._table) else pd.DataFrame("", [0], self._table.columns)
        blanks, provenance = [""] * (len(table) - 1), self.provenance
        first = ("\t".join(self.notes), *map(json.dumps, (provenance.options, provenance.origin())))
        columns = {n: [cell, *blanks] for n, cell in zip(PROVENANCE_COLUMNS, first, strict=True)}
        columns |= {name: [json.dumps(data), *blanks] for name, data in self._attached().items()}
        return write_table(table.assign(**columns), out)

    def _attached(self) -> dict[str, Any]:
        """Further plain data for the file's first row, by the names in `_ATTACHED`."""
        return {}

    @classmethod
    def load(cls, source: "AnyPath | pd.DataFrame | Result") -> Self:
        """Read `source`: a file that `save` wrote, or any table with the same columns."""
        if isinstance(source, cls):
            return source
        if isinstance(source, Result):
            raise InputError(f"Expected {cls.__name__}, not {type(source).__name__}.")
        kinds = {**cls._COLUMNS, **dict.fromkeys((*PROVENANCE_COLUMNS, *cls._ATTACHED), str)}
        table = read_table(source, kinds, cls._NEEDED, cls.__name__)
        notes = [note for cell in table.get("notes", []) if cell for note in cell.split("\t")]
        origin = _parsed(table, "provenance", Provenance.from_origin)
        provenance = origin.of_result(_parsed(table, "options", dict), notes)
        attached = [_parsed(table, name, build) for name, build in cls._ATTACHED.items()]
        table = table.drop(columns=[*PROVENANCE_COLUMNS, *cls._ATTACHED], errors="ignore")
        if cls._MAY_BE_EMPTY and table[list(cls._NEEDED[:1])].fillna("").eq("").all(axis=None):
            table = table.iloc[:0]
        return cls(cls._checked(typed_table(table, kinds)), provenance, *attached)

    @classmethod
    def _checked(cls, table: pd.DataFrame) -> pd.DataFrame:
        return table

    def plot(self) -> "Figure":
        """The result as a Matplotlib figure."""
        from causaltraj.reporting.drawing.figures import plot_result

        return plot_result(self)

    def _preview(self) -> pd.DataFrame:
        return self._table.head(10)

    def _repr_html_(self) -> str:
        table = self._preview().to_html(index=False, float_format="{:.3g}".format, na_rep="")
        notes = "".join(f"<p>{escape(note)}</p>" for note in self.notes)
        return f"<p><b>{escape(repr(self))}</b></p>{table}{notes}"


def _parsed(table: pd.DataFrame, name: str, build: Callable[[Any], Any]) -> Any:
    """The JSON object in a column, whichever row a sort has moved it to."""
    cells = list(dict.fromkeys(filter(None, table.get(name, []))))
    try:
        return build(dict(json.loads(cells[0] if cells else "{}")))
    except (ValueError, TypeError, KeyError) as error:
        remedy = "Clear it." if name in PROVENANCE_COLUMNS else "Use the file as it was saved."
        raise InputError(f"The column {name!r} is damaged ({error}). {remedy}") from error


def refuse_other_rows(table: pd.DataFrame, column: str, known: Sequence[str]) -> None:
    """Such as a row of totals that a spreadsheet has added."""
    for value in table[column][~table[column].isin(known)].head(1):
        raise InputError(
            f"The column {column!r} holds {value!r}, which is none of {', '.join(known)}. Remove "
            "that row."
        )


def table_of(rows: Sequence[Mapping[str, Any]], kinds: Mapping[str, type]) -> pd.DataFrame:
    """A result's table, with the types that it will have when read back."""
    table = pd.DataFrame(list(rows), columns=list(kinds), dtype=object)
    numbers = {name: float for name, kind in kinds.items() if kind is float}
    return typed_table(table.astype(numbers), kinds)
