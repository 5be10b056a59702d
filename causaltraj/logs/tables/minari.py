"""Minari datasets as tables of steps."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from causaltraj.core.errors import InputError, import_extra
from causaltraj.core.limits import check_rows
from causaltraj.core.reading.formats import numbered
from causaltraj.logs.keys import key_of
from causaltraj.logs.observations import leaves


def minari_data_folder(path: Path) -> Path | None:
    return next((f for f in (path / "data", path) if (f / "metadata.json").is_file()), None)


def open_minari(path: Path) -> Any:
    folder = minari_data_folder(path)
    if folder is None:
        raise InputError(f"{path} is neither a table nor a Minari dataset. Name one file.")
    minari = import_extra("minari", "minari")
    try:
        described = json.loads((folder / "metadata.json").read_bytes())
        # Without its spaces, Minari would import and build the environment that the file names.
        if not {"observation_space", "action_space"} <= set(described):
            raise ValueError("its metadata lacks the observation and action spaces")
        return minari.MinariDataset(folder)
    except (OSError, ValueError, KeyError, AssertionError, NotImplementedError) as error:
        raise InputError(f"{path} is not a readable Minari dataset ({error}).") from error


def minari_table(dataset: Any) -> pd.DataFrame:
    check_rows(dataset.total_steps)
    tables = [_minari_episode(episode) for episode in dataset.iterate_episodes()]
    return numbered(pd.concat(tables) if tables else pd.DataFrame())


def _minari_episode(episode: Any) -> pd.DataFrame:
    length = len(episode.rewards)
    columns = {
        "episode": episode.id,
        "step": np.arange(length),
        "state": [key_of(_entry(episode.observations, step)) for step in range(length)],
        "reward": episode.rewards,
        "action": list(episode.actions),
        "terminated": episode.terminations,
        "truncated": episode.truncations,
    }
    for name, values in leaves(episode.infos or {}):
        if np.ndim(values) != 1:
            continue
        if len(values) not in (length, length + 1):
            raise InputError(
                f"Episode {episode.id} has {length} steps but {len(values)} infos named {name!r}."
            )
        # The info that a step returns describes that step; the first of T+1 is the reset's.
        entries = [
            v.decode() if isinstance(v, bytes) else v for v in values[len(values) - length :]
        ]
        columns[name] = entries
    return pd.DataFrame(columns)


def _entry(observations: Any, step: int) -> Any:
    if isinstance(observations, dict):
        return {name: _entry(part, step) for name, part in observations.items()}
    if isinstance(observations, tuple):
        return tuple(_entry(part, step) for part in observations)
    return observations[step]
