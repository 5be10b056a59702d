"""DataFrames and CSV, Parquet and JSON files as raw tables."""

import json
import math
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from causaltraj.core.errors import InputError, warn
from causaltraj.core.limits import check_rows
from causaltraj.core.reading.counting import refuse_many_objects
from causaltraj.core.reading.delimited import (
    COMPRESSED_SUFFIXES,
    open_text,
    plain_name,
    read_delimited,
)

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
PARQUET_SUFFIXES = (".parquet", ".pq")


def read_source(source: Any, expected: Collection[str]) -> pd.DataFrame:
    """The table, indexed by the row numbers that error messages give."""
    if isinstance(source, pd.DataFrame):
        named_index = any(name and name not in source.columns for name in source.index.names)
        return numbered(source.reset_index() if named_index else source)
    if not isinstance(source, str | Path):
        raise InputError(f"Expected a path or a DataFrame, not {type(source).__name__}.")
    path = Path(source)
    if not path.exists():
        raise InputError(f"There is no file or folder {path}. Check the path.")
    suffix = format_suffix(path)
    if suffix in TEXT_SUFFIXES:
        return read_delimited(path, expected)
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return read_source(_read_parquet(path), expected)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _read_json(path)
    if suffix == ".npz":
        return _read_arrays(path, expected)
    raise InputError(f"Cannot read {path.name}. Save the table as .csv, .parquet, .jsonl or .npz.")


def format_suffix(path: Path) -> str:
    """That of the content. A compressed file that names none is taken to hold delimited text."""
    if path.suffix.lower() not in COMPRESSED_SUFFIXES:
        return path.suffix.lower()
    return Path(path.stem).suffix.lower() or TEXT_SUFFIXES[0]


def numbered(table: pd.DataFrame) -> pd.DataFrame:
    check_rows(len(table))
    return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="row"))


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        check_rows(pq.read_metadata(path).num_rows)
        return pd.read_parquet(path)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} is not a readable Parquet file ({error}).") from error


def _read_arrays(path: Path, expected: Collection[str]) -> pd.DataFrame:
    """A row for each index of the first axis. Arrays of another length are no columns."""
    try:
        with np.load(path, allow_pickle=False) as file:
            shapes = {name: shape for name, shape in _shapes(file.zip) if shape}
            length = _row_count(path, shapes, expected)
            arrays = {name: file[name] for name, shape in shapes.items() if shape[0] == length}
    except InputError:
        raise
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} is not a readable .npz file of numbers and text ({error})."
        ) from error
    if others := [name for name in shapes if name not in arrays]:
        warn(
            f"Left out, since they do not have {length:,} rows as the rest do: {', '.join(others)}."
        )
    columns = {}
    for name, stored in arrays.items():
        array = stored.astype(str) if stored.dtype.kind == "S" else stored
        columns[name] = array.ravel() if array.size == length else list(array)
    return numbered(pd.DataFrame(columns))


def _shapes(archive: zipfile.ZipFile) -> Iterator[tuple[str, tuple[int, ...]]]:
    """From the arrays' headers."""
    npy = np.lib.format
    for name in (name for name in archive.namelist() if name.endswith(".npy")):
        with archive.open(name) as file:
            is_first = npy.read_magic(file) == (1, 0)
            read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            yield name.removesuffix(".npy"), read(file)[0]


def _row_count(path: Path, shapes: dict[str, tuple[int, ...]], expected: Collection[str]) -> int:
    """The length of the arrays with expected names or, if there are none, the commonest one."""
    names = {plain_name(name) for name in expected}
    lengths = {name: shape[0] for name, shape in shapes.items()}
    known = {name: length for name, length in lengths.items() if plain_name(name) in names}
    if len(set(known.values())) > 1:
        listed = ", ".join(f"{name} has {length:,}" for name, length in known.items())
        raise InputError(
            f"The arrays in {path.name} differ in their number of rows: {listed}. "
            "Save one row for each step in all of them."
        )
    candidates = list((known or lengths).values())
    length = max(candidates, key=candidates.count, default=0)
    # Where all are arrays of steps by copies, each entry becomes a row.
    check_rows(min((math.prod(shapes[name][:2]) for name in known), default=length))
    return length


def _read_json(path: Path) -> pd.DataFrame:
    """One object per line, or one array of objects. pandas' reader would turn "007" into 7."""
    try:
        with open_text(path) as file:
            refuse_many_objects(file)
        with open_text(path) as file:
            text = file.read()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    is_array = text.lstrip().startswith("[")
    records = {}
    for number, line in enumerate([text] if is_array else re.split("\r\n?|\n", text), 1):
        if line.strip():
            try:
                records[number] = json.loads(line)
            except json.JSONDecodeError as error:
                place = error.lineno if is_array else number
                raise InputError(f"{path}, line {place}: not JSON ({error.msg}).") from error
    if is_array:
        records = dict(enumerate(records[1], 1))
    index = pd.Index(list(records), name="row" if is_array else "line")
    for number, record in records.items():
        if not isinstance(record, dict):
            raise InputError(f"{path}, {index.name} {number}: expected one JSON object per row.")
    return pd.DataFrame(list(records.values()), index=index, dtype=object).infer_objects()
