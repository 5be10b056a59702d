"""A user's table of steps, checked and turned into a part of a log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from causaltraj.core.errors import InputError
from causaltraj.core.reading import cells
from causaltraj.core.reading.delimited import plain_name, with_plain_names
from causaltraj.core.reading.formats import read_source
from causaltraj.core.types import Array
from causaltraj.logs.designs import DESIGNS, SAMPLED
from causaltraj.logs.observations import float_lists
from causaltraj.logs.parts import Part
from causaltraj.logs.schema import ACTION_PROBABILITY, REQUIRED, STEP_FEATURES
from causaltraj.logs.settings import Experiment, Layout, LogProvenance, Setup
from causaltraj.logs.tables.columns import COIN_NAMES, OUR_NAMES, typed_steps
from causaltraj.logs.tables.minari import minari_table, open_minari
from causaltraj.logs.tables.shapes import OTHER_NAMES, one_row_a_step, with_other_names
from causaltraj.logs.tables.validation import (
    in_step_order,
    refuse_no_rows,
    with_action_probabilities,
    with_design,
)


@dataclass(frozen=True)
class TableOptions:
    names: Mapping[str, list[str]] = field(default_factory=dict)  # theirs, by ours
    design: str | None = None
    mutation_rate: float | None = None
    features: Sequence[str] = ()
    actions: int | None = None
    needs_states: bool = True  # not if rules are to be learned


def read_recording(source: Any, options: TableOptions) -> tuple[Setup, Part]:
    if isinstance(source, str | Path) and Path(source).is_dir():
        source = open_minari(Path(source))
    if hasattr(source, "iterate_episodes"):
        return checked_part(*minari_table(source, options.names), options)
    theirs = [*options.names.values(), *OTHER_NAMES.values(), options.features]
    table = read_source(source, [*OUR_NAMES, *(name for group in theirs for name in group)])
    # Arrays of a vector environment's buffer are [steps, copies].
    is_by_copy = isinstance(source, str | Path) and Path(source).suffix.lower() == ".npz"
    return checked_part(table, (), options, is_by_copy)


def checked_part(
    table: pd.DataFrame, step_layout: Layout, options: TableOptions, is_by_copy: bool = False
) -> tuple[Setup, Part]:
    refuse_no_rows(table)
    table = with_plain_names(table)
    names = with_other_names(options.names, list(table.columns))
    table = one_row_a_step(table, names, is_by_copy)
    if options.mutation_rate is not None and "propensity" not in names:
        table = table.drop(columns="propensity", errors="ignore")
    if options.features:
        matrix, step_layout = _feature_matrix(table, options.features)
        own_rows = pd.Series(np.arange(len(table)), table.index)
    if not options.needs_states:
        names.pop("state", None)
        table = table.rename(columns={"state": "their_state"}).assign(state=0)
    if options.actions is not None and ACTION_PROBABILITY in {*table.columns, *names}:
        table = table.rename(columns={name: f"their_{name}" for name in COIN_NAMES})
    steps = in_step_order(typed_steps(table, names))
    if COIN_NAMES & {*table.columns, *names}:
        if options.actions is not None:
            raise InputError("The number of actions goes with the column 'action_probability'.")
        steps, design = with_design(steps, options.design, options.mutation_rate)
    elif options.design in (None, SAMPLED):
        steps = with_action_probabilities(steps, options.actions)
        design = SAMPLED
    else:
        raise InputError(
            f"The design {options.design} needs the column 'followed_policy' or 'mutated'."
        )
    steps = steps[[*REQUIRED, *steps.columns.difference(REQUIRED, sort=False)]]

    parts = [name for name in map(plain_name, names.get("state", [])) if name in steps]
    numbers = steps[[name for name in parts if name not in REQUIRED]].select_dtypes("number")
    layout: Layout = [{"name": name, "shape": []} for name in numbers.columns]
    vectors = numbers.to_numpy(np.float32)
    columns = {str(name): _arrow(values) for name, values in steps.items()}
    if options.features:
        vectors = matrix[own_rows[steps.index]]
        columns[STEP_FEATURES] = float_lists(vectors)
    elif step_layout:
        vectors = np.stack(steps[STEP_FEATURES].to_list())
    experiment = Experiment(DESIGNS[design](options.mutation_rate), actions=options.actions)
    setup = Setup(None, experiment, LogProvenance(step_layout or layout, step_layout or None))
    episodes = pa.table({"episode": pa.array(steps["episode"].drop_duplicates())})
    return setup, Part(pa.table(columns), episodes, first_features(steps["state"], vectors))


def first_features(state: pd.Series, features: Array) -> pa.Table:
    is_new = ~state.duplicated().to_numpy()
    return pa.table({"state": pa.array(state[is_new]), "features": float_lists(features[is_new])})


def _feature_matrix(table: pd.DataFrame, features: Sequence[str]) -> tuple[Array, Layout]:
    """A column may hold a number or a list of them."""
    for name in features:
        if plain_name(name) not in table:
            known = ", ".join(table.columns[:40])
            raise InputError(f"There is no column {name!r}. The table's columns are: {known}.")
        if plain_name(name) in {*OUR_NAMES} - {"state", "step", "policy_action"}:
            raise InputError(f"{name!r} cannot be a feature, which must be known before the coin.")
    columns = [table[plain_name(name)] for name in features]
    is_list = [len(own) > 0 and isinstance(own.iloc[0], list | np.ndarray) for own in columns]
    mark = cells.decimal_mark([own for own, has in zip(columns, is_list, strict=True) if not has])
    arrays = [
        _stacked(own) if has_lists else cells.finite_numbers(own, mark).to_numpy(np.float32)
        for own, has_lists in zip(columns, is_list, strict=True)
    ]
    layout = [{"name": n, "shape": [*a.shape[1:]]} for n, a in zip(features, arrays, strict=True)]
    return np.column_stack([array.reshape(len(array), -1) for array in arrays]), layout


def _stacked(column: pd.Series) -> Array:
    try:
        array = np.array(column.to_list(), np.float32)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"The feature {column.name!r} must hold equally many numbers in every row."
        ) from error
    is_finite = np.isfinite(array).reshape(len(array), -1).all(axis=1)
    cells.refuse_first(column, ~is_finite, "holds a number that is not finite.")
    return array


def _arrow(values: pd.Series) -> pa.Array:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):  # An extra column of mixed kinds is kept as text.
        return pa.array(values.astype(str))
