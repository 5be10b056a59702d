"""The study folder, whose results belong together and never replace a user's file.

A record lists the hash of each file that `run` wrote. New results are made in a hidden folder and
moved in at the end. While the old ones may not match the log, a note in the folder says so.
"""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from itertools import count
from pathlib import Path

from causaltraj.core.errors import InputError, warn
from causaltraj.core.files import (
    MANIFEST,
    STALE,
    STALE_NOTE,
    STUDY_RECORD,
    check_folder,
    lock_folder,
    write_atomically,
)
from causaltraj.core.inputs import refuse_inputs
from causaltraj.pages.results import Result

TABLES = (
    *("effects", "ranking", "curves", "comparison", "gate"),
    *("faults", "interactions", "evaluation", "program"),
)
PAGES = ("report.html", "report.md")
FIGURES = "report_figures"
STAGING = ".causaltraj-staging"
UNFINISHED = "unfinished"
RECORD_KEY = "written_by_causaltraj"


def check_study_folder(folder: Path, inputs: Sequence[Path] = ()) -> None:
    """Refuse if a run would replace an input, or a file that is not an earlier run's own."""
    check_folder(folder)
    check_folder(folder / FIGURES)
    for path in _results(folder):
        refuse_inputs(path, inputs)
    record = _record(folder)
    stale = folder / STALE
    theirs = [stale] if stale.exists() and _hash(stale) != sha256(STALE_NOTE).hexdigest() else []
    theirs += [p for p in _results(folder) if _hash(p) not in record.get(_name(p, folder), ())]
    if theirs:
        raise _in_the_way(theirs[0])


@contextmanager
def replacing_results(folder: Path) -> Iterator[Path]:
    """Yield a folder for the new results, which replace the old ones if the block ends well."""
    lock = lock_folder(folder)
    staging = folder / STAGING
    stale = folder / STALE
    try:
        before = _log_state(folder)
        was_stale = stale.exists()
        if _results(folder):
            write_atomically(stale, STALE_NOTE)
        shutil.rmtree(staging, ignore_errors=True)
        try:
            yield staging
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            if not was_stale and _log_state(folder) == before:
                stale.unlink(missing_ok=True)
            raise
        try:
            check_study_folder(folder)  # The user may have written something meanwhile.
        except InputError as error:
            raise InputError(f"{error} The new results are in {staging}.") from None
        _move_in(staging, folder)
    finally:
        lock.release()


@contextmanager
def hanging_on_errors(finished: Mapping[str, Result | None]) -> Iterator[None]:
    """So that they can be printed, also where nothing can be written."""
    try:
        yield
    except OSError as error:
        vars(error)["finished"] = list(filter(None, finished.values()))
        raise


@contextmanager
def keeping_on_failure(folder: Path, finished: Mapping[str, Result | None]) -> Iterator[None]:
    """If the block raises, the results that are in `finished` by then are written all the same.

    They go to a new folder of their own, so that they never mix with an earlier run's.
    """
    try:
        yield
    except Exception as error:
        if any(finished.values()):
            names = (f"{UNFINISHED}-{number}" for number in count(1))
            place = next(folder / name for name in names if not (folder / name).exists())
            with suppress(OSError, InputError):  # The first error is the one to report.
                files = ", ".join(save_tables(finished, place))
                warn(f"The run failed. What it had finished is in {place}: {files}.")
                error.add_note(f"The finished results are in {place}.")
        raise


def save_tables(results: Mapping[str, Result | None], folder: Path) -> list[str]:
    files = {f"{name}.csv": result for name, result in results.items() if result is not None}
    for name, result in files.items():
        result.save(folder / name)
    return list(files)


def _move_in(staging: Path, folder: Path) -> None:
    old = {_name(path, folder): [_hash(path)] for path in _results(folder)}
    new = {_name(path, staging): [_hash(path)] for path in _results(staging)}
    write_atomically(folder / STALE, STALE_NOTE)
    _write_record(folder, {name: old.get(name, []) + new.get(name, []) for name in old | new})
    for name in old:  # All go first, so that old and new never stand side by side.
        (folder / name).unlink()
    for name in new:
        write_atomically(folder / name, (staging / name).read_bytes())
    _write_record(folder, new)
    (folder / STALE).unlink()
    shutil.rmtree(staging)


def _results(folder: Path) -> list[Path]:
    """What stands under the names that a run writes."""
    named = (folder / name for name in (*(f"{table}.csv" for table in TABLES), *PAGES))
    return [*filter(Path.exists, named), *sorted((folder / FIGURES).glob("*.png"))]


def _name(path: Path, folder: Path) -> str:
    return path.relative_to(folder).as_posix()


def _hash(path: Path) -> str:
    return sha256(path.read_bytes()).hexdigest() if path.is_file() else ""


def _log_state(folder: Path) -> list[str]:
    return [_hash(folder / "log" / MANIFEST), *sorted(map(str, folder.glob("log/steps/[!.]*")))]


def _record(folder: Path) -> Mapping[str, Sequence[str]]:
    """By file name, the hashes that are a run's own."""
    path = folder / STUDY_RECORD
    if not path.exists():
        return {}
    try:
        return dict(json.loads(path.read_bytes())[RECORD_KEY])
    except (ValueError, KeyError, TypeError, IsADirectoryError):
        raise _in_the_way(path) from None


def _write_record(folder: Path, hashes: Mapping[str, Sequence[str]]) -> None:
    write_atomically(folder / STUDY_RECORD, json.dumps({RECORD_KEY: hashes}, indent=1).encode())


def _in_the_way(path: Path) -> InputError:
    return InputError(
        f"{path} was not written by run, or has been changed since, and run would replace it. "
        "Move it away, or name another folder."
    )
