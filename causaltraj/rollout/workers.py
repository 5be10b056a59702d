"""Running tasks on simulators: in this process, in local processes, or on a cluster."""

import os
import pickle
import sys
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cached_property, partial
from importlib import import_module
from typing import Any
from uuid import uuid4

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from causaltraj.core.errors import EpisodeError, InputError
from causaltraj.core.executors import sealed, worker_count
from causaltraj.core.modules import is_users_module
from causaltraj.rollout.simulator import Simulator

Task = Callable[[Simulator], Any]
MAX_DEFAULT_WORKERS = 4
MIN_STEPS_FOR_WORKERS = 300_000
MIN_TASKS_IN_FLIGHT = 16

WORKER_DIED = (
    "A worker process died, which usually means that it ran out of memory or that a simulator "
    "crashed. Finished log parts stay. Try fewer workers, or one, which also shows the crash."
)

_worker = threading.local()
_exclusive_copy = threading.Lock()


def default_workers(parts: Iterable[Any], steps: float) -> int:
    """Several for long work, if the system is named by ids and files: those reach any process."""
    is_named = all(part is None or isinstance(part, str | os.PathLike) for part in parts)
    is_worthwhile = is_named and steps >= MIN_STEPS_FOR_WORKERS
    return min(os.cpu_count() or 1, MAX_DEFAULT_WORKERS) if is_worthwhile else 1


class Runner:
    """Runs tasks on one system, and yields their results in order."""

    def __init__(self, simulator: Simulator, executor: Executor | None) -> None:
        self.simulator = simulator
        self.executor = executor
        self._name = uuid4().hex

    @cached_property
    def n_workers(self) -> int:
        return 1 if self.executor is None else max(1, worker_count(self.executor))

    @cached_property
    def portable_system(self) -> bytes:
        return _portable(self.simulator.system)

    def map(self, tasks: Iterable[Task]) -> Iterator[Any]:
        if self.executor is None:
            yield from (task(self.simulator) for task in tasks)
            return
        self.simulator.close()  # A worker may need the only copy that can be open.
        # A bounded window keeps memory flat while results wait their turn.
        window = max(MIN_TASKS_IN_FLIGHT, 2 * self.n_workers)
        is_dask = hasattr(self.executor, "_client")
        pending: deque[Future[Any]] = deque()
        try:
            for task in tasks:
                work = partial(_work, self._name, self.portable_system, task)
                pending.append(self.executor.submit(sealed(work) if is_dask else work))
                if len(pending) >= window:
                    yield self._result(pending.popleft())
            while pending:
                yield self._result(pending.popleft())
        except BrokenExecutor as error:
            raise EpisodeError(WORKER_DIED) from error
        finally:
            if may_use_threads(self.executor):  # Our own processes are killed instead.
                for future in pending:
                    future.cancel()

    def _result(self, future: Future[Any]) -> Any:
        try:
            result, warnings = future.result()
        except ModuleNotFoundError as error:
            raise InputError(
                f"A worker lacks the module {error.name!r}. Install it there."
            ) from error
        except Exception as error:
            if type(error).__name__ == "KilledWorker":  # Dask's
                raise EpisodeError(WORKER_DIED) from error
            raise
        for message in warnings:
            self.simulator.warn_once(message)
        return result


def may_use_threads(executor: Executor | None) -> bool:
    """Could two workers share one process, and so a simulator that lives in it?"""
    return executor is not None and not type(executor).__module__.startswith("loky")


def _work(name: str, system: bytes, task: Task) -> Any:
    """Each worker thread keeps its own simulator, and so its caches and copies, between tasks."""
    if getattr(_worker, "name", None) != name:
        earlier = getattr(_worker, "simulator", None)
        loaded, registry = cloudpickle.loads(system)
        pool = None
        if earlier is not None and earlier.system.make_env.name == loaded.make_env.name:
            pool = earlier.pool
        elif earlier is not None:
            earlier.close()
        if earlier is not None and earlier.system.caches.name == loaded.caches.name:
            loaded.caches.update(earlier.system.caches)
        if registry is not None:
            restore_registry(registry)
        _worker.warnings = []
        _worker.simulator = Simulator(loaded, _worker.warnings.append, pool)
        _worker.name = name
    simulator = _worker.simulator
    if not simulator.system.copies.is_exclusive:
        return task(simulator), _worker.warnings
    with _exclusive_copy, closing(simulator):
        return task(simulator), _worker.warnings


def _portable(system: Any) -> bytes:
    """Pickle with the code of the user's own modules inside, so workers need no shared disk."""
    already = cloudpickle.list_registry_pickle_by_value()
    own = [m for n, m in list(sys.modules.items()) if n not in already and is_users_module(n, m)]
    registry = None
    with ExitStack() as stack, suppress(Exception):
        for module in own:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        # An id travels with its class. Only the user's code can ask for other ids.
        if callable(system.make_env.source) or system.make_env.wrappers:
            registry = packed_registry(lambda name: is_users_module(name, sys.modules.get(name)))
        return bytes(cloudpickle.dumps((system, registry)))
    try:  # A module that holds a session or a lock can still be imported by name.
        return bytes(cloudpickle.dumps((system, registry)))
    except Exception as error:
        raise InputError(
            f"The policy, environment or abstraction cannot be sent to workers ({error}). "
            "Define it at the top level of a module, or use one worker."
        ) from error


def packed_registry(is_users: Callable[[str], bool]) -> bytes:
    """The installed packages that have registered ids here, and each registration that pickles."""
    packages = set()
    specs = {}
    for name, spec in gym.registry.items():
        module = spec.entry_point.partition(":")[0] if isinstance(spec.entry_point, str) else ""
        with suppress(Exception):  # It matters only if it is used, and gym.make then says so.
            if module == "__main__" or is_users(module):
                creator: Any = load_env_creator(str(spec.entry_point))
                spec = replace(spec, entry_point=creator)
            elif (package := module.partition(".")[0]) in sys.modules:
                packages.add(package)
            specs[name] = cloudpickle.dumps(spec)
    return zlib.compress(pickle.dumps((sorted(packages), specs)))


def restore_registry(packed: bytes) -> None:
    packages, specs = pickle.loads(zlib.decompress(packed))
    for package in packages:  # First, or they would complain of ids that are there already.
        with suppress(ImportError):
            import_module(package)
    for name, content in specs.items():
        with suppress(Exception):
            gym.registry[name] = cloudpickle.loads(content)
