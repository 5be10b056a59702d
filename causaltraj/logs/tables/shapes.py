"""Tables that do not come as one numbered row a step: batches, and replay buffers."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from causaltraj.core.errors import InputError, warn
from causaltraj.core.limits import check_rows
from causaltraj.core.reading import cells
from causaltraj.core.reading.delimited import plain_name

# As D4RL, Stable-Baselines3, RLlib and Open Bandit call them. Ours go first.
OTHER_NAMES = {
    "state": ("states", "observation", "observations", "obs"),
    "reward": ("rewards",),
    "action": ("actions",),
    "terminated": ("terminateds", "terminations", "terminals", "terminal", "done", "dones"),
    "truncated": ("truncateds", "truncations", "timeouts", "timeout"),
    "action_probability": ("action_prob", "action_probs", "pscore"),
    "episode": ("eps_id",),
}
COPY = "environment_copy"
ENDS = ("terminated", "truncated")
Names = Mapping[str, list[str]]


def with_other_names(names: Names, columns: Sequence[str]) -> dict[str, list[str]]:
    found = dict(names)
    taken = {plain_name(name) for theirs in names.values() for name in theirs}
    for ours, others in OTHER_NAMES.items():
        present = [name for name in others if name in columns and name not in taken]
        is_named = ours in names or ours in columns or (ours == "reward" and "outcome" in names)
        if present and not is_named:
            found[ours] = present[:1]
    return found


def column_for(ours: str, names: Names) -> str:
    return plain_name(names.get(ours, [ours])[0])


def one_row_a_step(table: pd.DataFrame, names: Names, is_by_copy: bool) -> pd.DataFrame:
    """A row whose reward is a list holds a batch of steps, or else one step of several copies."""
    reward = table.get(column_for("reward", names))
    if reward is None or reward.dtype != object or not len(reward) or not _is_list(reward.iloc[0]):
        return table
    cells.refuse_first(reward, ~reward.map(_is_list), "is no list, as the first row's rewards are.")
    sizes = reward.map(len).to_numpy()
    check_rows(int(sizes.sum()))
    columns = {}
    for name, values in table.items():
        lengths = values.map(lambda cell: len(cell) if _is_list(cell) else -1).to_numpy()
        if (lengths == sizes).all():
            columns[name] = [entry for cell in values for entry in cell]
            continue
        if (lengths == sizes).any():
            cells.refuse_first(
                values,
                (lengths != sizes) & (lengths >= 0),
                "does not have an entry for each reward of its row.",
            )
        columns[name] = values.repeat(sizes).to_list()
    flat = pd.DataFrame(columns, table.index.repeat(sizes), dtype=object).infer_objects()
    if is_by_copy and column_for("episode", names) not in flat:
        copy = np.tile(np.arange(sizes[0]), len(sizes))
        flat = flat.assign(**{COPY: copy}).iloc[np.argsort(copy, kind="stable")]
    return flat.set_axis(pd.RangeIndex(1, len(flat) + 1, name="entry"))


def _is_list(cell: object) -> bool:
    return isinstance(cell, list | np.ndarray)


def with_episodes_from_ends(table: pd.DataFrame, names: Names) -> pd.DataFrame:
    """Number the episodes and steps of rows that are in order, and flag where episodes end."""
    flags = [column_for(ours, names) for ours in ENDS if column_for(ours, names) in table]
    episode = [plain_name(name) for name in names.get("episode", ["episode"])]
    step = column_for("step", names)
    if not flags or not len(table) or ("step" in names and step not in table):
        return table
    if set(episode) <= set(table.columns):
        return table if step in table else table.assign(step=table.groupby(episode).cumcount())
    if "episode" in names:
        return table
    ends = np.any([cells.flags(table[name]) for name in flags], axis=0)
    is_last_row = (
        np.diff(table[COPY], append=-1) != 0
        if COPY in table
        else np.arange(len(ends)) == len(ends) - 1
    )
    if not ends.any():
        raise InputError(
            f"The table numbers no episodes, and {' and '.join(map(repr, flags))} never ends one. "
            "Name yours with: convert --column episode=NAME"
        )
    number = np.cumsum(ends | is_last_row) - (ends | is_last_row)
    unfinished = np.isin(number, number[is_last_row & ~ends])
    if unfinished.any():
        warn(
            f"The last {unfinished.sum():,} rows end no episode, so their returns are not known. "
            "They are left out."
        )
    table = table.assign(episode=number)[~unfinished]
    return table if step in table else table.assign(step=table.groupby("episode").cumcount())
