"""Writing files so that a crash leaves either the old content or the new."""

import os
from collections.abc import Iterable
from pathlib import Path

from causaltraj.errors import InputError
from causaltraj.logs.schema import AnyPath

DRAFT_SUFFIX = ".draft"


def write_atomically(path: Path, content: bytes) -> None:
    # The leading dot hides a draft from readers of a Parquet folder.
    draft = path.with_name(f".{path.name}{DRAFT_SUFFIX}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def output_path(out: AnyPath, suffixes: Iterable[str]) -> Path:
    """Check a destination before the work that it will hold is done."""
    path, known = Path(out), list(suffixes)
    if path.suffix.lower() not in known:
        raise InputError(f"Cannot tell a format from {path.name!r}. End it in {', '.join(known)}.")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file.")
    check_folder(path.parent)
    return path


def check_folder(folder: Path) -> None:
    for part in (folder, *folder.parents):
        if part.exists() and not part.is_dir():
            raise InputError(f"{part} is a file, where a folder is needed. Name another place.")


def existing_file(source: AnyPath) -> Path:
    path = Path(source)
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    return path
