"""The log folder: a manifest, and Parquet parts that each appear whole or not at all."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, Self

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from causaltraj import __version__
from causaltraj.errors import InputError
from causaltraj.logs.designs import DESIGNS
from causaltraj.logs.files import DRAFT_SUFFIX, check_folder, write_atomically
from causaltraj.logs.log import Log, Tables
from causaltraj.logs.schema import REQUIRED, check_rows

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
LOCK = ".lock"
PART_NAME = re.compile(r"(\d{9})-(\d{9})\.parquet")
LIBRARIES = {"numpy", "pyarrow", "gymnasium", "minigrid", "onnxruntime", "stable_baselines3"}


class Part(NamedTuple):
    """The tables of consecutive episodes."""

    steps: pa.Table
    episodes: pa.Table
    states: pa.Table


class LogWriter:
    """Appends parts to a folder that it holds locked, or to memory if there is no folder."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.settings: Mapping[str, Any] | None = None
        self.n_episodes = 0
        self._manifest: dict[str, Any] = {}
        self._parts: list[Part] = []
        self._known_states: set[str] = set()
        self._lock: FileLock | None = None

    def __enter__(self) -> Self:
        if self.folder is not None:
            self._lock = _take_folder(self.folder)
            try:
                self._resume(self.folder)
            except BaseException:
                self.close()
                raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def _resume(self, folder: Path) -> None:
        if not (folder / MANIFEST).exists():
            return
        self._manifest = read_manifest(folder)
        names, self.n_episodes = _finished_parts(folder, self._manifest)
        _remove_unfinished(folder)
        if not names:
            return  # Nothing was logged, so there are no settings to protect.
        self.settings = self._manifest["settings"]
        for name in names:
            self._known_states.update(_read_part(folder, name).states["state"].to_pylist())

    def start(self, settings: Mapping[str, Any]) -> None:
        """Begin a new log, or carry on the one that is there under its own settings."""
        if self.settings is None:
            self.settings = settings
            self._manifest = {
                "format_version": FORMAT_VERSION,
                "settings": settings,
                "versions": _library_versions(),
            }
            self._write_manifest()

    def append(self, part: Part) -> int:
        """Add the next episodes. Returns how many of their states are new."""
        keys = part.states["state"].to_pylist()
        is_new = pa.array([key not in self._known_states for key in keys], pa.bool_())
        part = part._replace(states=part.states.filter(is_new))
        end = self.n_episodes + len(part.episodes)
        if self.folder is None:
            self._parts.append(part)
        else:
            name = f"{self.n_episodes:09d}-{end:09d}.parquet"
            # The steps go last: their file's arrival is what finishes a part.
            for table in reversed(Part._fields):
                write_atomically(self.folder / table / name, _parquet(getattr(part, table)))
        self._known_states.update(keys)
        self.n_episodes = end
        self._write_manifest()
        return len(part.states)

    def _write_manifest(self) -> None:
        if self.folder is not None:
            text = json.dumps(self._manifest | {"episodes": self.n_episodes}, indent=1)
            write_atomically(self.folder / MANIFEST, (text + "\n").encode())

    def log(self, *, most_parts: int | None = None) -> Log:
        """The log so far. A folder's parts are not read until they are needed."""
        if self.folder is not None:
            return open_folder(self.folder, most_parts=most_parts)
        return Log(self.settings or {}, self.n_episodes, partial(_joined, self._parts[:most_parts]))


def open_folder(folder: Path, *, most_parts: int | None = None) -> Log:
    manifest = read_manifest(folder)
    names, n_episodes = _finished_parts(folder, manifest)
    read = partial(_read_parts, folder.absolute(), names[:most_parts])
    return Log(manifest["settings"], n_episodes, read, folder)


def _read_parts(folder: Path, names: Sequence[str]) -> Tables:
    parts, n_rows = [], 0
    for name in names:
        parts.append(_read_part(folder, name))
        n_rows += len(parts[-1].steps)
        check_rows(n_rows)
    try:
        return _joined(parts)
    except pa.ArrowInvalid as error:
        raise InputError(f"{folder} is damaged: its parts have different columns.") from error


def _joined(parts: Sequence[Part]) -> Tables:
    if not parts:
        return Tables(pd.DataFrame(columns=REQUIRED), pd.DataFrame(), pd.DataFrame())
    return Tables(*(pa.concat_tables(tables).to_pandas() for tables in zip(*parts, strict=True)))


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        hint = f" Did you mean {folder / 'log'}?" if (folder / "log" / MANIFEST).exists() else ""
        raise InputError(f"{folder} is not a log folder: it has no {MANIFEST}.{hint}")
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["format_version"]
        if version <= FORMAT_VERSION and not (
            manifest["settings"]["design"] in DESIGNS and manifest["episodes"] >= 0
        ):
            raise ValueError("its design or its count of episodes is not valid")
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it from a copy.") from error
    if version > FORMAT_VERSION:
        raise InputError(
            f"{folder} has log format version {version}, and this causaltraj reads up to "
            f"{FORMAT_VERSION}. Upgrade causaltraj."
        )
    return dict(manifest)


def _take_folder(folder: Path) -> FileLock:
    check_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.glob("[!.]*")) and not (folder / MANIFEST).exists():
        raise InputError(f"{folder} holds other files and no log. Name a new or empty folder.")
    lock = FileLock(folder / LOCK, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another writer is using {folder}. Wait for it to end, or name another folder."
        ) from None
    return lock


def _finished_parts(folder: Path, manifest: Mapping[str, Any]) -> tuple[list[str], int]:
    """The parts' file names in order, and the number of episodes in them."""
    names, end = [], 0
    for path in sorted((folder / "steps").glob("[!._]*")):
        span = PART_NAME.fullmatch(path.name)
        if span is None or int(span[1]) < end:
            raise InputError(f"{path} is not a part of this log. Move it out of the folder.")
        if int(span[1]) > end:
            raise _missing_part(folder, end)
        names.append(path.name)
        end = int(span[2])
    if end < manifest["episodes"]:
        raise _missing_part(folder, end)
    return names, end


def _missing_part(folder: Path, episode: int) -> InputError:
    return InputError(
        f"{folder} is damaged: the part that starts at episode {episode} is missing from steps/. "
        "Restore it from a copy, or collect into a new folder."
    )


def _remove_unfinished(folder: Path) -> None:
    for table in Part._fields:
        for path in (folder / table).glob("*"):
            orphan = PART_NAME.fullmatch(path.name) and not (folder / "steps" / path.name).exists()
            if orphan or path.name.endswith(DRAFT_SUFFIX):
                path.unlink()


def _read_part(folder: Path, name: str) -> Part:
    tables = []
    for table, needed in zip(Part._fields, (REQUIRED, ["episode"], ["state"]), strict=True):
        path = folder / table / name
        try:
            with pq.ParquetFile(path, page_checksum_verification=True) as file:
                tables.append(file.read(use_threads=False))
            tables[-1].select(list(needed))
        except (OSError, KeyError, ValueError, pa.ArrowException) as error:
            raise InputError(
                f"The log part {path} is damaged ({str(error).strip()}). "
                "Restore it from a copy, or collect into a new folder."
            ) from error
    return Part(*tables)


def _parquet(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", write_page_checksum=True)
    return bytes(sink.getvalue())


def _library_versions() -> dict[str, str]:
    found = (dist for name in sorted(LIBRARIES) for dist in metadata.distributions(name=name))
    return {"causaltraj": __version__} | {dist.name: dist.version for dist in found}
