"""How a verb was called, as plain data, and the command line that says the same."""

import inspect
import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Self

from causaltraj.core.checks import as_list, named_ranges
from causaltraj.core.specs import name_of, spec_from

# By option, the flag that is repeated for each of its items.
REPEATED = {
    f"{flag}s": flag
    for flag in [
        "wrapper",
        "method",
        "covariate",
        "state",
        "ranking",
        "estimator",
        "failure",
        "group",
        "kind",
        "target",
    ]
}
REPEATED |= {"curves": "curves", "vary": "vary", "disturbances": "disturb"}
WITH_COMMAS = ("feature_names", "action_names")
WITH_RANGES = ("groups", "vary")
NO_BEARING = ("workers", "scheduler", "executor", "progress", "fast_path")  # on any result
ROLES = ("policy", "baseline", "reference", "env", "trained_in")


@dataclass(frozen=True)
class Call:
    verb: str = ""
    # Those that differ from their defaults. An object that no name loads is a word in capitals.
    options: Mapping[str, Any] = field(default_factory=dict)
    names: Mapping[str, str] = field(default_factory=dict)  # by role, for people to read

    @classmethod
    def of(cls, function: Callable[..., Any], arguments: Any, keywords: Mapping[str, Any]) -> Self:
        signature = inspect.signature(function)
        given = dict(zip(signature.parameters, arguments, strict=False)) | dict(keywords)
        defaults = function.__kwdefaults__ or {}
        given = {n: own for n, own in given.items() if own is not None and n not in NO_BEARING}
        order = sorted(given, key=lambda name: (name not in ("env", "policy"), name))
        options = {name: _spelled(name, given[name]) for name in order}
        return cls(
            function.__name__,
            {name: own for name, own in options.items() if own != defaults.get(name)},
            {role: _shown(given[role]) for role in ROLES if role in given},
        )

    @property
    def has_blanks(self) -> bool:
        return any(name.upper() in as_list(own) for name, own in self.options.items())

    def line(self, out: str) -> str:
        options = dict(self.options)
        log = [] if "policy" in options else [options.pop("env")]
        return command(self.verb, options | {"out": out}, *log)


def _spelled(name: str, value: Any) -> Any:
    if name in WITH_RANGES:
        return named_ranges(value, name)
    if name in WITH_COMMAS:
        return value if isinstance(value, str) else ",".join(map(str, value))
    if name in REPEATED:
        return [_single(name, item) for item in as_list(value)]
    return _single(name, value)


def _single(name: str, value: Any) -> Any:
    if isinstance(value, str | PathLike):
        return name_of(value)
    is_table = name in ROLES and hasattr(value, "tolist")
    try:
        return name.upper() if is_table else json.loads(json.dumps(value, default=_listed))
    except (TypeError, ValueError):
        is_class = isinstance(value, type) and value.__module__ != "__main__"
        spec = name_of(value) if is_class else spec_from(value, Path())
        return spec if spec and "<" not in spec else name.upper()


def _listed(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError
    return value.tolist()


def _shown(thing: Any) -> str:
    name = getattr(thing, "name", None) if not isinstance(thing, PathLike) else None
    return name if isinstance(name, str) else name_of(thing).removeprefix("__main__:")


def command(verb: str, options: Mapping[str, Any], *arguments: str) -> str:
    words = ["causaltraj", *verb.split(), *arguments]
    for name, value in options.items():
        flag = "--" + REPEATED.get(name, name).replace("_", "-")
        if value is True:
            words.append(flag)
        elif name in REPEATED:
            value = map("=".join, value.items()) if isinstance(value, Mapping) else value
            words += [word for item in value or () for word in (flag, str(item))]
        elif value is not None and value is not False and value != {}:
            words += [flag, value if isinstance(value, str) else json.dumps(value, default=float)]
    return shlex.join(words)
