"""Minari datasets as tables of steps."""

import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa

from causaltraj.core.errors import InputError, import_extra
from causaltraj.core.limits import check_rows
from causaltraj.core.reading.delimited import plain_name
from causaltraj.core.reading.formats import numbered
from causaltraj.logs.keys import key_of
from causaltraj.logs.observations import feature_layout, flatten, leaves
from causaltraj.logs.schema import STEP_FEATURES
from causaltraj.logs.settings import Layout

# Infos that tell of the step which returned them: by name, by the user's mapping, or a Recorder's.
STEP_INFOS = ("followed_policy", "mutated", "propensity", "policy_action", "action_probability")
STEP_ROLES = (*STEP_INFOS, "action", "reward", "outcome", "terminated", "truncated")
RECORDER_INFOS = ("followed_policy", "propensity", "state", "action")
# Minari 0.5 fails on the scalar infos that it wrote in the Arrow format, so we read those.
INFO_DECODER = "minari.dataset._storages.arrow_storage._decode_info"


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


def minari_table(dataset: Any, names: Mapping[str, list[str]]) -> tuple[pd.DataFrame, Layout]:
    """The steps, and the layout of their `features` if the observations hold floats."""
    check_rows(dataset.total_steps)
    of_step = {*STEP_INFOS, *(plain_name(n) for ours in STEP_ROLES for n in names.get(ours, ()))}
    tables = []
    layout = list[dict[str, Any]]()
    for place, number in enumerate(dataset.episode_indices):
        try:
            with mock.patch(INFO_DECODER, _arrow_infos):
                episode = dataset[place]
            first = _entry(episode.observations, 0)
            if any(np.asarray(leaf).dtype.kind == "f" for _, leaf in leaves(first)):
                layout = feature_layout(first)
            tables.append(_minari_episode(episode, of_step, bool(layout)))
        except (OSError, ValueError, KeyError, IndexError, AssertionError) as error:
            raise InputError(
                f"Episode {number} of the Minari dataset is malformed: {error}"
            ) from error
    return numbered(pd.concat(tables) if tables else pd.DataFrame()), layout


def _arrow_infos(values: Any) -> dict[str, Any]:
    infos: dict[str, Any] = {}
    for field, column in zip(values.type, values.flatten(), strict=True):
        if pa.types.is_struct(field.type):
            infos[field.name] = _arrow_infos(column)
        elif (shape := (field.metadata or {}).get(b"shape")) in (None, b""):
            infos[field.name] = (column if shape is None else column.flatten()).to_pylist()
        elif field.name == "action":
            infos[field.name] = list(map(np.array, column.to_pylist()))
    return infos


def _minari_episode(episode: Any, of_step: Collection[str], keeps_features: bool) -> pd.DataFrame:
    length = len(episode.rewards)
    sizes = {
        "observations": length + 1,
        "actions": length,
        "terminations": length,
        "truncations": length,
    }
    for part, size in sizes.items():
        for _, values in leaves(getattr(episode, part)):
            if len(values) != size and (part, len(values)) != ("observations", length):
                raise ValueError(f"it has {length} rewards but {len(values)} {part}.")
    seen = [_entry(episode.observations, step) for step in range(length)]
    actions = [_entry(episode.actions, step) for step in range(length)]
    columns = {
        "episode": episode.id,
        "step": np.arange(length),
        "state": list(map(key_of, seen)),
        "reward": np.reshape(episode.rewards, length),
        "action": list(map(key_of, actions))
        if isinstance(episode.actions, dict | tuple)
        else actions,
        "terminated": episode.terminations,
        "truncated": episode.truncations,
    }
    infos = dict(_scalar_infos(episode.infos or {}))
    of_step = {*of_step, *(RECORDER_INFOS if set(RECORDER_INFOS) <= set(infos) else ())}
    reserved = {*columns, STEP_FEATURES} - {"state", *RECORDER_INFOS * ("action" in of_step)}
    for name, values in infos.items():
        if len(values) not in (length, length + 1):
            raise ValueError(f"it has {length} steps but {len(values)} infos named {name!r}.")
        name = f"info_{name}" if plain_name(name) in reserved else name
        # Infos start with the reset's. What a step returns tells of that step's coin, but
        # otherwise of the situation that it led to, in which the next decision is made.
        columns[name] = (
            values[len(values) - length :] if plain_name(name) in of_step else values[:length]
        )
    return pd.DataFrame(
        columns | ({STEP_FEATURES: list(map(flatten, seen))} if keeps_features else {})
    )


def _scalar_infos(infos: Mapping[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    for name, values in leaves(dict(infos)):
        is_action = name == "action" and set(RECORDER_INFOS) <= set(infos)
        if is_action or (len(values) and all(np.ndim(value) == 0 for value in values)):
            yield name, [v.decode() if isinstance(v, bytes) else v for v in values]


def _entry(observations: Any, step: int) -> Any:
    if isinstance(observations, dict):
        return {name: _entry(part, step) for name, part in observations.items()}
    if isinstance(observations, tuple):
        return tuple(_entry(part, step) for part in observations)
    return observations[step]
