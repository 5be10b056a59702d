"""Result tables: frozen objects that show themselves, and read back from their files unchanged."""

from __future__ import annotations

import inspect
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, cast

import msgspec
import pandas as pd

from causaltraj.core.errors import InputError, warn
from causaltraj.core.files import output_path
from causaltraj.core.inputs import refuse_inputs, refuse_other_code
from causaltraj.core.provenance import FINDINGS, Provenance
from causaltraj.core.result_files import TABLE_SUFFIXES, read_table, typed_table, write_table
from causaltraj.core.stops import INTERRUPTED, STOPPED
from causaltraj.core.types import AnyPath
from causaltraj.pages.blocks import Block, Pictures, Table, Text
from causaltraj.pages.render import PAGE_SUFFIXES, blocks_html, blocks_text, write_result_page

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PROVENANCE_COLUMNS = ("notes", "options", "provenance")
KEPT_STEPS = "kept_steps"  # It is long, and a result can do without it, so only one row has it.


class View(Protocol):
    """A module with the words and plots of one class of results."""

    def printed(self, result: Any, /) -> list[Block]:
        """What the command line, `print` and a notebook show, but for its pictures."""

    def plot(self, result: Any, /) -> Figure: ...


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A table and its provenance, which travels in the first row of its file."""

    _table: pd.DataFrame
    provenance: Provenance = field(default_factory=Provenance)

    _VIEW: ClassVar[View]
    _COLUMNS: ClassVar[Mapping[str, type]] = {}
    _NEEDED: ClassVar[tuple[str, ...]] = ()  # by default, all that have no blank
    _BLANKS: ClassVar[Mapping[str, Any]] = {}  # for the columns that older formats lack
    # The fields after `provenance` that files hold: each one's type, or what rebuilds it.
    _ATTACHED: ClassVar[Mapping[str, Any]] = {}
    # A list of findings. Any row may be deleted, so each carries the provenance.
    _IS_LIST: ClassVar[bool] = False
    _NEEDS_ACTIONS: ClassVar[bool] = False  # a policy is built from it
    _WHAT: ClassVar[str] = ""  # what its table lists, unless the class's name says that

    @property
    def notes(self) -> tuple[str, ...]:
        """What to know when reading the table, in plain words."""
        return self.provenance.notes

    @property
    def _answer(self) -> str:
        return "".join(self.notes[:1])

    def _notes_on(self, topic: str) -> list[str]:
        """Besides the answer."""
        topics = self.provenance.topics
        return [note for note in self.notes[1:] if topics.get(note, FINDINGS) == topic]

    def to_frame(self) -> pd.DataFrame:
        """A copy of the table."""
        return self._table.copy()

    def save(self, out: AnyPath) -> None:
        """Write the table to `out`, a .csv, .parquet or .json file.

        The result of a verb that takes an environment first can also be an .html or .md page.
        """
        refuse_inputs(Path(out), getattr(self, "_inputs", ()))
        suffixes = (*TABLE_SUFFIXES, *PAGE_SUFFIXES * hasattr(self._VIEW, "page"))
        if output_path(out, suffixes).suffix.lower() not in TABLE_SUFFIXES:
            return write_result_page(Path(out), cast(Any, self._VIEW).page(self), self.provenance)
        # With nothing to list, one blank row carries the provenance.
        table = self._table if len(self._table) else pd.DataFrame("", [0], self._table.columns)
        attached = zip(self._ATTACHED, fields(self)[2:], strict=False)
        first = {
            "notes": "\t".join(self.notes),
            "options": json.dumps(self.provenance.options),
            "provenance": json.dumps(self.provenance.origin()),
            **{name: json.dumps(getattr(self, f.name), default=_plain) for name, f in attached},
        }
        columns = {
            name: [cell] + [cell if self._IS_LIST and name != KEPT_STEPS else ""] * (len(table) - 1)
            for name, cell in first.items()
        }
        return write_table(table.assign(**columns), out)

    @property
    def _is_unfinished(self) -> bool:
        return not {INTERRUPTED, STOPPED}.isdisjoint(self.notes)

    def _export_path(
        self, out: AnyPath, suffixes: Sequence[str], has_found: bool = True
    ) -> Path | None:
        """None if an earlier export is there, and this result has nothing better to put."""
        path = output_path(out, suffixes)
        refuse_inputs(path, getattr(self, "_inputs", ()))
        refuse_other_code(path)
        if path.exists() and path.stat().st_size and (self._is_unfinished or not has_found):
            why = "did not finish" if self._is_unfinished else "confirmed nothing"
            warn(f"{path} is left as it was, since this search {why}.")
            return None
        return path

    def _noting(
        self, *, first: Sequence[str] = (), last: Sequence[str] = (), **options: Any
    ) -> Self:
        """With further notes and options."""
        origin = self.provenance
        notes = [*first, *self.notes, *last]
        return replace(self, provenance=origin.of_result({**origin.options, **options}, notes))

    def _with_flags(self, **flags: str) -> Self:
        """Those of the command line that the verb never saw, for the command that a page shows."""
        if (call := self.provenance.call) is None:
            return self
        call = replace(call, options={**call.options, **flags})
        result = replace(self, provenance=replace(self.provenance, call=call))
        vars(result)["_inputs"] = getattr(self, "_inputs", ())
        return result

    @classmethod
    def load(cls, source: AnyPath | pd.DataFrame | Result) -> Self:
        """Read `source`: a file that `save` wrote, or any table with the same columns."""
        what = cls._WHAT or cls.__name__
        if isinstance(source, cls):
            return source
        if not isinstance(source, str | os.PathLike | pd.DataFrame):
            raise InputError(f"Expected {what}, not {type(source).__name__}.")
        kinds = {**cls._COLUMNS, **dict.fromkeys((*PROVENANCE_COLUMNS, *cls._ATTACHED), str)}
        optional = (*cls._BLANKS, KEPT_STEPS)
        needed = cls._NEEDED or [n for n in (*cls._COLUMNS, *cls._ATTACHED) if n not in optional]
        table = read_table(source, kinds, tuple(needed), what)
        notes = [note for cell in table.get("notes", []) if cell for note in cell.split("\t")]
        origin = parsed_column(table, "provenance", Provenance.from_origin)
        provenance = origin.of_result(parsed_column(table, "options", dict), notes)
        attached = [parsed_column(table, name, kind) for name, kind in cls._ATTACHED.items()]
        table = table.drop(columns=[*PROVENANCE_COLUMNS, *cls._ATTACHED], errors="ignore")
        if cls._IS_LIST and table[needed[0]].fillna("").eq("").all():
            table = table.iloc[:0]
        if cls._NEEDS_ACTIONS and provenance.action_space is None:
            raise InputError(
                "The column 'provenance' does not say which actions the policy has. Use the file "
                "as it was saved."
            )
        table = typed_result(table, kinds)
        table = table.assign(**{n: blank for n, blank in cls._BLANKS.items() if n not in table})
        return cls(cls._checked(table), provenance, *attached)._as_edited()

    def _as_edited(self) -> Self:
        """Refuse or note edits that set the table against the data beside it."""
        return self

    @classmethod
    def _checked(cls, table: pd.DataFrame) -> pd.DataFrame:
        return table

    def plot(self) -> Figure:
        """The result as a Matplotlib figure."""
        return self._VIEW.plot(self)

    def _blocks(self) -> list[Block]:
        return [block for block in self._VIEW.printed(self) if not isinstance(block, Pictures)]

    def __str__(self) -> str:
        return blocks_text(self._blocks())

    def _repr_html_(self) -> str:
        return blocks_html(self._blocks())


def _plain(thing: Any) -> Any:
    return thing.to_data() if hasattr(thing, "to_data") else asdict(thing)


def parsed_column(table: pd.DataFrame, name: str, kind: Any) -> Any:
    """The JSON object in a column, whichever row a sort has moved it to."""
    cells = list(dict.fromkeys(filter(None, table.get(name, []))))
    try:
        data = dict(json.loads(cells[0] if cells else "{}"))
        return kind(data) if inspect.isroutine(kind) else msgspec.convert(data, kind)
    except (ValueError, TypeError, KeyError, RecursionError, msgspec.ValidationError) as error:
        fault = f"is damaged ({error})" if cells else "is empty, as when the first row is deleted"
        raise InputError(f"The column {name!r} {fault}. Use the file as it was saved.") from error


def typed_result(table: pd.DataFrame, kinds: Mapping[str, type]) -> pd.DataFrame:
    flags = {name: _blank_as_false(table[name]) for name in table if kinds.get(name) is bool}
    return typed_table(table.assign(**flags), kinds)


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


def framed(result: Result, figures: Sequence[Block]) -> list[Block]:
    """Between the result's title and its notes. Empty tables are left out."""
    blocks = [block for block in figures if not isinstance(block, Table) or block.rows]
    return [Text(repr(result)), *blocks, *map(Text, result.notes)]
