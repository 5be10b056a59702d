"""Abstractions: what makes two observations the same state."""

from bisect import bisect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from causaltraj.core.batches import objects
from causaltraj.core.caches import BoundedCache, fingerprint
from causaltraj.core.errors import InputError
from causaltraj.core.moments import Moment
from causaltraj.core.text import number
from causaltraj.core.types import Array
from causaltraj.logs.keys import key_of
from causaltraj.logs.observations import feature_names, flat_parts, leaves
from causaltraj.logs.streams import GOLDEN_RATIO
from causaltraj.states.features import Features
from causaltraj.tasks.words import COMPASS

KeyFunction = Callable[[Any, Any, Any], str]  # of the observation, the environment and the info
StateReader = Callable[[Moment], Array]


@dataclass(frozen=True)
class StateAbstraction:
    name: str  # as the user writes it, or the name of their code

    needs_policy: ClassVar[bool] = False  # its keys depend on what the policy says

    def key_function(self) -> KeyFunction:
        """A new function, with its own cache. A kind that has its own `reader` needs none."""
        raise NotImplementedError

    def cells(self, parts: list[Array]) -> Iterable[Array] | None:
        """For an observation's [lanes, numbers] parts, columns that agree only where keys do."""
        return None

    def reader(self) -> StateReader:
        """Of a vector simulator's lanes in one cell, only the first is asked for its key."""
        key = self.key_function()
        known = BoundedCache()

        def read(moment: Moment) -> Array:
            seen = moment.seen
            parts = None if seen.whole is None else flat_parts(seen)
            if (columns := parts and self.cells(parts)) is None:
                return objects(seen.each(key, moment.envs, moment.infos))
            codes, cells = pd.factorize(_hashes(columns))
            keys = list(map(known.get, cells.tolist()))
            if None in keys:
                rows = np.empty(len(cells), int)
                rows[codes] = np.arange(len(codes))
                for code in (code for code, found in enumerate(keys) if found is None):
                    keys[code] = known.remember(int(cells[code]), key(seen[rows[code]], None, {}))
            return objects(keys)[codes]

        return read

    @property
    def is_fitted(self) -> bool:
        """If not, it needs a pilot run before it gives keys."""
        return True

    def to_data(self) -> dict[str, Any]:
        """What fitting found, as plain data."""
        return {}

    def with_data(self, fitted: Mapping[str, Any]) -> Self:
        return self

    def with_features(self, features: Features | None) -> Self:
        return self

    def describe(self, key: str) -> str:
        """The state in words; empty if there is no more to say than its key."""
        return ""

    @property
    def argument(self) -> int:
        return int(self.name.partition(":")[2])


class Exact(StateAbstraction):
    def key_function(self) -> KeyFunction:
        return cached_keys(fingerprint, lambda observation: observation)

    def cells(self, parts: list[Array]) -> Iterable[Array]:
        return (column for part in parts for column in part.T)


