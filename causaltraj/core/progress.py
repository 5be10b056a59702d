"""Progress on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

SECONDS_BETWEEN_LINES = 10
SECONDS_BEFORE_LATE_BAR = 2


@contextmanager
def progress_bar(
    label: str, total: int, *, done: int = 0, show: bool = True
) -> Iterator[Callable[[int], None]]:
    """Yield a function that adds to the work done."""
    console = Console(stderr=True)
    if not show:
        yield lambda amount: None
    elif console.is_terminal or console.is_jupyter:
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=console, redirect_stdout=False) as bar:
            task = bar.add_task(label, total=total, completed=done)
            yield lambda amount: bar.advance(task, amount)
    else:
        yield _line_printer(label, total, done)


def _line_printer(label: str, total: int, done: int) -> Callable[[int], None]:
    """A batch job's output file cannot redraw a bar, so it gets a line now and then."""
    start = time.monotonic()
    last_line = start
    done_before = done

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        if done >= total or time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            line = f"{label}: {done:,}/{total:,}"
            if done_before < done < total:
                seconds = (time.monotonic() - start) * (total - done) / (done - done_before)
                line += f", about {timedelta(seconds=round(seconds))} left"
            print(line, file=sys.stderr, flush=True)
            last_line = time.monotonic()

    return advance


@contextmanager
def late_progress_bar(label: str, total: int, *, show: bool) -> Iterator[Callable[[int], None]]:
    """For work that is usually quick: nothing shows unless it has taken a few seconds."""
    start = time.monotonic()
    done = 0
    shown = None

    def advance(amount: int) -> None:
        nonlocal done, shown
        if shown is None and time.monotonic() - start > SECONDS_BEFORE_LATE_BAR:
            shown = stack.enter_context(progress_bar(label, total, done=done, show=show))
        done += amount
        if shown is not None:
            shown(amount)

    with ExitStack() as stack:
        yield advance
