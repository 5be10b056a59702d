"""The log of a randomized experiment."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from causaltraj.errors import InputError
from causaltraj.logs.rows import Rows, rows_of
from causaltraj.logs.schema import Array


class Tables(NamedTuple):
    steps: pd.DataFrame
    episodes: pd.DataFrame
    states: pd.DataFrame


@dataclass(frozen=True, eq=False, repr=False)
class Log:
    """Episodes in which coins decided whether the policy acted.

    Make one with `collect`, `convert` or `read_log`. Treat its tables as read-only.
    """

    settings: Mapping[str, Any]
    n_episodes: int
    _read: Callable[[], Tables]
    path: Path | None = None

    @cached_property
    def _tables(self) -> Tables:
        return self._read()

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
        return str(self.settings["design"])

    @property
    def n_states(self) -> int:
        return len(self.states)

    def to_frame(self) -> pd.DataFrame:
        """A copy of the steps table."""
        return self.steps.copy()

    @cached_property
    def _rows(self) -> Rows:
        if self.steps.empty:
            raise InputError("The log holds no finished episode. Run collect again to resume it.")
        return rows_of(self.steps)

    def __repr__(self) -> str:
        return (
            f"Log({self.design} design, {self.n_episodes:,} episodes, "
            f"{len(self.steps):,} steps, {self.n_states:,} states)"
        )


def column(log: Log, name: str) -> Array:
    """A column of the steps table, in the order of the log's rows."""
    return log.steps[name].to_numpy()[log._rows.source]


def state_features(log: Log) -> Array | None:
    """[states, features] by state number, or None if the log keeps no features of one length."""
    if log.states.empty:
        return None
    features = log.states.set_index("state")["features"].reindex(log._rows.keys)
    if features.isna().any() or features.map(len).nunique() > 1:
        return None
    matrix = np.stack(features.to_list())
    return matrix if matrix.shape[1] else None


def resample(log: Log, rng: np.random.Generator, most_rows: int) -> Log:
    """Draw episodes with replacement: as many as the log has, or about `most_rows` rows' worth."""
    rows = log._rows
    count = min(rows.n_episodes, max(2, rows.n_episodes * most_rows // len(rows.step)))
    drawn = rng.integers(rows.n_episodes, size=count)
    members = np.split(rows.source, np.flatnonzero(np.diff(rows.episode)) + 1)
    chosen = [members[episode] for episode in drawn]
    steps = log.steps.iloc[np.concatenate(chosen)].reset_index(drop=True)
    numbers = np.repeat(np.arange(count), [len(positions) for positions in chosen])
    tables = Tables(steps.assign(episode=numbers), pd.DataFrame(), log.states)
    return Log(log.settings, count, lambda: tables)


def refuse_branch_log(log: Log, what: str) -> None:
    if log.design == "branch":
        raise InputError(
            f"{what} needs episodes with mutated steps, and a branch log has forks instead. "
            "Collect with design 'state' or 'step', or use estimator 'paired' and the methods "
            "auto, effect, impact, frequency or random."
        )
