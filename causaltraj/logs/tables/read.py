"""The verb `read_log`."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from causaltraj.core import limits
from causaltraj.core.errors import InputError
from causaltraj.core.reading import cells
from causaltraj.core.reading.delimited import plain_name
from causaltraj.core.reading.formats import PARQUET_SUFFIXES
from causaltraj.core.types import AnyPath, Array
from causaltraj.logs.joining import joined_logs
from causaltraj.logs.large import LargeLog, chunk_starts
from causaltraj.logs.log import Log, Tables
from causaltraj.logs.parts import Part, joined, renumbered
from causaltraj.logs.settings import Setup
from causaltraj.logs.store import LogWriter, open_folder, split_part
from causaltraj.logs.tables.minari import minari_data_folder
from causaltraj.logs.tables.recording import TableOptions, checked_part, read_recording
from causaltraj.logs.tables.shapes import ENDS, column_for, with_other_names

BUFFER_BYTES = 2**20  # so that a row group is never held whole
LogSource: TypeAlias = Log | AnyPath | pd.DataFrame | Sequence[Log | AnyPath | pd.DataFrame]


def read_log(source: LogSource) -> Log:
    """Open a log.

    Args:
        source: A log folder, or a table of steps: CSV, Parquet, JSON Lines, .npz, DataFrame or
            Minari. A list of several logs of one system opens as one.
    """
    if isinstance(source, list | tuple):
        return stored(*joined_logs(list(map(read_log, source))), None)
    return open_source(source, TableOptions())


def is_log(source: Any) -> bool:
    is_folder = isinstance(source, str | Path) and Path(source).is_dir()
    return isinstance(source, Log) or (is_folder and minari_data_folder(Path(source)) is None)


def open_source(source: Any, options: TableOptions) -> Log:
    if isinstance(source, Log):
        return source
    if is_log(source):
        log = open_folder(Path(source))
        if not log.is_large:
            _ = log.steps  # A damaged part is reported now, not at first use.
        return log
    is_parquet = isinstance(source, str | Path) and Path(source).suffix.lower() in PARQUET_SUFFIXES
    if is_parquet and (large := open_large_parquet(Path(source), options)):
        return large
    setup, part = read_recording(source, options)
    return stored(setup, [part], None)


def stored(setup: Setup, parts: Iterable[Part], out: AnyPath | None) -> Log:
    with LogWriter(None if out is None else Path(out)) as writer:
        if writer.n_episodes:
            raise InputError(f"{out} already holds a log. Name a new folder.")
        writer.start(setup)
        n_rows = 0
        for part in parts:
            n_rows += len(part.steps)
            if out is None:
                limits.check_rows(n_rows)
            for piece in split_part(part) if len(part.steps) > limits.LARGE_ROWS else [part]:
                writer.append(piece)
        return writer.log()


def open_large_parquet(path: Path, options: TableOptions) -> LargeLog | None:
    """None if the file is short, unreadable, or not in episode order. It is then read whole."""
    try:
        footer = pq.read_metadata(path)
        if (
            footer.num_rows <= limits.LARGE_ROWS
            or (starts := _episode_starts(path, options)) is None
        ):
            return None
    except (OSError, pa.ArrowException):
        return None
    sizes = [footer.row_group(index).num_rows for index in range(footer.num_row_groups)]
    group_starts = np.cumsum([0, *sizes])
    chunks = list(pairwise([*chunk_starts(starts).tolist(), footer.num_rows]))
    numbers = np.searchsorted(starts, [start for start, _ in chunks]).tolist()
    # A row group can be entered only at its start, so the chunks that begin in one stay together.
    by_group = groupby(
        zip(chunks, numbers, strict=True),
        lambda item: int(np.searchsorted(group_starts, item[0][0], "right")) - 1,
    )
    readers = [
        partial(_parts, path.absolute(), options, group, int(group_starts[group]), list(own))
        for group, own in by_group
    ]
    setup, _ = next(readers[0]())
    spans = [partial(_chunks, reader) for reader in readers]
    return LargeLog.of(setup, len(starts), footer.num_rows, spans, None)


def _open(path: Path) -> pq.ParquetFile:
    return pq.ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False)


def _episode_starts(path: Path, options: TableOptions) -> Array | None:
    with _open(path) as file:
        by_plain = {plain_name(name): name for name in file.schema_arrow.names}
        names = with_other_names(options.names, list(by_plain))
        ids = [by_plain.get(plain_name(name)) for name in names.get("episode", ["episode"])]
        flags = [by_plain[name] for ours in ENDS if (name := column_for(ours, names)) in by_plain]
        has_ids = all(ids)
        if not (has_ids or flags):
            return None
        batches = file.iter_batches(limits.ROWS_PER_CHUNK, columns=ids if has_ids else flags)
        tables = (batch.to_pandas() for batch in batches)
        return _starts_by_ids(tables) if has_ids else _starts_by_ends(tables)


def _starts_by_ends(tables: Iterable[pd.DataFrame]) -> Array:
    found = []
    offset = 0
    for table in tables:
        ends = np.any([cells.flags(own) for _, own in table.items()], axis=0)
        found.append(np.flatnonzero(ends) + offset + 1)
        offset += len(table)
    return np.r_[0, np.concatenate(found)[:-1]]


def _starts_by_ids(tables: Iterable[pd.DataFrame]) -> Array | None:
    """None as soon as an episode is seen to recur, since then every row may start a run."""
    starts = []
    names: list[Array] = []  # hashes of the ids, searched each time that they double
    offset = 0
    last = None
    for table in tables:
        hashes = pd.util.hash_pandas_object(table, index=False).to_numpy()
        firsts = np.flatnonzero(np.r_[hashes[0] != last, hashes[1:] != hashes[:-1]])
        starts.append(firsts + offset)
        names.append(hashes[firsts])
        offset += len(table)
        last = hashes[-1]
        is_due = len(starts) == 1 or sum(map(len, names)) >= 2 * len(names[0])
        if is_due and _recur(names):
            return None
    return None if _recur(names) else np.concatenate(starts)


def _recur(names: list[Array]) -> bool:
    """Joins them in place."""
    names[:] = [np.concatenate(names)]
    names[0].sort()
    return bool((names[0][1:] == names[0][:-1]).any())


def _parts(
    path: Path,
    options: TableOptions,
    group: int,
    position: int,
    chunks: Sequence[tuple[tuple[int, int], int]],
) -> Iterator[tuple[Setup, Part]]:
    """Each chunk is its range of rows and the number of its first episode."""
    try:
        with _open(path) as file:
            groups = range(group, file.num_row_groups)
            batches = file.iter_batches(limits.ROWS_PER_CHUNK // 8, groups, use_threads=False)
            held = file.schema_arrow.empty_table()
            for (start, stop), number in chunks:
                while position + len(held) < stop:
                    held = pa.concat_tables([held, pa.Table.from_batches([next(batches)])])
                table = held[start - position : stop - position].to_pandas(ignore_metadata=True)
                held = held[stop - position :]
                position = stop
                table.index = pd.RangeIndex(start + 1, stop + 1, name="row")
                setup, part = checked_part(table, (), options)
                names = with_other_names(options.names, list(map(plain_name, table.columns)))
                is_numbered = "episode" in {*names, *map(plain_name, table.columns)}
                yield setup, part if is_numbered else renumbered(part, number)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} is not a readable Parquet file ({error}).") from error


def _chunks(reader: partial[Iterator[tuple[Setup, Part]]], has_features: bool) -> Iterator[Tables]:
    return (joined([part]) for _, part in reader())