class Rounded(StateAbstraction):
    def key_function(self) -> KeyFunction:
        scale = 10.0**self.argument

        def rounded(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {name: rounded(part) for name, part in value.items()}
            if isinstance(value, tuple):
                return tuple(map(rounded, value))
            array = np.asarray(value)
            is_float = array.dtype.kind == "f"
            return np.rint(array.astype(float) * scale) / scale if is_float else value

        def identify(observation: Any) -> Hashable:
            if isinstance(observation, np.ndarray) and observation.dtype.kind == "f":
                return fingerprint(np.rint(observation.astype(float) * scale))
            return fingerprint(rounded(observation))

        return cached_keys(identify, rounded)

    def cells(self, parts: list[Array]) -> Iterable[Array]:
        for part in parts:
            is_float = part.dtype.kind == "f"
            yield from (np.rint(part.astype(float) * 10.0**self.argument) if is_float else part).T


class MiniGridView(StateAbstraction):
    def key_function(self) -> KeyFunction:
        return cached_keys(
            lambda observation: (observation["image"].tobytes(), observation["direction"]),
            lambda observation: (observation["image"], observation["direction"]),
        )


class MiniGridMission(MiniGridView):
    """The mission in words, after a digest of everything else."""

    def key_function(self) -> KeyFunction:
        def key(observation: Any) -> str:
            rest = {name: part for name, part in observation.items() if name != "mission"}
            mission = observation.get("mission")
            return (
                f"{key_of(rest)} {key_of(mission)}"
                if isinstance(mission, str) and mission
                else key_of(observation)
            )

        return cached_keys(fingerprint, key)


class MiniGridPose(StateAbstraction):
    def key_function(self) -> KeyFunction:
        def key(observation: Any, env: Any, info: Any) -> str:
            if env is None:
                raise InputError("The abstraction minigrid-pose reads the environment. Pass env=.")
            core = env.unwrapped
            return f"({core.agent_pos[0]}, {core.agent_pos[1]}, {COMPASS[core.agent_dir]})"

        return key

    def describe(self, key: str) -> str:
        return "column {}, row {}, facing {}".format(*key.strip("()").split(", "))


@dataclass(frozen=True)
class UserCode(StateAbstraction):
    code: Any  # a function of the observation, or an object with a key method

    def key_function(self) -> KeyFunction:
        code = self.code
        if hasattr(code, "key"):
            return lambda observation, env, info: key_of(code.key(observation, env, info))
        return lambda observation, env, info: key_of(code(observation))


class OneState(StateAbstraction):
    def reader(self) -> StateReader:
        return lambda moment: np.full(len(moment.seen), "any", object)


ONE_STATE = OneState("one state")  # for pilots, before an abstraction is fitted


def _hashes(columns: Iterable[Array]) -> Array:
    """Of each row, by a multiplicative hash with a shift."""
    hashes: Any = np.uint64(1)
    for column in columns:
        words = column.astype(float).view(np.uint64) if column.dtype.kind == "f" else column
        hashes = (hashes + words.astype(np.uint64)) * np.uint64(GOLDEN_RATIO)
        hashes ^= hashes >> np.uint64(32)
        hashes *= np.uint64(GOLDEN_RATIO)
    return hashes


def cached_keys(identify: Callable[[Any], Hashable], value: Callable[[Any], Any]) -> KeyFunction:
    """The key of an observation's `value`, computed once for all that `identify` finds equal."""
    known = BoundedCache()

    def key(observation: Any, env: Any, info: Any) -> str:
        identity = identify(observation)
        return known.get(identity) or known.remember(identity, key_of(value(observation)))

    return key


@dataclass(frozen=True)
class Bins(StateAbstraction):
    edges: Sequence[Sequence[float]] | None = None  # per float of the observation
    names: Sequence[str] = ()

    @property
    def is_fitted(self) -> bool:
        return self.edges is not None

    def fit(self, samples: Sequence[Sequence[float]], names: Sequence[str]) -> Self:
        """`samples` is [observations, floats]."""
        n_bins = self.argument
        edges = []
        for values in np.array(samples).T:
            distinct = np.unique(values := values[np.isfinite(values)])
            if len(distinct) <= n_bins:
                edges.append(((distinct[1:] + distinct[:-1]) / 2).tolist())
            else:
                edges.append(np.unique(np.quantile(values, np.arange(1, n_bins) / n_bins)).tolist())
        return replace(self, edges=edges, names=list(names))

    def key_function(self) -> KeyFunction:
        edges = self.edges or ()

        def cell(observation: Any) -> tuple[Any, ...]:
            floats, others = split_continuous(observation)
            return (*map(bisect, edges, floats), *others)

        return cached_keys(cell, cell)

    def cells(self, parts: list[Array]) -> Iterable[Array]:
        edges = iter(self.edges or ())
        for column in (column for part in parts for column in part.T):
            if (
                column.dtype.kind == "f"
            ):  # It counts the edges above, which is quicker than a search.
                column = (column.astype(float) < np.array(next(edges))[:, None]).sum(0, np.int16)
            yield column

    def to_data(self) -> dict[str, Any]:
        return {"bin_edges": self.edges} | ({"bin_names": self.names} if self.names else {})

    def with_data(self, fitted: Mapping[str, Any]) -> Self:
        return replace(self, edges=fitted.get("bin_edges"), names=fitted.get("bin_names", ()))

    def describe(self, key: str) -> str:
        if not key.startswith("(") or not self.edges:  # A long key is a digest.
            return ""
        names = self.names or [f"observation[{index}]" for index in range(len(self.edges))]
        ranges = []
        for name, cuts, text in zip(names, self.edges, key[1:-1].split(", "), strict=False):
            low, high = [None, *cuts, None][int(text) : int(text) + 2]
            if low is not None and high is not None:
                ranges.append(f"{name} from {number(low)} to {number(high)}")
            elif cuts:
                ranges.append(
                    f"{name} < {number(high)}" if low is None else f"{name} >= {number(low)}"
                )
        return ", ".join(ranges)


def continuous_names(observation: Any) -> list[str]:
    """The names of the floats that `split_continuous` gives."""
    arrays = ((name, np.asarray(leaf)) for name, leaf in leaves(observation))
    return feature_names([{"name": n, "shape": a.shape} for n, a in arrays if a.dtype.kind == "f"])


def split_continuous(observation: Any) -> tuple[list[float], tuple[Any, ...]]:
    """The observation's floats, and everything else in it."""
    if isinstance(observation, np.ndarray) and observation.dtype.kind == "f":
        return observation.ravel().tolist(), ()
    floats: list[float] = []
    others: list[Any] = []
    for _, leaf in leaves(observation):
        array = np.asarray(leaf)
        (floats if array.dtype.kind == "f" else others).extend(array.ravel().tolist())
    return floats, tuple(others)
