"""Keeping what a verb had settled when Ctrl-C or an error in the user's code stops it."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, TypeVar, cast

from causaltraj.core.errors import EpisodeError, StepError, exits_as_errors, warn
from causaltraj.core.inputs import files_behind

Verb = TypeVar("Verb", bound=Callable[..., Any])

LEADS = (
    "This is what had been found by then, and whatever is not marked as confirmed or measured is "
    "only a lead."
)
INTERRUPTED = f"The work was interrupted. {LEADS}"
STOPPED = f"An error in an episode stopped the work. {LEADS}"
UNAUDITED = "An error in an episode came after the work, while its checks were being played."

# Of the verb that is under way. Without one, nothing would raise them later.
_errors: ContextVar[list[EpisodeError | StepError] | None] = ContextVar("errors", default=None)


def verb(function: Verb) -> Verb:
    """Its result knows its call and its input files, and hangs on any error that cut it short."""

    @functools.wraps(function)
    def keeping(*arguments: Any, **options: Any) -> Any:
        errors: list[EpisodeError | StepError] = []
        token = _errors.set(errors)
        try:
            result = function(*arguments, **options)
        except BaseException:
            if not errors:
                raise
            result = None  # What followed from the first error would only hide it.
        finally:
            _errors.reset(token)
        if result is not None:
            if errors and STOPPED not in result.notes:
                result = result._noting(last=[UNAUDITED])
            if next(iter(inspect.signature(function).parameters)) == "env":
                from causaltraj.core.calls import Call  # The commands start without NumPy.

                call = Call.of(function, arguments, options)
                result = replace(result, provenance=replace(result.provenance, call=call))
            vars(result)["_inputs"] = set(files_behind([arguments, options]))
        if errors:
            errors[0].result = result
            raise errors[0]
        return result

    return cast(Verb, keeping)


@contextmanager
def until_stopped() -> Iterator[list[str]]:
    """Ctrl-C, or an error in an episode, ends only the block. The list then holds a note."""
    notes: list[str] = []
    try:
        with exits_as_errors():
            yield notes
    except KeyboardInterrupt:
        notes.append(INTERRUPTED)
        warn(INTERRUPTED)
    except (EpisodeError, StepError) as error:
        if (errors := _errors.get()) is None:
            raise
        errors.append(error)
        notes.append(STOPPED)


@contextmanager
def after_the_work() -> Iterator[None]:
    """For last steps that a result can do without."""
    try:
        yield
    except KeyboardInterrupt:
        pass
    except (EpisodeError, StepError) as error:
        if (errors := _errors.get()) is None:
            raise
        errors.append(error)
