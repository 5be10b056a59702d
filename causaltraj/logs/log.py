"""The log of a randomized experiment."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from causaltraj.core.errors import InputError
from causaltraj.core.provenance import Provenance
from causaltraj.core.types import Array
from causaltraj.logs.designs import Design
from causaltraj.logs.rows import Rows, rows_of
from causaltraj.logs.schema import STEP_FEATURES
from causaltraj.logs.settings import Experiment, Setup


class Tables(NamedTuple):
    steps: pd.DataFrame
    episodes: pd.DataFrame
    states: pd.DataFrame


@dataclass(frozen=True, eq=False, repr=False)
class Log:
    """Episodes in which coins decided whether the policy acted.

    Make one with `collect`, `convert` or `read_log`. Treat its tables as read-only. `setup`,
    `rows` and `provenance` are the package's own views of it, and not part of the interface.
    """

    setup: Setup
    n_episodes: int
    _read: Callable[[], Tables]
    path: Path | None = None
    whole: "Log | None" = None  # of which this is a sample
    is_chunk: bool = field(default=False, kw_only=True)  # of a large log, read only to be summed

    is_large: ClassVar[bool] = False

    @property
    def n_steps(self) -> int:
        return len(self.steps)

    @property
    def sample(self) -> "Log":
        """For work that needs all rows in memory: the log, or the first episodes of a large one."""
        return self

    @property
    def pilot(self) -> "Log":
        """For work that needs only a glimpse: the log, or the first chunk of a large one."""
        return self

    def chunks(self) -> Iterator[Tables]:
        """Whole episodes, in their order."""
        yield self._tables

    @cached_property
    def _tables(self) -> Tables:
        return self._read()

    @cached_property
    def settings(self) -> Mapping[str, Any]:
        """How the log was made, as plain data."""
        return json.loads(json.dumps(self.setup.to_mapping()))

    @property
    def steps(self) -> pd.DataFrame:
        """A row per step."""
        return self._tables.steps

    @property
    def episodes(self) -> pd.DataFrame:
        """A row per episode, with its seed if that is known."""
        return self._tables.episodes

    @property
    def states(self) -> pd.DataFrame:
        """A row per state, with the features of its first observation if those are known."""
        return self._tables.states

    @property
    def design(self) -> str:
        return self.setup.experiment.design.name

    @property
    def n_states(self) -> int:
        return len(self.states)

    def to_frame(self) -> pd.DataFrame:
        """A copy of the steps table."""
        return self.steps.copy()

    @cached_property
    def rows(self) -> Rows:
        if self.steps.empty:
            raise InputError(
                "The log holds no finished episode. To resume it, run the collect or the recorder "
                "that began it again."
            )
        return rows_of(self.steps, by_content=not self.is_chunk)

    @cached_property
    def provenance(self) -> Provenance:
        """What a result of this log says about it."""
        if self.whole is not None:
            return self.whole.provenance
        return Provenance.from_origin({**self.setup.origin(), "log_id": self.rows.digest})

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the tables, since the folder may be gone when it is read."""
        own = {"setup": self.setup, "n_episodes": self.n_episodes, "path": self.path}
        return own | {"_read": partial(Tables, *self._tables)}

    def __repr__(self) -> str:
        return (
            f"Log({self.design} design, {self.n_episodes:,} episodes, "
            f"{len(self.steps):,} steps, {self.n_states:,} states)"
        )


def log_of_steps(steps: pd.DataFrame, design: Design) -> Log:
    """For episodes that a verb has played for its own use, numbered from 0."""
    tables = Tables(steps, pd.DataFrame(), pd.DataFrame())
    return Log(Setup(None, Experiment(design)), int(steps["episode"].max()) + 1, lambda: tables)


def column(log: Log, name: str) -> Array:
    """A column of the steps table, in the order of the log's rows."""
    return log.steps[name].to_numpy()[log.rows.source]


def parent_steps(log: Log) -> pd.DataFrame:
    """The steps table without the rows of forks."""
    return log.steps[log.steps["fork"] == 0] if "fork" in log.steps else log.steps


def step_features(log: Log) -> Array | None:
    """[rows, features] in the order of the log's rows, or None if it keeps none per step."""
    if log.setup.provenance.step_feature_layout is None:
        return None
    return np.concatenate(column(log, STEP_FEATURES)).reshape(len(log.steps), -1)


def state_features(log: Log) -> Array | None:
    """[states, features] by state number, or None if the log keeps no features of one length."""
    if log.states.empty:
        return None
    features = log.states.set_index("state")["features"].reindex(log.rows.keys)
    if features.isna().any() or features.map(len).nunique() > 1:
        return None
    matrix = np.stack(features.to_list())
    return matrix if matrix.shape[1] else None


def resample(log: Log, rng: np.random.Generator, max_rows: int) -> Log:
    """Draw episodes with replacement: as many as the log has, or about `max_rows` rows' worth."""
    rows = log.rows
    count = min(rows.n_episodes, max(2, rows.n_episodes * max_rows // len(rows.step)))
    drawn = rng.integers(rows.n_episodes, size=count)
    members = np.split(rows.source, np.flatnonzero(np.diff(rows.episode)) + 1)
    chosen = [members[episode] for episode in drawn]
    steps = log.steps.iloc[np.concatenate(chosen)].reset_index(drop=True)
    numbers = np.repeat(np.arange(count), [len(positions) for positions in chosen])
    tables = Tables(steps.assign(episode=numbers), pd.DataFrame(), log.states)
    return Log(log.setup, count, lambda: tables)


def mean_return(log: Log) -> float:
    """From a folder, part by part: reading a log whole takes memory that collecting did not."""
    if log.path is None or "_tables" in vars(log):
        return float(sum(chunk.steps["reward"].sum() for chunk in log.chunks()) / log.n_episodes)
    parts = sorted((log.path / "steps").glob("[!._]*"))
    rewards = (pq.read_table(part, columns=["reward"])["reward"].to_numpy() for part in parts)
    return float(sum(part.sum() for part in rewards) / log.n_episodes)


def cut_note(steps: int) -> str:
    return (
        "The environment declares no time limit, so episodes were cut short after "
        f"{steps:,} steps, and any later reward is missing. Choose the limit with --max-steps."
    )


def fixed_reset_note(seed: int) -> str:
    return (
        f"Every episode starts from the seed {seed}, which also fixes the environment's luck. "
        "Episodes with the same actions are copies of each other, so the figures hold for that "
        "seed alone, however many were played."
    )


def log_caveats(log: Log) -> list[str]:
    """For a log's results: has our own step limit cut an episode, and do all share one reset?"""
    notes = []
    if log.whole is not None:
        notes.append(
            f"This needs all rows in memory, so it rests on the first {log.n_episodes:,} of the "
            f"log's {log.whole.n_episodes:,} episodes."
        )
    if "cut_short" in log.episodes and log.episodes["cut_short"].any():
        notes.append(cut_note(int(log.rows.step.max()) + 1))
    if (system := log.setup.system) and system.env_seed is not None:
        notes.append(fixed_reset_note(system.env_seed))
    return notes
