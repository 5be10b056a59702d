"""What changed between two policies' logs?"""

from collections.abc import Callable
from typing import Any

from causaltraj.effects.result import is_supported
from causaltraj.reporting.drawing.figures import changes_figure
from causaltraj.reporting.drawing.style import png
from causaltraj.reporting.story.blocks import Answer, Bullets, Picture, Pictures, Section, Text
from causaltraj.reporting.tables import Table
from causaltraj.reporting.text import counted, interval, number, told_apart
from causaltraj.verbs.compare.comparison import Comparison

MAX_SENTENCES = 5
MAX_ROWS = 15
MOVED = 0.5


def changes_section(comparison: Comparison | None, label: Callable[[str], str]) -> Section | None:
    if comparison is None:
        return None
    table = comparison.to_frame()
    overall = table[table["kind"] == "overall"].iloc[0]
    states = table[table["kind"] == "state"]
    changed = states[is_supported(states)]
    tested = counted(int(overall["n"]), "situation")
    short = (
        f"The effect changed in {len(changed):,} of {tested}"
        if len(changed)
        else f"No clear change in {tested}"
    )
    detail = (
        "The test that nothing changed between the logs A and B gives p = "
        f"{number(overall['p_value'])}."
    )
    lines = [_sentence(row, label) for row in changed.head(MAX_SENTENCES).itertuples()]
    shown = states.head(MAX_ROWS).assign(state=lambda rows: rows["state"].map(label))
    rows = [
        [
            row.state,
            row.action_a if row.action_a == row.action_b else f"{row.action_a} to {row.action_b}",
            *map(number, (row.effect_a, row.effect_b, row.difference)),
            interval(row.ci_low, row.ci_high),
            *map(number, (row.q_value, row.visits_a, row.visits_b)),
        ]
        for row in shown.itertuples()
    ]
    titles = [
        "Situation",
        "Action",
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
        Table(titles, rows, 2),
        Bullets(
            [
                "Visits are steps an episode. A q below 0.05 marks a clear change.",
                *comparison.notes,
            ],
            True,
        ),
    ]
    return Section(
        "changes",
        "What changed between the two policies?",
        blocks,
        Answer(short, detail, lines[:2]),
    )


def _sentence(row: Any, label: Callable[[str], str]) -> str:
    effects = told_apart(row.effect_a, row.effect_b)
    visits = (number(row.visits_a), number(row.visits_b))
    action = f" The action went from {row.action_a} to {row.action_b}." * (
        row.action_change >= MOVED
    )
    return (
        f"{label(row.state)}: the decision was worth {effects[0]} and is now worth "
        f"{effects[1]}.{action} Visits an episode went from {visits[0]} to {visits[1]}."
    )
