"""The package's exceptions, and the checks of options that raise them."""

import warnings
from collections.abc import Iterable
from importlib import import_module
from numbers import Integral, Real
from types import ModuleType


class InputError(ValueError):
    """Wrong input. The message names the cause and the remedy."""


class EpisodeError(RuntimeError):
    """The user's policy, environment or abstraction raised during an episode."""


class CausalTrajWarning(UserWarning):
    """The work went on, but its result needs a second look."""


def warn(message: str) -> None:
    warnings.warn(message, CausalTrajWarning, stacklevel=3)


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
    low, high = "at least 0" if zero else "above 0", "at most 1" if one else "below 1"
    raise InputError(f"{name} must be {low} and {high}, not {value!r}.")


def check_choice(kind: str, value: object, choices: Iterable[str]) -> None:
    names = list(choices)
    if value not in names:
        raise InputError(f"Unknown {kind} {value!r}. Choose one of: {', '.join(names)}.")


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs the '{extra}' extra ({error}). "
            f'In the causaltraj folder, run: pip install ".[{extra}]"'
        ) from error
