"""A second environment like the user's, so that no pilot touches theirs."""

import io
import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from types import CellType, FunctionType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from causaltraj.simulators.probes import own_global_noise

# They only watch, and may write files or open windows.
WATCHERS = {
    *("RecordEpisodeStatistics", "RecordVideo", "HumanRendering", "RenderCollection"),
    *("Monitor", "VecMonitor", "VecVideoRecorder", "Recorder", "VectorRecorder"),
}


def kinds(layer: Any) -> set[str]:
    return {kind.__name__ for kind in type(layer).__mro__}


def inner(layer: Any) -> Any:
    """What a wrapper of any library wraps. None if it is no wrapper."""
    if isinstance(layer, gym.Wrapper | gym.vector.VectorWrapper):
        return layer.env
    return layer.venv if "VecEnvWrapper" in kinds(layer) else None


def stack_of(env: Any) -> list[Any]:
    """The wrappers from the outside in, then the simulator."""
    return [] if env is None else [env, *stack_of(inner(env))]


def remade(spec: Any) -> Any:
    wrappers = tuple(own for own in spec.additional_wrappers if own.name not in WATCHERS)
    return gym.make(replace(spec, additional_wrappers=wrappers))


@contextmanager
def twin_of(env: Any) -> Iterator[Any]:
    """None if it cannot be copied. It is not closed, since it may share a handle with `env`."""
    copier = _Copier(file := io.BytesIO())
    twin = None
    with ExitStack() as stack:
        stack.enter_context(own_global_noise())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        with suppress(Exception):  # Whatever the reason, the bins can do without a pilot.
            copier.dump(env)
            for generator in _generators(copier.code):
                stack.callback(_restorer(generator))
            file.seek(0)
            reader = type("Reader", (pickle.Unpickler,), {"persistent_load": copier.code.get})
            twin = reader(file).load()
            if getattr(twin.unwrapped, "render_mode", None) == "human":
                twin.unwrapped.render_mode = None
        yield twin


class _Copier(pickle.Pickler):
    """As `deepcopy`, but it leaves out watchers and makes anew what lives in other processes."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.code: dict[int, Any] = {}  # which the twin shares

    def persistent_id(self, value: Any) -> int | None:
        is_closure = isinstance(value, FunctionType) and value.__closure__
        if isinstance(value, type | FunctionType | ModuleType) and not is_closure:
            self._shared(value)
        return id(value) if id(value) in self.code else None

    def _shared(self, value: Any) -> Any:
        return self.code.setdefault(id(value), value)

    def reducer_override(self, value: Any) -> Any:
        names = kinds(value)
        if isinstance(value, FunctionType):  # What it closes over may hold statistics.
            held = [cell.cell_contents for cell in value.__closure__ or ()]
            return self._shared(partial(_closing_over, value)), (held,)
        if isinstance(value, Connection):
            raise pickle.PicklingError("A copy of a pipe leads to the same process.")
        if names & WATCHERS and inner(value) is not None:
            return _itself, (inner(value),)
        if "VecEnvWrapper" in names:  # Its own pickle fails, or leaves out the environment.
            self._shared(value.class_attributes)
            return object.__new__, (type(value),), vars(value), None, None, _fill
        if "AsyncVectorEnv" in names:
            make = partial(gym.vector.SyncVectorEnv, autoreset_mode=value.autoreset_mode)
            return _of_twins, (make, value.env_fns[0](), value.num_envs)
        if "SubprocVecEnv" in names:
            make = sys.modules["stable_baselines3.common.vec_env"].DummyVecEnv
            return _of_twins, (make, remade(value.get_attr("spec", 0)[0]), value.num_envs)
        if "EnvPoolMixin" in names:
            return type(value), (self._shared(value.spec),)
        return NotImplemented


def _itself(value: Any) -> Any:
    return value


def _closing_over(function: FunctionType, held: list[Any]) -> FunctionType:
    cells = tuple(map(CellType, held))
    made = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


def _fill(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def _of_twins(make: Any, env: Any, count: int) -> Any:
    def one() -> Any:
        with twin_of(env) as twin:
            return twin

    return make([one] * count)


def _generators(code: dict[int, Any]) -> list[Any]:
    """Those that shared code reaches through its classes, its modules or its closures."""
    classes = [kind for own in code.values() if isinstance(own, type) for kind in own.__mro__]
    held = [*code.values(), *(value for kind in classes for value in vars(kind).values())]
    functions = [own for own in held if isinstance(own, FunctionType)]
    for names in {id(own.__globals__): own.__globals__ for own in functions}.values():
        held += names.values()
    held += [cell.cell_contents for own in functions for cell in own.__closure__ or ()]
    wanted = np.random.Generator, np.random.RandomState, random.Random
    return [own for own in held if type(own) in wanted]


def _restorer(generator: Any) -> Any:
    state = getattr(generator, "bit_generator", generator)
    return partial(state.__setstate__, state.__getstate__())
