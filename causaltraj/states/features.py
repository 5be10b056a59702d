"""The features that a log keeps for each step."""

from collections.abc import Callable
from typing import Any

from causaltraj.core.errors import InputError
from causaltraj.core.specs import load_spec


def load_features(given: Any) -> Callable[[Any], Any] | None:
    """A function from an observation to numbers, arrays, or a dict of them by name."""
    if given is None or callable(given):
        return given
    if given == "observation":
        return _unchanged
    function = load_spec(given) if isinstance(given, str) and ":" in given else None
    if not callable(function):
        raise InputError(
            f"Unknown features {given!r}. Write observation, or name a function of the "
            "observation as file.py:name."
        )
    return function


def _unchanged(observation: Any) -> Any:
    return observation
