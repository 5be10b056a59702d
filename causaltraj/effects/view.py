"""`Effects` in words and plots."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd

from causaltraj.core.text import chance, interval, number
from causaltraj.effects.inference.testing import is_clear
from causaltraj.logs.designs import ESTIMAND_MEANINGS
from causaltraj.pages.blocks import TOP_ROWS, Block, Table, Text, numbers_table
from causaltraj.pages.figures import MAX_BARS, intervals_figure
from causaltraj.pages.results import framed

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from causaltraj.effects.result import Effects


def printed(effects: Effects) -> list[Block]:
    table = effects.to_frame()
    first = table.iloc[0]
    meaning = ESTIMAND_MEANINGS.get(first["estimand"], first["estimand"])
    clearest = table.sort_values("p_value", kind="stable").head(TOP_ROWS)
    blocks: list[Block] = [
        Text(f"An effect is {meaning} (discount {first['discount']:.6g})."),
        _states_table(clearest),
    ]
    if effects.calibration is not None:
        blocks.append(numbers_table(effects.calibration))
    return framed(effects, blocks)


def _states_table(states: pd.DataFrame) -> Table:
    rows = [
        [
            row.state,
            "clear"
            if clear
            else "not proven"
            if row.status == "ok"
            else row.status.replace("_", " "),
            number(row.effect),
            interval(row.ci_low, row.ci_high),
            chance(row.q_value),
            f"{row.n_policy:,} / {row.n_default:,}",
        ]
        for row, clear in zip(states.itertuples(), is_clear(states), strict=True)
    ]
    return Table(
        ["State", "Verdict", "Effect", "Interval", "q", "Episodes: policy / default"], rows, 2
    )


def plot(effects: Effects) -> Figure:
    return effects_figure(effects.to_frame())


def effects_figure(table: pd.DataFrame) -> Figure:
    """The first states of the table that have an estimate."""
    shown = table[table["effect"].notna()].head(MAX_BARS)
    label = f"Effect on the return, with {table['level'].max():.0%} interval"
    if shown["q_value"].notna().any():
        label += "\n(filled where clear)"
    return intervals_figure(shown, "state", "effect", label)
