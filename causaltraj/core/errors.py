"""The package's exceptions and warnings."""

import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any


class InputError(ValueError):
    """Wrong input. The message names the cause and the remedy."""


class StepError(InputError):
    """What the user's code gave during an episode cannot be used."""

    result: Any = None


class EpisodeError(RuntimeError):
    """The user's policy, environment or abstraction raised during an episode.

    `result` is what the verb had settled by then, or None.
    """

    result: Any = None


class CausalTrajWarning(UserWarning):
    """The work went on, but its result needs a second look."""


def warn(message: str) -> None:
    warnings.warn(message, CausalTrajWarning, stacklevel=3)


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs the '{extra}' extra ({error}). "
            f'In the causaltraj folder, run: pip install ".[{extra}]"'
        ) from error


@contextmanager
def exits_as_errors() -> Iterator[None]:
    """An exit in the user's code would end the job with that code's status, often 0."""
    try:
        yield
    except SystemExit as error:
        trace = traceback.format_exc().rstrip()
        raise EpisodeError(f"Your code called sys.exit:\n{trace}") from error
