"""The verb `read_log`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from causaltraj.core import limits
from causaltraj.core.errors import InputError
from causaltraj.core.reading.formats import PARQUET_SUFFIXES
from causaltraj.core.types import AnyPath
from causaltraj.logs.joining import joined_logs
from causaltraj.logs.log import Log
from causaltraj.logs.parts import Part
from causaltraj.logs.settings import Setup
from causaltraj.logs.store import LogWriter, open_folder, split_part
from causaltraj.logs.tables.large_parquet import open_large_parquet
from causaltraj.logs.tables.minari import minari_data_folder
from causaltraj.logs.tables.recording import TableOptions, read_recording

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
