"""A log that is too long to analyse in one piece."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from causaltraj.core import limits
from causaltraj.core.provenance import Provenance
from causaltraj.core.types import Array
from causaltraj.logs.log import Log, Tables
from causaltraj.logs.settings import Setup

# Reads some whole episodes, chunk by chunk, in any process. With False it may leave out features.
Span = Callable[[bool], Iterable[Tables]]


@dataclass(frozen=True, eq=False, repr=False)
class LargeLog(Log):
    spans: Sequence[Span] = ()
    length: int = 0

    is_large = True

    @classmethod
    def of(
        cls, setup: Setup, n_episodes: int, n_steps: int, spans: Sequence[Span], path: Path | None
    ) -> "LargeLog":
        return cls(setup, n_episodes, partial(_whole, spans, n_steps), path, None, spans, n_steps)

    @property
    def n_steps(self) -> int:
        return self.length

    def chunks(self) -> Iterator[Tables]:
        return (chunk for span in self.spans for chunk in span(True))

    @cached_property
    def n_states(self) -> int:
        chunks = (chunk for span in self.spans for chunk in span(False))
        return len({key for chunk in chunks for key in chunk.steps["state"].unique()})

    @cached_property
    def sample(self) -> Log:
        chunks = []
        for chunk in self.chunks():
            chunks.append(chunk)
            if sum(len(own.steps) for own in chunks) + limits.ROWS_PER_CHUNK > limits.LARGE_ROWS:
                break
        return self._part(concatenated(chunks), self)

    @cached_property
    def pilot(self) -> Log:
        return self._part(next(iter(self.spans[0](False))), None)

    def _part(self, tables: Tables, whole: Log | None) -> Log:
        return Log(self.setup, tables.steps["episode"].nunique(), lambda: tables, None, whole)

    @cached_property
    def provenance(self) -> Provenance:
        identity = f"{self.pilot.rows.digest} {self.n_episodes} {self.n_steps}"
        log_id = sha256(identity.encode()).hexdigest()[:10]
        return Provenance.from_origin({**self.setup.origin(), "log_id": log_id})

    def __getstate__(self) -> dict[str, Any]:
        """It refers to its files, which may be larger than memory."""
        return {name: vars(self)[name] for name in self.__dataclass_fields__ if name in vars(self)}

    def __repr__(self) -> str:
        return f"Log({self.design} design, {self.n_episodes:,} episodes, {self.n_steps:,} steps)"


def chunk_log(setup: Setup, tables: Tables) -> Log:
    return Log(setup, len(tables.episodes), lambda: tables, is_chunk=True)


def _whole(spans: Sequence[Span], n_steps: int) -> Tables:
    limits.check_rows(n_steps)
    return concatenated([chunk for span in spans for chunk in span(True)])


def concatenated(chunks: Sequence[Tables]) -> Tables:
    steps, episodes, states = (
        pd.concat(own, ignore_index=True) for own in zip(*chunks, strict=True)
    )
    return Tables(steps, episodes, states.drop_duplicates("state", ignore_index=True))


def chunk_starts(episode_starts: Array) -> Array:
    """The first rows of chunks of whole episodes, given every episode's first row."""
    numbers = episode_starts // limits.ROWS_PER_CHUNK
    return episode_starts[np.diff(numbers, prepend=-1) > 0]


def episode_starts(episode: pd.Series) -> Array:
    return np.flatnonzero(episode.ne(episode.shift()))
