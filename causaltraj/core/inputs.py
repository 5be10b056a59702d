"""The files that a piece of work reads, none of which its outputs may replace."""

import inspect
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import source_from_cache
from itertools import combinations
from pathlib import Path
from typing import Any

from causaltraj.core.errors import InputError
from causaltraj.core.modules import is_users_module

EXPORT_MARK = b" from causaltraj's "  # in the title of every export
RESULT_MARK = b"provenance"  # a column of every result
ONNX_OPENING = b"\x08"  # the tag of its first field
MAX_SPEC_PARTS, LONGEST_NAME = 8, 4096


def files_behind(given: Any) -> Iterator[Path]:
    """Of an option's value: a path, a spec, a module's name, code, or any nesting of those."""
    if isinstance(given, Mapping | list | tuple):
        for part in given.values() if isinstance(given, Mapping) else given:
            yield from files_behind(part)
    elif isinstance(given, str | os.PathLike):
        for name in _stretches(str(os.fspath(given))):
            named = os.path.expanduser(name), _module_file(name)
            yield from (Path(file).resolve() for file in named if os.path.isfile(file))
    elif isinstance(given, partial):
        yield from files_behind([given.func, given.args, given.keywords])
    elif not isinstance(given, int | float | None):
        code = getattr(getattr(given, "__func__", given), "__code__", None)
        kind = given if isinstance(given, type) else type(given)
        source = getattr(sys.modules.get(kind.__module__), "__file__", None)
        held = [getattr(given, "__dict__", {}).get(name) for name in ("read_from", "path")]
        yield from files_behind([code.co_filename if inspect.iscode(code) else source, held])


def _stretches(spec: str) -> Iterator[str]:
    """Each run of its parts, since policy:agent.onnx:action=mean names a file in its middle."""
    cuts = [found.start() for found in re.finditer("[:=]", spec)][:MAX_SPEC_PARTS]
    pairs = combinations([-1, *cuts, len(spec)], 2) if len(spec) < LONGEST_NAME else ()
    return (spec[start + 1 : end] for start, end in pairs)


def _module_file(name: str) -> str:
    """Found without importing anything."""
    places: Any = [os.getcwd(), *sys.path]
    spec = None
    for part in name.split("."):
        spec = PathFinder.find_spec(part, places) if part.isidentifier() else None
        if spec is None:
            return ""
        places = list(spec.submodule_search_locations or ())
    return (spec and spec.origin) or ""


def imported_files() -> list[str]:
    """The user's own modules."""
    return [
        own.__file__ or "" for name, own in list(sys.modules.items()) if is_users_module(name, own)
    ]


def watch_reads() -> set[Any]:
    """Grows by each file that this process opens to read. A hook cannot be removed again."""
    opened = set()

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not arguments[2] & os.O_WRONLY and not isinstance(arguments[0], int):
            name = os.path.abspath(os.fsdecode(arguments[0]))
            with suppress(ValueError):  # An import reads the compiled form alone.
                name = source_from_cache(name)
            opened.add(name)

    sys.addaudithook(note)
    return opened


def refuse_inputs(out: Path, inputs: Iterable[Any]) -> None:
    """Links of both kinds count as the files that they lead to."""
    if out.exists() and any(os.path.exists(file) and out.samefile(file) for file in inputs):
        raise InputError(f"{out} is also an input, which nothing may replace. Name another file.")


def refuse_other_code(export: Path) -> None:
    """Code and networks are read in ways that no option shows, and an export is neither."""
    content = export.read_bytes() if export.exists() else b""
    if EXPORT_MARK not in content:
        refuse_inputs(export, imported_files())
        if export.suffix.lower() == ".onnx" and content.startswith(ONNX_OPENING):
            raise InputError(
                f"{export} holds a network, which nothing may replace. Name another file."
            )


def refuse_mentioned(out: Path, opened: Iterable[Any]) -> None:
    """Compiled readers, such as Parquet's, open files unseen. The user's source names them."""
    if out.exists() and not any(mark in out.read_bytes() for mark in (EXPORT_MARK, RESULT_MARK)):
        sources = {*imported_files(), *(name for name in opened if name.endswith(".py"))}
        own = (Path(name) for name in sources if os.path.isfile(name) and "-packages" not in name)
        quoted = re.compile(rb"[\"'/]" + re.escape(os.fsencode(out.name)) + rb"[\"']")
        refuse_inputs(out, (out for file in own if quoted.search(file.read_bytes())))
