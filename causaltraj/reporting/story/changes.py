"""What changed between two policies' logs?"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from causaltraj.core.text import chance, counted, interval, number, told_apart
from causaltraj.effects.result import is_supported
from causaltraj.reporting.drawing.figures import changes_figure
from causaltraj.reporting.drawing.style import png
from causaltraj.reporting.story.blocks import Bullets, Picture, Pictures, Section, Text
from causaltraj.reporting.tables import Table
from causaltraj.stats.intervals import MIN_EPISODES
from causaltraj.stats.performance import TOO_FEW, estimate_text
from causaltraj.verbs.compare.comparison import ACTION, LATER_PLAY, Comparison

MAX_SENTENCES = 5
MAX_ROWS = 15
MOVED = 0.5


def _states(comparison: Comparison) -> pd.DataFrame:
    states = comparison.to_frame().query("kind == 'state'")
    states = states.assign(clear=is_supported(states))
    if "change" not in states:  # Files of format 2 lack it.
        states["change"] = np.where(states["action_change"] >= MOVED, ACTION, "")
    return states


def changes_summary(comparison: Comparison) -> tuple[str, str]:
    """The verdict, and its evidence."""
    table = comparison.to_frame()
    states = _states(comparison)
    tested = counted(int(table[table["kind"] == "overall"]["n"].iloc[0]), "situation")
    effects = f"No clear change in {tested}"
    if count := states["clear"].sum():
        effects = f"The effect changed in {count:,} of {tested}"
    moved = (states["change"] == ACTION).sum()
    actions = f"The action changed in {counted(moved, 'situation')}." * bool(moved)
    returns = table[table["kind"] == "return"]
    if returns.empty:
        return effects, actions
    verdict, evidence = _return_verdict(returns.iloc[0])
    return verdict, f"{evidence} {effects}. {actions}".strip()


def changes_section(
    comparison: Comparison | None, label: Callable[[str], str], other_estimator: str = ""
) -> Section | None:
    """`other_estimator` gave the effects on the rest of the page."""
    if comparison is None:
        return None
    states = _states(comparison)
    short, detail = changes_summary(comparison)
    overall = comparison.to_frame().query("kind == 'overall'")["p_value"].iloc[0]
    detail += f" The test that no effect changed gives a p-value of {chance(overall)}."
    for estimator in comparison.provenance.options.get("estimators", ())[:1]:
        detail += f" These effects are estimated by {estimator}."
        if other_estimator not in ("", estimator):
            detail += f" Those on the rest of this page are by {other_estimator}, so they differ."
    noted = [states[states["change"] == ACTION], states[states["clear"]]]
    told = pd.concat(noted).drop_duplicates("state").head(MAX_SENTENCES)
    lines = [_sentence(row, label) for row in told.itertuples()]
    shown = states.head(MAX_ROWS).assign(state=lambda rows: rows["state"].map(label))
    rows = [
        [
            row.state,
            row.action_a if row.action_a == row.action_b else f"{row.action_a} to {row.action_b}",
            row.change,
            *map(number, (row.effect_a, row.effect_b, row.difference)),
            interval(row.ci_low, row.ci_high),
            chance(row.q_value),
            *map(number, (row.visits_a, row.visits_b)),
        ]
        for row in shown.itertuples()
    ]
    titles = [
        "Situation",
        "Action",
        "What changed",
        "Effect A",
        "Effect B",
        "Change",
        "Likely range",
        "q",
        "Visits A",
        "Visits B",
    ]
    blocks = [
        Text(f"{short}. {detail}"),
        Bullets(lines),
        Pictures([Picture("changes", "The changes in effect", lambda: png(changes_figure(shown)))]),
        Table(titles, rows, 3),
        Bullets(
            [
                "Visits are steps an episode. A q below 0.05 marks a clear change.",
                *comparison.notes,
            ],
            True,
        ),
    ]
    return Section("changes", "What changed between the two policies?", blocks)


def _return_verdict(row: pd.Series) -> tuple[str, str]:
    verdict = "No clear change in return"
    if row["ci_high"] < 0 or row["ci_low"] > 0:
        verdict = f"B is {'worse' if row['difference'] < 0 else 'better'} than A"
    before, after = told_apart(row["effect_a"], row["effect_b"])
    change = estimate_text(row["difference"], row["ci_low"], row["ci_high"])
    change += f" ({TOO_FEW})" * bool(row["n"] < MIN_EPISODES)
    return verdict, (
        f"The logs' mean return goes from {before} to {after}, a change of {change}. That includes "
        "their mutated steps: evaluate --baseline tests the policies as they are."
    )


def _sentence(row: Any, label: Callable[[str], str]) -> str:
    parts = [f"{label(row.state)}:"]
    if row.change == ACTION:
        parts.append(f"The action went from {row.action_a} to {row.action_b}.")
    if row.clear:
        effects = told_apart(row.effect_a, row.effect_b)
        parts.append(f"The decision was worth {effects[0]} and is now worth {effects[1]}.")
    else:
        parts.append("Its effect shows no clear change.")
    if row.change == LATER_PLAY:
        parts.append("The action is the same, so this comes from a change in later play.")
    parts.append(f"Visits an episode went from {number(row.visits_a)} to {number(row.visits_b)}.")
    return " ".join(parts)
