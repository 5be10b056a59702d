"""Abstractions by name: the built-in ones, and the user's code."""

import re
from collections.abc import Mapping
from typing import Any

from causaltraj.core.errors import InputError
from causaltraj.core.result_files import TABLE_SUFFIXES
from causaltraj.core.specs import load_spec, name_of
from causaltraj.logs.log import Log
from causaltraj.states.abstractions import (
    Bins,
    Exact,
    MiniGridMission,
    MiniGridPose,
    MiniGridView,
    Rounded,
    StateAbstraction,
    UserCode,
)
from causaltraj.states.program_lines import lines_in_file
from causaltraj.states.rules import LINES, Rules

BUILT_IN: dict[str, type[StateAbstraction]] = {
    "exact": Exact,
    "minigrid-view": MiniGridView,
    "minigrid-mission": MiniGridMission,
    "minigrid-pose": MiniGridPose,
    r"round:-?\d{1,2}": Rounded,
    r"bins:[1-9]\d{0,3}": Bins,
    r"rules(:[1-9]\d?)?": Rules,
    LINES + "[0-9a-f]{8}": Rules,
}


def built_in(name: Any, fitted: Mapping[str, Any] | None = None) -> StateAbstraction | None:
    """None if `name` is not a built-in's. This never imports or runs anything."""
    for pattern, kind in BUILT_IN.items():
        if isinstance(name, str) and re.fullmatch(pattern, name):
            return kind(name).with_data(fitted or {})
    return None


def load_abstraction(given: Any) -> StateAbstraction:
    """A built-in's name, a program, a spec, a function, or a class or object with a key method."""
    if isinstance(given, StateAbstraction):
        return given
    if found := built_in(given):
        return found
    if hasattr(given, "as_abstraction"):
        return load_abstraction(given.as_abstraction())
    if name_of(given).lower().endswith(TABLE_SUFFIXES):
        return lines_in_file(given)
    code = given
    if isinstance(code, str):
        if ":" not in code or code.startswith(("round:", "bins:", "rules:")):
            raise InputError(
                f"Unknown abstraction {code!r}. Choose auto, exact, round:DIGITS, bins:N, "
                "rules:N, minigrid-view, minigrid-mission or minigrid-pose, or name a program's "
                "file, or a function as file.py:name."
            )
        code = load_spec(code)
    if isinstance(code, type) and hasattr(code, "key"):
        code = code()
    if not callable(code) and not hasattr(code, "key"):
        raise InputError("An abstraction is a function of the observation, or has a key method.")
    return UserCode(name_of(given), code)


def logged_abstraction(log: Log) -> StateAbstraction | None:
    """The log's abstraction, if it is known and built in."""
    origin = log.setup.origin()
    return built_in(origin.get("abstraction"), origin.get("fitted_abstraction"))


def is_auto(abstraction: Any) -> bool:
    return isinstance(abstraction, str) and abstraction == "auto"
