"""The settings that the RL Zoo keeps beside an archive, read as data."""

import ast
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from causaltraj.core.errors import InputError
from causaltraj.core.files import existing_file

CONFIG = "config.yml"
TASK_ID = re.compile(r".+-v\d+")
VEC_ENV = "stable_baselines3.common.vec_env"


class NamedWrapper(NamedTuple):
    module: str
    name: str
    kwargs: Mapping[str, Any]

    def __str__(self) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.kwargs.items())
        return f"{self.name}({arguments})" if arguments else self.name


@dataclass(frozen=True)
class ZooSettings:
    path: Path
    task: str  # the id that it was trained on, or else a name that may hold that
    wrappers: Sequence[NamedWrapper]  # from the inside out
    env_kwargs: Mapping[str, Any]
    has_normalizer: bool | None  # None if the file does not tell
    scales_observations: bool


def run_folder(archive: Path) -> Path | None:
    """The folder with a run's settings, which serve its best model and checkpoints too."""
    configs = archive.parent.glob(f"*/{CONFIG}")
    folders = [config.parent for config in configs if _is_of_a_run(config.parent)]
    if TASK_ID.fullmatch(archive.stem):  # It is a run of its own, and others may lie beside it.
        folders = [own for own in folders if not own.with_name(f"{own.name}.zip").exists()]
    return folders[0] if len(folders) == 1 else None


def _is_of_a_run(folder: Path) -> bool:
    has_companion = any((folder / name).is_file() for name in ("args.yml", "vecnormalize.pkl"))
    return has_companion or bool(TASK_ID.fullmatch(folder.name))


def settings_beside(archive: Path) -> ZooSettings | None:
    """In the archive's own folder, in its run's, or next to it as on Hugging Face."""
    folders = archive.parent / archive.stem, run_folder(archive), archive.parent
    folder = next((place for place in folders if place and (place / CONFIG).is_file()), None)
    if folder is None:
        return None
    path = folder / CONFIG
    config, kwargs, arguments = (_read(folder / n) for n in (CONFIG, "env_kwargs.yml", "args.yml"))
    try:
        if not path.stat().st_size and (arguments or folder != archive.parent):
            raise ValueError("it is empty")
        wrappers = [
            *_wrappers(config.get("env_wrapper")),
            *_wrappers(config.get("vec_env_wrapper")),
        ]
        if (count := _count(_unquoted(config.get("frame_stack")))) > 1:
            wrappers.append(NamedWrapper(VEC_ENV, "VecFrameStack", {"n_stack": count}))
        normalizing = _normalizing(config.get("normalize"))
        for wrapper in [wrapper for wrapper in wrappers if wrapper.name == "VecNormalize"]:
            wrappers.remove(wrapper)
            normalizing = wrapper.kwargs
        for layer in (config.get("env_kwargs"), arguments.get("env_kwargs")):
            kwargs = {**kwargs, **_keywords(layer, "env_kwargs")}
        kwargs.pop("render_mode", None)
        if any(map(_holds_object, (kwargs, wrappers))):
            raise ValueError("an argument is a Python object, and no plain data")
    except (ValueError, RecursionError) as error:
        raise _unreadable(path, error) from error
    # The Zoo leaves out what is off, but a user's own file may leave out anything.
    tells = normalizing is not None or "normalize" in config or "n_timesteps" in config
    return ZooSettings(
        path,
        task=str(
            arguments.get("env") or (archive.stem if folder == archive.parent else folder.name)
        ),
        wrappers=wrappers,
        env_kwargs=kwargs,
        has_normalizer=normalizing is not None if tells else None,
        scales_observations=normalizing is not None and bool(normalizing.get("norm_obs", True)),
    )


class _Object:
    """Stands for what only running the file could build."""


class _Loader(yaml.SafeLoader):
    def construct_tagged(self, tag: str, node: Any) -> Any:
        if tag.endswith("python/tuple"):
            return tuple(self.construct_sequence(node, deep=True))
        if tag.endswith("python/object/apply:collections.OrderedDict"):
            return dict(*self.construct_sequence(node, deep=True))
        return _Object()


_Loader.add_multi_constructor("", _Loader.construct_tagged)


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        return _keywords(yaml.load(existing_file(path).read_bytes(), _Loader), "its content")
    except (yaml.YAMLError, OSError, TypeError, ValueError, RecursionError) as error:
        raise _unreadable(path, error) from error


def _unreadable(path: Path, error: Exception) -> InputError:
    return InputError(
        f"Cannot read the RL Zoo's settings in {path}: {' '.join(str(error).split())}. Mend the "
        "file, or move it away and give the wrappers and arguments yourself."
    )


def _holds_object(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_object, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _Object)


def _keywords(value: Any, what: str) -> dict[str, Any]:
    """From a mapping, or from the Python text of one."""
    if isinstance(value, str):
        with suppress(SyntaxError, TypeError, ValueError):
            code = ast.parse(value.strip(), mode="eval").body
            if isinstance(code, ast.Call) and ast.unparse(code.func) == "dict" and not code.args:
                value = {word.arg: ast.literal_eval(word.value) for word in code.keywords}
            else:
                value = ast.literal_eval(code)
    if value is not None and not (isinstance(value, dict) and all(type(k) is str for k in value)):
        raise ValueError(f"{what} must be plain values by name, unlike {repr(value)[:60]}")
    return dict(value or {})


def _normalizing(value: Any) -> Mapping[str, Any] | None:
    """VecNormalize's arguments, if there was one."""
    word = str(value).lower()
    if not value or word == "false":
        return None
    return {} if word in ("true", "1") else _keywords(value, "normalize")


def _unquoted(value: Any) -> Any:
    """To YAML, even a bare 1e-3 is text."""
    for kind in (int, float) if isinstance(value, str) else ():
        with suppress(ValueError):
            return kind(value)
    return value


def _count(value: Any) -> int:
    if value is not None and not (isinstance(value, int | float) and value % 1 == 0):
        raise ValueError(f"frame_stack must be a whole number, unlike {value!r}")
    return int(value or 0)


def _wrappers(listed: Any) -> list[NamedWrapper]:
    """Each is a dotted name, or a mapping from one to its arguments."""
    if isinstance(listed, list | tuple):
        return [wrapper for entry in listed for wrapper in _wrappers(entry)]
    named = {listed: None} if isinstance(listed, str) else _keywords(listed, "a wrapper")
    if len(named) > 1:
        raise ValueError(f"one wrapper has the names {', '.join(named)}, so check the indentation")
    for dotted, kwargs in named.items():
        module, _, name = dotted.strip().rpartition(".")
        given = _keywords(kwargs, f"the arguments of {name}")
        return [NamedWrapper(module, name, {key: _unquoted(given[key]) for key in given})]
    return []
