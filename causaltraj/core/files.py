"""Writing files so that a crash leaves either the old content or the new."""

import errno
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock, Timeout

from causaltraj.core.errors import InputError
from causaltraj.core.types import AnyPath

DRAFT_SUFFIX = ".draft"
# What a log folder consists of. No other output may land there.
MANIFEST, LOCK, LOG_TABLES = "manifest.json", ".lock", ("steps", "episodes", "states")
# A study folder has a record, and a note while its results may not match its log.
STUDY_RECORD, STALE = "study.json", "STALE.txt"
STALE_NOTE = (
    b"The tables and reports here are stale: a run has not finished, or the log has grown since.\n"
    b"They may be missing, or describe an earlier state of the log. Run the study again.\n"
)


def mark_study_stale(log_folder: Path) -> None:
    """Called before a log grows, in case it is a study's."""
    folder = log_folder.resolve()
    study = folder.parent
    if folder.name == "log" and (study / STUDY_RECORD).exists() and not (study / STALE).exists():
        write_atomically(study / STALE, STALE_NOTE)


def write_atomically(path: Path, content: bytes) -> None:
    # The leading dot hides a draft from readers of a Parquet folder.
    draft = path.with_name(f".{path.name}{DRAFT_SUFFIX}")
    make_folder(path.parent)
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def sync_folder(folder: Path) -> None:
    """A new name survives a power cut only once its folder is on the disk."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # Windows cannot open a folder.
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network disks cannot sync one.
            raise
    finally:
        os.close(descriptor)


def lock_folder(folder: Path) -> FileLock:
    make_folder(folder)
    lock = FileLock(folder / LOCK, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another writer is using {folder}. Wait for it to end, or name another folder."
        ) from None
    return lock


def output_path(out: AnyPath, suffixes: Iterable[str]) -> Path:
    """Check a destination before the work that it will hold is done."""
    path = Path(out)
    known = list(suffixes)
    if path.suffix.lower() not in known:
        raise InputError(f"Cannot tell a format from {path.name!r}. End it in {', '.join(known)}.")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file.")
    check_folder(path.parent)
    _refuse_log_files(path)
    return path


def check_folder(folder: Path) -> None:
    for part in (folder, *folder.parents):
        if part.exists() and not part.is_dir():
            raise InputError(f"{part} is a file, where a folder is needed. Name another place.")
    _refuse_log_files(folder)
    nearest = next(part for part in (folder, *folder.absolute().parents) if part.exists())
    try:  # Permissions alone do not tell, on a read-only or a network disk.
        tempfile.TemporaryFile(prefix=".", dir=nearest).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to {nearest} ({error.strerror}). Name another place."
        ) from error


def _refuse_log_files(path: Path) -> None:
    # A link counts both where it stands and where it leads.
    for place in (path.parent.resolve() / path.name, path.resolve()):
        for part in (place, *place.parents):
            if part.name.lower() in (MANIFEST, LOCK, *LOG_TABLES) and _is_log(part.parent):
                raise InputError(
                    f"{path} is among the files of the log {part.parent}. Name another place."
                )


def _is_log(folder: Path) -> bool:
    manifest = folder / MANIFEST
    return manifest.is_file() and (
        (folder / "steps").is_dir() or b'"format_version"' in manifest.read_bytes()
    )


def existing_file(source: AnyPath) -> Path:
    path = Path(source)
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    return path
