"""`Effects` in words and plots."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import pandas as pd

from causaltraj.core.text import chance, counted, interval, number
from causaltraj.effects.inference.testing import is_clear
from causaltraj.logs.designs import ESTIMAND_MEANINGS
from causaltraj.pages.blocks import TOP_ROWS, Block, Table, Text, numbers_table
from causaltraj.pages.figures import MAX_BARS, intervals_figure
from causaltraj.pages.results import framed

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from causaltraj.effects.result import Effects

MAX_SUSPECTS = 5
SUSPECT = "Suspect: "
UNCONFIRMED = "A suspect is only a lead. Only debug, or a trial of the change, can confirm it."


def printed(effects: Effects) -> list[Block]:
    table = effects.to_frame()
    first = table.iloc[0]
    meaning = ESTIMAND_MEANINGS.get(first["estimand"], first["estimand"])
    clearest = table.sort_values("p_value", kind="stable")
    if "action" in table:  # The better ones come first, as those are what is sought.
        clearest = clearest.sort_values(
            "effect", key=lambda own: ~(own > 0) | ~clearest["clear"], kind="stable"
        )
    clearest = clearest.head(TOP_ROWS)
    blocks: list[Block] = [
        Text(f"An effect is {meaning} (discount {first['discount']:.6g})."),
        *([Text(_better_count(table))] if "action" in table else ()),
        _states_table(clearest),
    ]
    if effects.calibration is not None:
        blocks.append(numbers_table(effects.calibration))
    return framed(effects, blocks)


def _states_table(states: pd.DataFrame) -> Table:
    rows = [
        [
            row.state,
            *([row.action_name] if "action" in states else ()),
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
    names = ["State", *["Action"] * ("action" in states), "Verdict"]
    arms = "other action" if "action" in states else "default"
    return Table(
        [*names, "Effect", "Interval", "q", f"Episodes: policy / {arms}"], rows, len(names)
    )


def _better_count(table: pd.DataFrame) -> str:
    better = table[is_clear(table) & (table["effect"] > 0)]
    if better.empty:
        return "No other action is clearly better than the policy's in any state."
    return f"Another action is clearly better in {counted(better['state'].nunique(), 'state')}."


def overlap_sentences(table: pd.DataFrame) -> list[str]:
    count = int((table["status"] != "ok").sum())
    return [
        f"No estimate for {counted(count, 'pair')} of a state and an action: it was tried there in "
        "too few episodes, or could not be drawn at all of the state's steps."
    ] * bool(count)


def suspect_sentences(
    better: pd.DataFrame, name: Callable[[str], str] = "when {}".format
) -> list[str]:
    """Of the other actions that did clearly better. `name` has a state in words."""
    sentences = [
        f"{SUSPECT}{name(row.state)}, {_action_words(row.action, row.action_name)} did better than "
        f"the policy's own {'draw' if row.estimand == 'certain_action' else 'choice'}, "
        f"by {number(row.effect)} a decision ({interval(row.ci_low, row.ci_high)})."
        for row in better.head(MAX_SUSPECTS).itertuples()
    ]
    return sentences + [UNCONFIRMED] * bool(sentences)


def _action_words(action: object, name: str) -> str:
    return f"action {action}" if name == str(action) else f"“{name}”"


def plot(effects: Effects) -> Figure:
    return effects_figure(effects.to_frame())


def effects_figure(table: pd.DataFrame) -> Figure:
    """The first states of the table that have an estimate."""
    shown = table[table["effect"].notna()].head(MAX_BARS)
    if "action" in shown:
        shown = shown.assign(state=shown["action_name"] + " in " + shown["state"])
    label = f"Effect on the return, with {table['level'].max():.0%} interval"
    if shown["q_value"].notna().any():
        label += "\n(filled where clear)"
    return intervals_figure(shown, "state", "effect", label)
