"""The verbs that open logs: `read_log`, and `convert` for users' own recordings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from causaltraj.core.checks import check_choice, check_share
from causaltraj.core.errors import InputError
from causaltraj.core.reading.delimited import plain_name
from causaltraj.core.reading.formats import read_source
from causaltraj.core.types import AnyPath, Array
from causaltraj.logs.designs import DESIGNS, MUTATING
from causaltraj.logs.log import Log
from causaltraj.logs.parts import Part
from causaltraj.logs.schema import REQUIRED, STEP_FEATURES
from causaltraj.logs.settings import Experiment, Layout, LogProvenance, Setup
from causaltraj.logs.store import LogWriter, open_folder
from causaltraj.logs.tables.columns import OUR_NAMES, ColumnMap, their_names, typed_steps
from causaltraj.logs.tables.minari import minari_data_folder, minari_table, open_minari
from causaltraj.logs.tables.validation import in_step_order, with_design

LogSource: TypeAlias = Log | AnyPath | pd.DataFrame


def read_log(source: LogSource) -> Log:
    """Open a log.

    Args:
        source: A log folder, or a table of steps: CSV, Parquet, JSON Lines, DataFrame or Minari.
    """
    if isinstance(source, Log):
        return source
    if isinstance(source, str | Path):
        path = Path(source)
        if path.is_dir() and minari_data_folder(path) is None:
            log = open_folder(path)
            _ = log.steps  # A damaged part is reported now, not at first use.
            return log
    return convert(source)


def convert(
    table: Any,
    *,
    out: AnyPath | None = None,
    columns: ColumnMap | None = None,
    design: str | None = None,
    mutation_rate: float | None = None,
) -> Log:
    """Check your own recording of episodes, and make a log of it.

    Args:
        table: A CSV, Parquet or JSON Lines file, a DataFrame, or a Minari dataset or its folder.
        out: A new folder to store the log in. Without it, the log stays in memory.
        columns: The table's names for our columns, as in `{"state": ["x", "y"], "mutated": "eps"}`.
            A column with one value for each episode is named as `outcome`, in place of `reward`.
        design: How the coins were thrown. By default it is read off the propensities.
        mutation_rate: With `design`, builds the propensities, replacing any that the table has.
    """
    if design is not None:
        check_choice("design", design, DESIGNS)
    if mutation_rate is not None:
        check_share("mutation_rate", mutation_rate)
        if design not in MUTATING:
            raise InputError("A mutation rate builds propensities only with design state or step.")
    names = their_names(columns or {})
    raw, step_layout = _read_recording(table, names)
    if mutation_rate is not None and "propensity" not in names:
        raw = raw.loc[:, [plain_name(name) != "propensity" for name in raw.columns]]
    steps, design = with_design(in_step_order(typed_steps(raw, names)), design, mutation_rate)
    steps = steps[[*REQUIRED, *steps.columns.difference(REQUIRED, sort=False)]]

    parts = [name for name in map(plain_name, names.get("state", [])) if name in steps]
    features = steps[[name for name in parts if name not in REQUIRED]].select_dtypes("number")
    layout: Layout = [{"name": name, "shape": []} for name in features.columns]
    vectors = features.to_numpy(np.float32)
    if step_layout:
        layout = step_layout
        vectors = np.stack(steps[STEP_FEATURES].to_list())
    kept = LogProvenance(layout, step_layout or None)
    setup = Setup(None, Experiment(DESIGNS[design](mutation_rate)), kept)
    with LogWriter(None if out is None else Path(out)) as writer:
        if writer.n_episodes:
            raise InputError(f"{out} already holds a log. Name a new folder.")
        writer.start(setup)
        writer.append(_as_part(steps, vectors))
        return writer.log()


def _read_recording(source: Any, names: Mapping[str, list[str]]) -> tuple[pd.DataFrame, Layout]:
    if isinstance(source, str | Path) and Path(source).is_dir():
        source = open_minari(Path(source))
    if hasattr(source, "iterate_episodes"):
        return minari_table(source, names)
    return read_source(source, [*OUR_NAMES, *(n for group in names.values() for n in group)]), ()


def _as_part(steps: pd.DataFrame, features: Array) -> Part:
    is_new = ~steps["state"].duplicated()
    vectors = features[is_new.to_numpy()]
    states = {
        "state": pa.array(steps["state"][is_new]),
        "features": pa.array(list(vectors), pa.list_(pa.float32())),
    }
    return Part(
        pa.table({name: _arrow(values) for name, values in steps.items()}),
        pa.table({"episode": pa.array(steps["episode"].drop_duplicates())}),
        pa.table(states),
    )


def _arrow(values: pd.Series) -> pa.Array:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):  # An extra column of mixed kinds is kept as text.
        return pa.array(values.astype(str))
