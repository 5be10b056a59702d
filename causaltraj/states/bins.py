"""The abstraction `bins:N`, which cuts each float into equally filled bins."""

from bisect import bisect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from causaltraj.core.text import number
from causaltraj.core.types import Array
from causaltraj.logs.observations import feature_names, leaves
from causaltraj.states.abstractions import KeyFunction, StateAbstraction, cached_keys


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
            is_float = column.dtype.kind == "f"
            yield np.searchsorted(next(edges), column, "right") if is_float else column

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
