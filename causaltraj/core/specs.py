"""Code that the user names as `module:name` or `file.py:name`."""

import re
import sys
from contextlib import suppress
from functools import reduce
from hashlib import sha256
from importlib import import_module, util
from os import PathLike, fspath
from os.path import isfile, relpath
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from causaltraj.core.errors import InputError
from causaltraj.core.files import existing_file
from causaltraj.core.modules import own_modules, search_also

_loaded_files: dict[tuple[Path, bytes], ModuleType] = {}


def is_spec(text: str) -> bool:
    """A drive's colon, as in C:\\agents, names no code."""
    return ":" in re.sub(r"^[A-Za-z]:[\\/]", "", text)


def load_spec(spec: str, is_policy: bool = False) -> Any:
    source, _, name = spec.rpartition(":")
    if not is_spec(spec) or not source or not name or spec.endswith(".py"):
        raise InputError(f"{spec!r} does not name code. Write module:name or file.py:name.")
    try:
        is_file = source.endswith(".py")
        module = _load_file(existing_file(source), is_policy) if is_file else _import(source)
    except InputError:
        raise
    except SystemExit as error:
        raise InputError(
            f"{source} calls sys.exit when it is imported. Put that under "
            'if __name__ == "__main__":'
        ) from error
    except Exception as error:
        raise InputError(f"Cannot import {source}: {type(error).__name__}: {error}") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        raise InputError(f"{source} defines nothing named {name!r}. Check the spelling.") from None


def name_of(thing: Any) -> str:
    """How a log's settings refer to a file, a spec or a piece of code."""
    if isinstance(thing, str | PathLike):
        return str(fspath(thing))
    if type(thing).__name__ == "EnvSpec":
        return str(thing.id)
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    return f"{named.__module__}:{named.__qualname__}"


def spec_from(thing: Any, folder: Path) -> str:
    """A name by which it can be loaded again, with any file as seen from the folder. Else empty."""
    if isinstance(thing, FunctionType):
        source = thing.__code__.co_filename
        is_named = thing.__globals__.get(thing.__name__) is thing and isfile(source)
        is_importable = is_named and thing.__module__ != "__main__"
        thing = f"{source}:{thing.__name__}" if is_importable else None
    if not isinstance(thing, str | PathLike):
        return ""
    file, rest = _file_and_rest(name_of(thing), Path())
    if file is None:
        return name_of(thing)
    with suppress(ValueError):  # It is on another drive.
        return Path(relpath(file.resolve(), folder.resolve())).as_posix() + rest
    return f"{file.resolve()}{rest}"


def spec_beside(spec: str, folder: Path) -> str:
    """The reverse of `spec_from`."""
    file, rest = _file_and_rest(spec, folder)
    return spec if file is None else f"{file}{rest}"


def _file_and_rest(spec: str, folder: Path) -> tuple[Path | None, str]:
    ends = [len(spec), *(found.start() for found in re.finditer("[:=]", spec))]
    files = ((folder / spec[:end], spec[end:]) for end in ends)
    return next(((file, rest) for file, rest in files if isfile(file)), (None, spec))


def file_hash(thing: Any) -> str | None:
    """The SHA-256 of the file that a path or a `file.py:name` spec points to, if it does."""
    if not isinstance(thing, str | PathLike):
        return None
    text = name_of(thing)
    path = Path(text.rpartition(":")[0] if ".py:" in text else text)
    return sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def _import(name: str) -> ModuleType:
    search_also(Path.cwd())
    return import_module(name)


def _load_file(path: Path, is_policy: bool) -> ModuleType:
    """Run the file once per content, however many specs name it."""
    path, source = path.resolve(), path.read_bytes()
    if (path, source) not in _loaded_files:
        # Under its own name a worker can import it too, unless another module has that name.
        name = path.stem
        is_taken = not name.isidentifier() or name in sys.modules
        if is_taken or getattr(util.find_spec(name), "origin", None) not in (None, str(path)):
            name = f"_causaltraj_spec_{len(_loaded_files)}"
        module = ModuleType(name)
        module.__file__ = str(path)
        sys.modules[name] = module
        try:
            with own_modules(path, is_policy):
                exec(compile(source, path, "exec"), module.__dict__)
        except BaseException:
            sys.modules.pop(name, None)
            raise
        _loaded_files[path, source] = module
    return _loaded_files[path, source]
