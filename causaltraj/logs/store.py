"""The log folder: a manifest, and Parquet parts that each appear whole or not at all."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from filelock import FileLock

from causaltraj import __version__
from causaltraj.core import limits
from causaltraj.core.checks import check_count
from causaltraj.core.errors import InputError
from causaltraj.core.files import (
    DRAFT_SUFFIX,
    MANIFEST,
    check_folder,
    lock_folder,
    write_atomically,
)
from causaltraj.core.limits import check_rows
from causaltraj.logs.large import LargeLog, chunk_starts, episode_starts
from causaltraj.logs.log import Log, Tables
from causaltraj.logs.parts import (
    Part,
    check_content,
    damaged,
    joined,
    part_footer,
    part_name,
    part_span,
    read_part,
    write_part,
)
from causaltraj.logs.settings import FORMAT_VERSION, Setup

NOT_OURS = "it is not the one that this log wrote"
LIBRARIES = {"numpy", "pyarrow", "gymnasium", "minigrid", "onnxruntime", "stable_baselines3"}


@dataclass(frozen=True)
class Manifest:
    setup: Setup
    versions: Mapping[str, str]
    episodes: int = 0
    # The stamps before the first part and after the last. Format 1 has none.
    first_stamp: str | None = None
    last_stamp: str | None = None

    @classmethod
    def new(cls, setup: Setup) -> Self:
        found = (dist for name in sorted(LIBRARIES) for dist in metadata.distributions(name=name))
        versions = {"causaltraj": __version__} | {dist.name: dist.version for dist in found}
        stamp = sha256(json.dumps(setup.to_mapping()).encode()).hexdigest()[:32]
        return cls(setup, versions, 0, stamp, stamp)

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / MANIFEST
        if not path.is_file():
            hint = (
                f" Did you mean {folder / 'log'}?" if (folder / "log" / MANIFEST).exists() else ""
            )
            raise InputError(f"{folder} is not a log folder: it has no {MANIFEST}.{hint}")
        try:
            stored = json.loads(path.read_bytes())
            version = stored["format_version"]
            if version <= FORMAT_VERSION:
                check_count("its count of episodes", stored["episodes"], 0, 2**63)
                first, last = stored["stamps"] if version > 1 else (None, None)
                setup = Setup.from_mapping(stored["settings"], version)
                return cls(setup, stored.get("versions", {}), stored["episodes"], first, last)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged ({error}). Restore it from a copy.") from error
        raise InputError(
            f"{folder} has log format version {version}, and this causaltraj reads up to "
            f"{FORMAT_VERSION}. Upgrade causaltraj."
        )

    def write(self, folder: Path) -> None:
        stored = {
            "format_version": self.setup.provenance.format_version,
            "settings": self.setup.to_mapping(),
            "versions": self.versions,
            "episodes": self.episodes,
            "stamps": [self.first_stamp, self.last_stamp],
        }
        write_atomically(folder / MANIFEST, (json.dumps(stored, indent=1) + "\n").encode())


class LogWriter:
    """Appends parts to a folder that it holds locked, or to memory if there is no folder."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.columns: Sequence[str] = ()  # of the steps of a resumed log
        self._manifest: Manifest | None = None
        self._parts: list[Part] = []
        self._known_states: set[str] = set()
        self._lock: FileLock | None = None

    @property
    def setup(self) -> Setup | None:
        """None until a log is started or resumed."""
        return self._manifest.setup if self._manifest else None

    @property
    def n_episodes(self) -> int:
        return self._manifest.episodes if self._manifest else 0

    def __enter__(self) -> Self:
        if (folder := self.folder) is not None:
            check_folder(folder)
            if any(folder.glob("[!.]*")) and not (folder / MANIFEST).exists():
                raise InputError(
                    f"{folder} holds other files and no log. Name a new or empty folder."
                )
            self._lock = lock_folder(folder)
            try:
                self._resume(folder)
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
        manifest = Manifest.read(folder)
        if manifest.first_stamp is None:
            raise InputError(
                f"{folder} holds a log of format 1, which can be read but not extended. Name a new "
                "folder."
            )
        names, n_episodes = _finished_parts(folder, manifest)
        # With no part there are no settings to protect, and the manifest stays None.
        for part, stamp in _checked_parts(folder, manifest, names, manifest.first_stamp):
            self._known_states.update(part.states["state"].to_pylist())
            self.columns = part.steps.column_names
            self._manifest = replace(manifest, episodes=n_episodes, last_stamp=stamp)
        _remove_unfinished(folder)

    def start(self, setup: Setup) -> None:
        """Begin a new log, or carry on the one that is there under its own settings."""
        if self._manifest is None:
            self._manifest = Manifest.new(setup)
            if self.folder is not None:
                self._manifest.write(self.folder)

    def append(self, part: Part) -> int:
        """Add the next episodes. Returns how many of their states are new."""
        manifest = self._started()
        keys = part.states["state"].to_pylist()
        is_new = pa.array([key not in self._known_states for key in keys], pa.bool_())
        part = part._replace(states=part.states.filter(is_new))
        end = manifest.episodes + len(part.episodes)
        stamp = str(manifest.last_stamp)
        if self.folder is None:
            self._parts.append(part)
        else:
            stamp = write_part(self.folder, part_name(manifest.episodes, end), part, stamp)
        self._known_states.update(keys)
        self._manifest = replace(manifest, episodes=end, last_stamp=stamp)
        if self.folder is not None:
            self._manifest.write(self.folder)
        return len(part.states)

    def log(self, *, max_parts: int | None = None) -> Log:
        """The log so far. A folder's parts are not read until they are needed."""
        if self.folder is not None:
            return open_folder(self.folder, max_parts=max_parts)
        setup = self._started().setup
        parts = self._parts[:max_parts]
        sizes = [len(part.steps) for part in parts]
        if sum(sizes) <= limits.LARGE_ROWS:
            return Log(setup, self.n_episodes, partial(joined, parts))
        spans = [partial(_chunks_of, parts[group]) for group in _groups(sizes)]
        return LargeLog.of(setup, self.n_episodes, sum(sizes), spans, None)

    def _started(self) -> Manifest:
        if self._manifest is None:
            raise RuntimeError("The log has not been started.")
        return self._manifest


