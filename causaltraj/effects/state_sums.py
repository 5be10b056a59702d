"""Sums per state from one pass over a log's chunks, in this process or on workers."""

from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any, cast

import numpy as np
import pandas as pd
from scipy import sparse

from causaltraj.core.checks import check_count
from causaltraj.core.executors import MAX_WORKERS, in_order, open_executor
from causaltraj.core.limits import MAX_STATES, check_size
from causaltraj.core.progress import late_progress_bar
from causaltraj.core.types import Array
from causaltraj.effects.fit import Options
from causaltraj.logs.large import LargeLog, Span, chunk_log
from causaltraj.logs.log import Log
from causaltraj.logs.settings import Setup

# A sum is an array whose first axis is the states', a Series or DataFrame that its index aligns, or
# a list of sparse [states, 2 + states] matrices of moves, with time-outs and endings first.
Summer = Callable[[Log], dict[str, Any]]


@dataclass(frozen=True, eq=False)
class StateSums:
    keys: pd.Index
    sums: dict[str, Any]
    n_steps: int

    @classmethod
    def of(cls, log: Log, summer: Summer) -> "StateSums":
        return cls(pd.Index(log.rows.keys), summer(log), log.n_steps)

    def __add__(self, other: "StateSums") -> "StateSums":
        keys = self.keys.append(other.keys[~other.keys.isin(self.keys)])
        check_size(len(keys), MAX_STATES, "states", "Use a coarser abstraction.")
        places = keys.get_indexer(other.keys)
        sums = {
            name: _added(name, own, other.sums[name], places, len(keys))
            for name, own in self.sums.items()
        }
        return StateSums(keys, sums, self.n_steps + other.n_steps)


def _added(name: str, own: Any, new: Any, places: Array, n_states: int) -> Any:
    """`places` has the numbers of the states of `new` among all."""
    if isinstance(own, pd.Series | pd.DataFrame):
        return own.add(new, fill_value=0) if len(own) else new
    if isinstance(own, list):
        return [_added(name, *pair, places, n_states) for pair in zip(own, new, strict=True)]
    if sparse.issparse(own):
        own.resize((n_states, 2 + n_states))
        new = new.tocoo()
        cells = places[new.row], np.r_[0, 1, 2 + places][new.col]
        return own + sparse.csr_array((new.data, cells), own.shape)
    blank = [np.inf, -np.inf] if name.endswith("ranges") else 0.0
    total = np.concatenate([own, np.full((n_states - len(own), *own.shape[1:]), blank)])
    if name.endswith("ranges"):
        total[places, 0] = np.minimum(total[places, 0], new[:, 0])
        total[places, 1] = np.maximum(total[places, 1], new[:, 1])
    else:
        total[places] += new
    return total


def pass_executor(
    is_streamed: bool, workers: int, scheduler: str | None, executor: Executor | None
) -> AbstractContextManager[Executor | None]:
    check_count("workers", workers, 1, MAX_WORKERS)
    return open_executor(workers, scheduler, executor) if is_streamed else nullcontext()


def sum_log(log: Log, summer: Summer, options: Options, first: Summer | None = None) -> StateSums:
    """`first` is for a large log's first chunk. Spans are added in order, whoever summed them."""
    if not isinstance(log, LargeLog):
        return StateSums.of(log, summer)
    tasks = (
        partial(_sum_span, span, log.setup, summer if number else first or summer, summer)
        for number, span in enumerate(log.spans)
    )
    total = None
    with late_progress_bar("Reading the log", log.n_steps, show=options.progress) as advance:
        for found in in_order(tasks, options.executor):
            total = found if total is None else total + found
            advance(found.n_steps)
    return cast(StateSums, total)


def _sum_span(span: Span, setup: Setup, first: Summer, later: Summer) -> StateSums:
    logs = (chunk_log(setup, tables) for tables in span(False))
    return reduce(add, (StateSums.of(log, later if n else first) for n, log in enumerate(logs)))
