"""Running a user's file so that it gets its own helper modules, whatever others have been run."""

import ast
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any
from uuid import uuid4

from causaltraj.core.errors import InputError

# What the files of policies have put on the search path, and the packages they imported from there.
_policy_folders: set[str] = set()
_policy_packages: set[str] = set()


def is_users_module(name: str, module: Any) -> bool:
    if type(module) is not ModuleType or module.__name__ != name:
        return False
    file = vars(module).get("__file__") or ""
    installed = "-packages" in file or file.startswith(sysconfig.get_path("stdlib"))
    return file.endswith(".py") and not installed and _package(name) != "causaltraj"


def search_also(folder: Path | str) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


@contextmanager
def own_modules(file: Path, is_policy: bool) -> Iterator[None]:
    """While the file runs, its folders come first, and modules that it must not share are hidden.

    Those are namesakes of its neighbours, and for a policy all that other policies brought. What it
    imports in their place stays its own.
    """
    folders = _folders(file)
    hidden = {name for name in map(_package, list(sys.modules)) if _is_namesake(name, folders)}
    hidden |= _policy_packages if is_policy else set()
    aside = {name: sys.modules.pop(name) for name in list(sys.modules) if _package(name) in hidden}
    known = set(sys.modules)
    usual = list(sys.path)
    sys.path[:] = [*folders, *(p for p in usual if not (is_policy and p in _policy_folders))]
    try:
        yield
    finally:
        added = [*folders, *(entry for entry in sys.path if entry not in usual)]
        new = {name: sys.modules[name] for name in sys.modules.keys() - known}
        files = {name: m.__file__ for name, m in new.items() if is_users_module(name, m)}
        if is_policy:
            _policy_folders.update(set(added) - set(usual))
            _policy_packages.update(name for name in map(_package, files) if _lies_in(name, added))
        for name in (name for name in new if _package(name) in hidden):
            # Under another name, a worker is sent the module itself.
            vars(sys.modules.pop(name))["__name__"] = f"_{uuid4().hex}"
        sys.modules.update(aside)
        sys.path[:] = usual
        for entry in added:
            search_also(entry)
    for source in (file, *(Path(str(other)) for other in files.values())):
        _refuse_late_imports(source, folders)


def _folders(file: Path) -> list[str]:
    """Its own, and the root of its checkout if it would else import from another checkout."""
    folders = [str(file.parent)]
    for name in _imports(ast.parse(file.read_bytes())):
        nearest = next((str(up) for up in file.parents if _place(name, [str(up)])), None)
        if nearest and nearest not in folders and _is_namesake(name, [nearest]):
            folders.append(nearest)
    return folders


def _imports(code: ast.AST) -> Iterator[str]:
    for node in ast.walk(code):
        if isinstance(node, ast.Import):
            yield from (_package(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield _package(node.module)


def _package(name: str) -> str:
    return name.partition(".")[0]


def _place(name: str, folders: list[str] | None = None) -> str | None:
    """The file or folder of a top-level module: in these folders, or else as `import` finds it."""
    if folders is None and name in sys.modules:
        spec = getattr(sys.modules[name], "__spec__", None)
        return _location(spec) if spec else getattr(sys.modules[name], "__file__", None)
    return _location(PathFinder.find_spec(name, folders))


def _location(spec: Any) -> str | None:
    place = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
    return str(Path(place).resolve()) if place else None


def _lies_in(name: str, folders: list[str]) -> bool:
    return _place(name, folders) == (_place(name) or "")


def _is_namesake(name: str, folders: list[str]) -> bool:
    """Does `import name` give another of the user's modules than the one in these folders?"""
    own = _place(name, folders) if name.isidentifier() and name != "__main__" else None
    if own is None or (found := _place(name)) in (None, own):
        return False
    members = (item for item in list(sys.modules.items()) if _package(item[0]) == name)
    return any(is_users_module(*m) for m in members) or (bool(found) and name not in sys.modules)


def _refuse_late_imports(source: Path, folders: list[str]) -> None:
    """An import inside a function runs when nothing is hidden any more."""
    for function in ast.walk(ast.parse(source.read_bytes())):
        for name in _imports(function) if isinstance(function, ast.FunctionDef) else ():
            if _is_namesake(name, folders):
                raise InputError(
                    f"{source} imports {name!r} inside a function, where it would get "
                    f"{_place(name)} and not its own. Import it at the top of the file."
                )