def open_folder(folder: Path, *, max_parts: int | None = None) -> Log:
    manifest = Manifest.read(folder)
    names, n_episodes = _finished_parts(folder, manifest)
    names = names[:max_parts]
    footers = [part_footer(folder, name) for name in names]
    sizes = [size for size, _ in footers]
    if sum(sizes) <= limits.LARGE_ROWS:
        read = partial(_read_parts, folder.absolute(), manifest, names)
        return Log(manifest.setup, n_episodes, read, folder)
    # Each span checks its own stretch of the chain of stamps.
    stamps = [manifest.first_stamp, *(stamp for _, stamp in footers[1:]), None]
    read_span = partial(_read_span, folder.absolute(), manifest)
    spans = [partial(read_span, names[g], stamps[g.start], stamps[g.stop]) for g in _groups(sizes)]
    return LargeLog.of(manifest.setup, n_episodes, sum(sizes), spans, folder)


def _groups(sizes: Sequence[int]) -> list[slice]:
    """Of consecutive parts that make about one chunk."""
    starts = np.cumsum([0, *sizes[:-1]])
    firsts = np.searchsorted(starts, chunk_starts(starts)).tolist()
    return [slice(*pair) for pair in pairwise([*firsts, len(sizes)])]


def _read_span(
    folder: Path,
    manifest: Manifest,
    names: Sequence[str],
    stamp: str | None,
    last_stamp: str | None,
    has_features: bool,
) -> Iterator[Tables]:
    parts, stamps = zip(*_checked_parts(folder, manifest, names, stamp), strict=True)
    if last_stamp not in (None, stamps[-1]):
        raise damaged(f"The log part {folder / 'steps' / names[-1]}", NOT_OURS)
    return _chunks_of(parts, has_features)


