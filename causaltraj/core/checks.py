"""Checks of the verbs' arguments."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from causaltraj.core.errors import InputError


def check_count(name: str, value: object, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputError(f"{name} must be a whole number, not {value!r}.")
    if not least <= int(value) <= most:
        raise InputError(f"{name} must be from {least:,} to {most:,}, not {value}.")


def check_seed(seed: object, name: str = "seed") -> None:
    check_count(name, seed, 0, 2**63 - 1)


def check_share(name: str, value: object, *, zero: bool = False, one: bool = False) -> None:
    """Require a number between 0 and 1; `zero` and `one` admit the ends."""
    if isinstance(value, Real):
        share = float(value)
        if 0 < share < 1 or (zero and share == 0) or (one and share == 1):
            return
    low = "at least 0" if zero else "above 0"
    high = "at most 1" if one else "below 1"
    raise InputError(f"{name} must be {low} and {high}, not {value!r}.")


def check_choice(kind: str, value: object, choices: Iterable[str]) -> None:
    names = list(choices)
    if value not in names:
        raise InputError(f"Unknown {kind} {value!r}. Choose one of: {', '.join(names)}.")


def refuse_unused(options: Iterable[str], reason: str) -> None:
    for option in options:
        raise InputError(f"The option {option} can have no effect here: {reason}. Leave it out.")


def as_list(given: Any) -> list[Any]:
    """One thing or several, however nested, as a flat list."""
    if isinstance(given, list | tuple):
        return [item for part in given for item in as_list(part)]
    return [] if given is None else [given]


def distinct_names(given: Any, what: str) -> list[str]:
    """Of a list, or of text with commas."""
    listed = [own.strip() for own in (given.split(",") if isinstance(given, str) else names(given))]
    if "" in listed or len(set(listed)) < len(listed):
        raise InputError(f"{what} names must be distinct and not empty, unlike {given!r}.")
    return listed


def check_feature_names(given: Sequence[str], own: Sequence[str]) -> None:
    if len(given) != len(own):
        raise InputError(f"There are {len(own):,} features, but {len(given):,} feature names.")
    for name, other in zip(given, own, strict=True):
        if name != other and name in own:
            raise InputError(
                f"The name {name} would go to the feature {other}. Their order is {', '.join(own)}."
            )


def names(given: Any) -> tuple[str, ...]:
    return tuple(map(str, as_list(given if isinstance(given, str) else list(given))))


def named_ranges(given: Any, what: str) -> dict[str, str]:
    """From a dict of "A:B" or of pairs, or from texts of the form NAME=A:B."""
    if isinstance(given, Mapping):
        pairs = [(name, ":".join(map(str, as_list(ends)))) for name, ends in given.items()]
    else:
        pairs = [str(text).partition("=")[::2] for text in as_list(given)]
    ranges = {str(name).strip(): text.strip() for name, text in pairs}
    if len(ranges) < len(pairs) or not all(ranges) or not all(ranges.values()):
        raise InputError(
            f"Each {what} needs a name of its own and a range, as in NAME=3:6, unlike {given!r}."
        )
    return ranges
