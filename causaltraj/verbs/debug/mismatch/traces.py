"""A recorded trace of the simulator in which a policy was trained."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from causaltraj.core.errors import InputError
from causaltraj.core.reading import cells
from causaltraj.core.reading.delimited import with_plain_names
from causaltraj.core.reading.formats import read_source
from causaltraj.core.result_files import typed_table
from causaltraj.core.types import Array
from causaltraj.logs.log import Log, parent_steps
from causaltraj.logs.schema import STEP_FEATURES
from causaltraj.logs.tables.read import is_log, read_log
from causaltraj.logs.tables.shapes import ENDS, OTHER_NAMES
from causaltraj.rollout.numbers import Numbers

OBSERVATIONS = ("observation", "observations", "obs", "state", "states")
ACTIONS = ("action", "actions", "act")
MAX_STEPS = 200_000
NO_OBSERVATIONS = (
    "The log does not hold each step's observation. Record or collect it with "
    "--features observation."
)


def is_trace(source: Any) -> bool:
    """And so no simulator. The name of code has a colon after its file's."""
    is_path = isinstance(source, Path) or (isinstance(source, str) and Path(source).exists())
    has_suffix = isinstance(source, str) and re.search(r"\.(csv|parquet|npz|jsonl?)$", source)
    return bool(is_path or has_suffix) or isinstance(source, Log | pd.DataFrame)


def read_trace(source: Any, inputs: Numbers) -> list[tuple[Array, Array]]:
    """Each episode's [steps, inputs] and its actions."""
    if is_log(source):
        log = read_log(source).sample
        if (
            log.settings.get("step_features", "observation") != "observation"
            or STEP_FEATURES not in log.steps
        ):
            raise InputError(NO_OBSERVATIONS)
        table = parent_steps(log).rename(columns={STEP_FEATURES: OBSERVATIONS[0]})
    else:
        table = with_plain_names(read_source(source, (*OBSERVATIONS, *ACTIONS)))
    table = table.head(MAX_STEPS)
    seen, actions = _numbers(table, OBSERVATIONS), _numbers(table, ACTIONS)
    space = inputs.system.default.space
    try:
        actions = space.checked(actions, len(actions))
    except ValueError:
        raise InputError(f"The trace's actions do not fit the action space {space}.") from None
    if (read := inputs.read_from(seen)) is None:
        raise InputError(
            f"The trace's observations have {seen.shape[1]:,} numbers, and the policy reads "
            f"{len(inputs):,} here."
        )
    episodes = pd.Series(range(len(table))).groupby(_episodes(table), sort=False)
    return [(read[rows], actions[rows]) for rows in episodes.indices.values()]


def _numbers(table: pd.DataFrame, names: tuple[str, ...]) -> Array:
    """From one column of lists, or from numbered columns such as obs_0 and obs_1."""
    for name in names:
        numbered = {
            int(m[1]): m[0] for own in table if (m := re.fullmatch(rf"{name}\W?_?(\d+)\W?", own))
        }
        columns = [name] if name in table else [numbered[n] for n in sorted(numbered)]
        if columns and len(table):
            is_list = np.ndim(first := table[columns[0]].iloc[0]) or str(first).startswith("[")
            typed = typed_table(table[columns], dict.fromkeys(columns, list if is_list else float))
            rows = typed[columns[0]].to_list() if is_list else typed.to_numpy()
            if (
                len(set(map(len, rows))) > 1
                or not np.isfinite(values := np.array(rows, float)).all()
            ):
                raise InputError(
                    f"The trace's {name} must hold equally many finite numbers in each row."
                )
            return values
    raise InputError(
        f"The trace has no {names[0]}s. It needs rows with a column {names[0]} that holds lists, "
        f"or the columns {names[0]}_0, {names[0]}_1 and so on."
    )


def _episodes(table: pd.DataFrame) -> Array:
    """By their numbers, or else by the flags of their ends. With neither, it is one episode."""
    for name in (own for own in ("episode", *OTHER_NAMES["episode"]) if own in table):
        return pd.factorize(table[name])[0]
    flags = [own for ours in ENDS for own in (ours, *OTHER_NAMES[ours]) if own in table]
    ends = np.any([np.zeros(len(table), bool), *(cells.flags(table[own]) for own in flags)], axis=0)
    return np.asarray(ends.cumsum() - ends)
