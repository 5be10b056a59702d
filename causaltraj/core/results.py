"""Result tables: frozen objects that read back from their files unchanged."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import msgspec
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
    # A list of findings. Any row may be deleted, so each carries the provenance.
    _IS_LIST: ClassVar[bool] = False
    _NEEDS_ACTIONS: ClassVar[bool] = False  # a policy is built from it
    _WHAT: ClassVar[str] = ""  # the public name, for a class that stands in for it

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
        first = {
            "notes": "\t".join(self.notes),
            "options": json.dumps(self.provenance.options),
            "provenance": json.dumps(self.provenance.origin()),
            **{name: json.dumps(data) for name, data in self._attached().items()},
        }
        columns = {
            name: [cell] + [cell if self._IS_LIST else ""] * (len(table) - 1)
            for name, cell in first.items()
        }
        return write_table(table.assign(**columns), out)

    def _attached(self) -> dict[str, Any]:
        """Further plain data for the file's first row, by the names in `_ATTACHED`."""
        return {}

    @classmethod
    def load(cls, source: "AnyPath | pd.DataFrame | Result") -> Self:
        """Read `source`: a file that `save` wrote, or any table with the same columns."""
        what = cls._WHAT or cls.__name__
        if isinstance(source, cls):
            return source
        if isinstance(source, Result):
            raise InputError(f"Expected {what}, not {type(source).__name__}.")
        kinds = {**cls._COLUMNS, **dict.fromkeys((*PROVENANCE_COLUMNS, *cls._ATTACHED), str)}
        table = read_table(source, kinds, cls._NEEDED, what)
        notes = [note for cell in table.get("notes", []) if cell for note in cell.split("\t")]
        origin = _parsed(table, "provenance", Provenance.from_origin)
        provenance = origin.of_result(_parsed(table, "options", dict), notes)
        attached = [_parsed(table, name, build) for name, build in cls._ATTACHED.items()]
        table = table.drop(columns=[*PROVENANCE_COLUMNS, *cls._ATTACHED], errors="ignore")
        if cls._IS_LIST and table[list(cls._NEEDED[:1])].fillna("").eq("").all(axis=None):
            table = table.iloc[:0]
        if cls._NEEDS_ACTIONS and provenance.action_space is None:
            raise InputError(
                "The column 'provenance' does not say which actions the policy has. Use the file "
                "as it was saved."
            )
        table = table.assign(
            **{n: _blank_as_false(table[n]) for n in table if kinds.get(n) is bool}
        )
        return cls(cls._checked(typed_table(table, kinds)), provenance, *attached)._as_edited()

    def _as_edited(self) -> Self:
        """Refuse or note edits that set the table against the data beside it."""
        return self

    @classmethod
    def _checked(cls, table: pd.DataFrame) -> pd.DataFrame:
        return table

    def plot(self) -> "Figure":
        """The result as a Matplotlib figure."""
        from causaltraj.reporting.drawing.figures import plot_result

        return plot_result(self)

    def __str__(self) -> str:
        from causaltraj.reporting.story.results import result_blocks
        from causaltraj.reporting.terminal import blocks_text

        return blocks_text(result_blocks(self))

    def _repr_html_(self) -> str:
        from causaltraj.reporting.pages import blocks_html
        from causaltraj.reporting.story.results import result_blocks

        return blocks_html(result_blocks(self))


def _parsed(table: pd.DataFrame, name: str, build: Callable[[Any], Any]) -> Any:
    """The JSON object in a column, whichever row a sort has moved it to."""
    cells = list(dict.fromkeys(filter(None, table.get(name, []))))
    try:
        return build(dict(json.loads(cells[0] if cells else "{}")))
    except (ValueError, TypeError, KeyError, RecursionError, msgspec.ValidationError) as error:
        fault = f"is damaged ({error})" if cells else "is empty, as when the first row is deleted"
        raise InputError(f"The column {name!r} {fault}. Use the file as it was saved.") from error


def _blank_as_false(flags: pd.Series) -> pd.Series:
    is_blank = flags.isna() | flags.astype(str).str.strip().eq("")
    return flags.astype(object).mask(is_blank, "False") if is_blank.any() else flags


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
