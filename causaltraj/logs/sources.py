"""Users' recordings as raw tables: CSV, Parquet, JSON Lines and Minari datasets."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from causaltraj.errors import InputError, import_extra
from causaltraj.logs.delimited import ENCODING, read_delimited
from causaltraj.logs.features import leaves
from causaltraj.logs.keys import key_of
from causaltraj.logs.schema import check_rows

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")


def read_source(source: Any, expected: Collection[str]) -> pd.DataFrame:
    """The table, indexed by the row numbers that error messages give."""
    if isinstance(source, pd.DataFrame):
        named_index = any(name and name not in source.columns for name in source.index.names)
        return _numbered(source.reset_index() if named_index else source)
    if hasattr(source, "iterate_episodes"):
        return _minari_table(source)
    if not isinstance(source, str | Path):
        raise InputError(f"Expected a path or a DataFrame, not {type(source).__name__}.")
    path = Path(source)
    if not path.exists():
        raise InputError(f"There is no file or folder {path}. Check the path.")
    if path.is_dir():
        return _minari_table(_open_minari(path))
    suffix = path.suffix.lower()
    if suffix in TEXT_SUFFIXES:
        return read_delimited(path, expected)
    if suffix in (".parquet", ".pq"):
        return read_source(_read_parquet(path), expected)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _read_json(path)
    raise InputError(f"Cannot read {path.name}. Save the table as .csv, .parquet or .jsonl.")


def minari_data_folder(path: Path) -> Path | None:
    return next((f for f in (path / "data", path) if (f / "metadata.json").is_file()), None)


def _numbered(table: pd.DataFrame) -> pd.DataFrame:
    check_rows(len(table))
    return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="row"))


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        check_rows(pq.read_metadata(path).num_rows)
        return pd.read_parquet(path)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} is not a readable Parquet file ({error}).") from error


def _read_json(path: Path) -> pd.DataFrame:
    """One object per line, or one array of objects. pandas' reader would turn "007" into 7."""
    try:
        text = path.read_text(ENCODING)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    is_array = text.lstrip().startswith("[")
    records = {}
    for number, line in enumerate([text] if is_array else text.split("\n"), 1):
        if line.strip():
            try:
                records[number] = json.loads(line)
            except json.JSONDecodeError as error:
                place = error.lineno if is_array else number
                raise InputError(f"{path}, line {place}: not JSON ({error.msg}).") from error
    if is_array:
        records = dict(enumerate(records[1], 1))
    check_rows(len(records))
    index = pd.Index(list(records), name="row" if is_array else "line")
    for number, record in records.items():
        if not isinstance(record, dict):
            raise InputError(f"{path}, {index.name} {number}: expected one JSON object per row.")
    return pd.DataFrame(list(records.values()), index=index, dtype=object).infer_objects()


def _open_minari(path: Path) -> Any:
    folder = minari_data_folder(path)
    if folder is None:
        raise InputError(f"{path} is neither a table nor a Minari dataset. Name one file.")
    minari = import_extra("minari", "minari")
    try:
        described = json.loads((folder / "metadata.json").read_bytes())
        # Without its spaces, Minari would import and build the environment that the file names.
        if not {"observation_space", "action_space"} <= set(described):
            raise ValueError("its metadata lacks the observation and action spaces")
        return minari.MinariDataset(folder)
    except (OSError, ValueError, KeyError, AssertionError, NotImplementedError) as error:
        raise InputError(f"{path} is not a readable Minari dataset ({error}).") from error


def _minari_table(dataset: Any) -> pd.DataFrame:
    check_rows(dataset.total_steps)
    tables = [_minari_episode(episode) for episode in dataset.iterate_episodes()]
    return _numbered(pd.concat(tables) if tables else pd.DataFrame())


def _minari_episode(episode: Any) -> pd.DataFrame:
    length = len(episode.rewards)
    columns = {
        "episode": episode.id,
        "step": np.arange(length),
        "state": [key_of(_entry(episode.observations, step)) for step in range(length)],
        "reward": episode.rewards,
        "action": list(episode.actions),
        "terminated": episode.terminations,
        "truncated": episode.truncations,
    }
    for name, values in leaves(episode.infos or {}):
        if np.ndim(values) != 1:
            continue
        if len(values) not in (length, length + 1):
            raise InputError(
                f"Episode {episode.id} has {length} steps but {len(values)} infos named {name!r}."
            )
        # The info that a step returns describes that step; the first of T+1 is the reset's.
        entries = [
            v.decode() if isinstance(v, bytes) else v for v in values[len(values) - length :]
        ]
        columns[name] = entries
    return pd.DataFrame(columns)


def _entry(observations: Any, step: int) -> Any:
    if isinstance(observations, dict):
        return {name: _entry(part, step) for name, part in observations.items()}
    if isinstance(observations, tuple):
        return tuple(_entry(part, step) for part in observations)
    return observations[step]
