"""Reading options that take one value or several."""

from typing import Any


def as_list(given: Any) -> list[Any]:
    """One thing or several, however nested, as a flat list."""
    if isinstance(given, list | tuple):
        return [item for part in given for item in as_list(part)]
    return [] if given is None else [given]


def names(given: Any) -> tuple[str, ...]:
    return tuple(map(str, as_list(given if isinstance(given, str) else list(given))))
