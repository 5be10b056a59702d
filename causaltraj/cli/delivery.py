"""Running a verb, printing its result and writing its files, so that none of them is lost."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import typer

from causaltraj.core.errors import EpisodeError, InputError, StepError, warn
from causaltraj.core.inputs import (
    files_behind,
    refuse_inputs,
    refuse_mentioned,
    refuse_other_code,
    watch_reads,
)
from causaltraj.core.stops import INTERRUPTED
from causaltraj.core.text import visible

INTERRUPTION = 130
CHECK_MARKS = {True: "ok", False: "WARNING", None: "skipped"}


def deliver(
    verb: Any, options: dict[str, Any], has_page: bool = False, exports: Sequence[str] = ()
) -> Any:
    from causaltraj.core.files import output_path
    from causaltraj.core.result_files import TABLE_SUFFIXES
    from causaltraj.pages.render import PAGE_SUFFIXES

    suffixes = {
        "out": (*TABLE_SUFFIXES, *PAGE_SUFFIXES * has_page),
        "figure": [".png"],
        "export": exports,
    }
    paths = {n: output_path(options.pop(n), own) for n, own in suffixes.items() if n in options}
    has_diagnostics = options.pop("diagnostics", False)
    for path in paths.values():
        refuse_inputs(path, files_behind(options))
    if "export" in paths:
        refuse_other_code(paths["export"])
    # The user's own code may read a file that no option names.
    opened = watch_reads() if any(path.exists() for path in paths.values()) else set()
    errors: list[Exception] = []
    try:
        result = verb(**options)
    except (EpisodeError, StepError) as error:
        if (result := error.result) is None:
            raise
        errors.append(error)
    result = result._with_flags(**{n: str(path) for n, path in paths.items() if n != "out"})
    writers = {"out": _save, "figure": _draw, "export": _export}
    tasks: list[Callable[[], None]] = [partial(_print, result, has_diagnostics)]
    tasks += [partial(_write, writers[n], result, path, {*opened}) for n, path in paths.items()]
    for task in tasks:
        try:
            task()
        except (InputError, OSError) as error:
            errors.append(error)
    for other in errors[1:]:
        warn(str(other))
    if errors:
        raise errors[0]
    exit_if_interrupted(result)
    return result


def exit_if_interrupted(*results: Any) -> None:
    if any(result is not None and INTERRUPTED in result.notes for result in results):
        raise typer.Exit(INTERRUPTION)


def _print(result: Any, has_diagnostics: bool) -> None:
    print(result, flush=True)
    for check in result.diagnostics if has_diagnostics else ():
        print(visible(f"[{CHECK_MARKS[check.passed]}] {check.name}: {check.verdict}"))


def _write(writer: Callable[[Any, Path], None], result: Any, path: Path, opened: set[Any]) -> None:
    refuse_inputs(path, opened)
    refuse_mentioned(path, opened)
    try:
        writer(result, path)
    except OSError as error:
        raise type(error)(f"{path} could not be written ({error.strerror or error})") from error


def _save(result: Any, path: Path) -> None:
    if result._is_unfinished and path.exists():
        others = (path.with_stem(f"{path.stem}-unfinished-{number}") for number in count(1))
        earlier, path = path, next(other for other in others if not other.exists())
        warn(f"{earlier} is left as it was. This unfinished result is in {path}.")
    result.save(path)


def _draw(result: Any, path: Path) -> None:
    from causaltraj.core.files import write_atomically

    write_atomically(path, result.plot()._repr_png_())


def _export(result: Any, path: Path) -> None:
    before = path.exists() and path.stat().st_ino
    result.export(path)
    if path.stat().st_ino != before:
        print(visible(f"Wrote {path}"))