def _chunks_of(parts: Sequence[Part], has_features: bool) -> Iterator[Tables]:
    if not has_features:
        parts = [part._replace(steps=_without_lists(part.steps)) for part in parts]
    for part in parts if len(parts) == 1 else ():
        if len(part.steps) > 2 * limits.ROWS_PER_CHUNK:  # Format 2 has converted tables in one.
            return (joined([piece]) for piece in split_part(part))
    return iter([joined(parts)])


def _without_lists(steps: pa.Table) -> pa.Table:
    return steps.select([field.name for field in steps.schema if not pa.types.is_list(field.type)])


def split_part(part: Part) -> Iterator[Part]:
    """Into chunks of whole episodes. Each lists its own states."""
    firsts = episode_starts(part.steps["episode"].to_pandas())
    starts = [*chunk_starts(firsts).tolist(), len(part.steps)]
    for start, stop in pairwise(starts):
        steps = part.steps[start:stop]
        episodes = part.episodes[slice(*np.searchsorted(firsts, [start, stop]).tolist())]
        is_met = pc.is_in(part.states["state"], steps["state"].unique())
        yield Part(steps, episodes, part.states.filter(is_met))


def _read_parts(folder: Path, manifest: Manifest, names: Sequence[str]) -> Tables:
    parts = []
    n_rows = 0
    for part, _ in _checked_parts(folder, manifest, names, manifest.first_stamp):
        parts.append(part)
        n_rows += len(part.steps)
        check_rows(n_rows)
    try:
        tables = joined(parts)
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise damaged(str(folder), "its parts have different columns") from error
    if parts and manifest.first_stamp is None:
        listed = tables.states["state"]
        if listed.duplicated().any() or set(listed) != set(tables.steps["state"].unique()):
            raise damaged(str(folder), "states/ does not list the states of steps/")
    return tables


def _checked_parts(
    folder: Path, manifest: Manifest, names: Sequence[str], stamp: str | None
) -> Iterator[tuple[Part, str | None]]:
    """Consecutive parts, of which the first follows `stamp`, each with the stamp after it."""
    for name in names:
        part, stamp = read_part(folder, name, stamp)
        path = folder / "steps" / name
        check_content(part, path, manifest.setup)
        span = part_span(name) or range(0)
        if span.stop == manifest.episodes and stamp != manifest.last_stamp:
            raise damaged(f"The log part {path}", NOT_OURS)
        if span.start < manifest.episodes < span.stop:
            raise damaged(f"The log part {path}", "this log's own part ended at another episode")
        yield part, stamp


def _finished_parts(folder: Path, manifest: Manifest) -> tuple[list[str], int]:
    """The parts' file names in order, and the number of episodes in them."""
    names = []
    end = 0
    for path in sorted((folder / "steps").glob("[!._]*")):
        span = part_span(path.name)
        if not span or span.start < end:
            raise InputError(f"{path} is not a part of this log. Move it out of the folder.")
        if span.start > end:
            raise _missing_part(folder, end)
        names.append(path.name)
        end = span.stop
    if end < manifest.episodes:
        raise _missing_part(folder, end)
    return names, end


def _missing_part(folder: Path, episode: int) -> InputError:
    return damaged(str(folder), f"the part that starts at episode {episode} is missing from steps/")


def _remove_unfinished(folder: Path) -> None:
    for table in Part._fields:
        for path in (folder / table).glob("*"):
            orphan = part_span(path.name) and not (folder / "steps" / path.name).exists()
            if orphan or path.name.endswith(DRAFT_SUFFIX):
                path.unlink()
