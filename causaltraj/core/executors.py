"""Where work runs: in this process, in local processes, or on a cluster."""

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager
from typing import Any

import cloudpickle

from causaltraj.core.checks import check_count
from causaltraj.core.errors import InputError, import_extra
from causaltraj.core.limits import ALLOCATIONS_BETWEEN_COLLECTIONS

MAX_WORKERS = 1024
# Idle workers leave after this long, so none outlives a parent that was killed.
IDLE_SECONDS = 30
ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")}


@contextmanager
def open_executor(
    workers: int | None, scheduler: str | None, executor: Executor | None, default: int = 1
) -> Iterator[Executor | None]:
    """The executor that the options ask for; None means this process."""
    if workers is None:
        workers = default if scheduler is None and executor is None else 1
    check_count("workers", workers, 1, MAX_WORKERS)
    if (workers > 1) + (scheduler is not None) + (executor is not None) > 1:
        raise InputError("Give only one of workers, scheduler and executor.")
    with ExitStack() as stack:
        if scheduler is not None:
            executor = stack.enter_context(_dask_client(scheduler)).get_executor(pure=False)
        elif workers > 1:
            import loky

            executor = pool = loky.ProcessPoolExecutor(
                workers, timeout=IDLE_SECONDS, env=ONE_THREAD, initializer=_set_up_process
            )
            stack.callback(pool.shutdown, kill_workers=True)
        yield executor


def _dask_client(address: str) -> Any:
    distributed = import_extra("distributed", "dask")
    try:
        return distributed.Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address}: {error}") from error


def _set_up_process() -> None:
    import gc
    import signal

    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears Ctrl-C and ends its workers.


def sealed(work: Callable[[], Any]) -> Callable[[], Any]:
    """Dask's scheduler unpickles what it hands on, and need not have this package."""
    content = cloudpickle.dumps(work)
    return lambda: pickle.loads(content)()


def worker_count(executor: Any) -> int:
    if hasattr(executor, "_client"):
        return sum(executor._client.nthreads().values())
    return int(getattr(executor, "_max_workers", 64))


def in_order(tasks: Iterable[Callable[[], Any]], executor: Executor | None) -> Iterator[Any]:
    """Each task's result. Only a few wait their turn at a time, so memory stays flat."""
    if executor is None:
        yield from (task() for task in tasks)
        return
    pending: deque[Future[Any]] = deque()
    for task in tasks:
        pending.append(executor.submit(sealed(task) if hasattr(executor, "_client") else task))
        if len(pending) > worker_count(executor):
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
