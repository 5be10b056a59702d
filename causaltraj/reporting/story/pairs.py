"""Which decisions only matter together?"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd

from causaltraj.core.text import counted, interval, number, percent, signed, told_apart
from causaltraj.effects.interactions.graphs import COIN_OF, VISIT_OF
from causaltraj.reporting.drawing.figures import interactions_figure
from causaltraj.reporting.drawing.graphs import graph_figure
from causaltraj.reporting.drawing.style import png
from causaltraj.reporting.story.blocks import (
    Bullets,
    Heading,
    Picture,
    Pictures,
    Section,
    Text,
)
from causaltraj.reporting.tables import Table
from causaltraj.verbs.interact.interactions import Interactions

TITLE = "Which decisions only matter together?"
MAX_PAIRS = 8
STABLE = 0.7
# Shares of what both earn together. One alone earns nearly all of it, or next to nothing.
NEARLY_ALL, NEXT_TO_NOTHING = 0.85, 0.15


def pair_meaning(row: Any) -> str:
    """From the four returns, since the interaction's sign alone does not tell."""
    alone = row.mean_state_only, row.mean_other_only
    means = *alone, row.mean_both, row.mean_neither
    slack = max(NEXT_TO_NOTHING * (max(means) - min(means)), (row.ci_high - row.ci_low) / 2)
    together = row.mean_both - row.mean_neither
    if row.kind == "substitutes":
        if max(alone) > row.mean_both + slack:
            return "get in each other's way: one alone returns more than both"
        if together > 0 and min(alone) - row.mean_neither >= NEARLY_ALL * together:
            return "back each other up, so either will do"
        return "overlap: each adds less when the policy also acts in the other"
    if together > 0 and max(alone) - row.mean_neither <= NEXT_TO_NOTHING * together:
        return "need each other: neither earns much alone"
    return "help each other: each adds more when the policy also acts in the other"


def pair_sentence(row: Any, label: Callable[[str], str]) -> str:
    means = told_apart(row.mean_both, row.mean_state_only, row.mean_other_only, row.mean_neither)
    fresh = ""
    if math.isfinite(row.fresh_interaction):
        fresh = (
            " New episodes confirm it." if row.confirmed else " New episodes did not confirm it."
        )
    return (
        f"“{label(row.state)}” and “{label(row.other)}” {pair_meaning(row)}. Episodes "
        f"that meet either return {means[0]} with the policy in both, {means[1]} with it in only "
        f"the first, {means[2]} in only the second, and {means[3]} in neither. The interaction is "
        f"{signed(row.interaction)}, likely {interval(row.ci_low, row.ci_high)}.{fresh}"
    )


def pairs_section(result: Interactions | None, label: Callable[[str], str]) -> Section | None:
    if result is None:
        return None
    table = result.to_frame()
    found = table[table["kind"] != ""]
    verdict = (
        f"Of {counted(len(table), 'pair')} tested, {len(found) or 'none'} clearly "
        f"{'interacts' if len(found) < 2 else 'interact'}."
    )
    shown = found.head(MAX_PAIRS)
    verdict += f" The clearest {MAX_PAIRS} are listed and drawn." * (len(found) > MAX_PAIRS)
    blocks: list[Any] = [
        Text(
            "Two decisions interact if what one is worth depends on the other. The interaction is "
            "the first one's effect when the policy also acts in the second, less its effect when "
            f"it does not. {verdict}"
        ),
        Bullets([pair_sentence(row, label) for row in shown.itertuples()]),
    ]
    if len(found):
        draw = partial(interactions_figure, shown, label)
        blocks.append(
            Pictures([Picture("interactions", "The strongest pairs", lambda: png(draw()))])
        )
    if (shapley := result.shapley) is not None:
        rows = [
            [label(r.state), number(r.shapley), interval(r.ci_low, r.ci_high)]
            for r in shapley.itertuples()
        ]
        blocks += [
            Heading("Fair shares"),
            Text(
                "A situation's Shapley value is what the policy adds there, averaged over every "
                "order in which the top situations could get it back. Decisions that back each "
                "other up share their reward."
            ),
            Table(["Situation", "Shapley value", "Likely range"], rows),
        ]
    if (graph := result.graph) is not None:
        blocks += _graph_blocks(graph, label)
    return Section("pairs", TITLE, [*blocks, Bullets(result.notes, True)])


def _graph_blocks(graph: pd.DataFrame, label: Callable[[str], str]) -> list[Any]:
    def words(node: str) -> str:
        kind, _, key = node.partition(":")
        if not key:
            return f"the {kind}"
        return f"{'the decision in' if node.startswith(COIN_OF) else 'reaching'} “{label(key)}”"

    stable = graph[graph["stability"] >= STABLE]
    leads = stable[
        stable["source"].str.startswith(COIN_OF) & stable["target"].str.startswith(VISIT_OF)
    ]
    paths = [
        f"The graph suggests that {words(r.source)} acts through {words(r.target)}."
        for r in leads.itertuples()
    ]
    rows = [
        [words(r.source), r.edge, words(r.target), percent(r.stability), percent(r.same_direction)]
        for r in graph.itertuples()
    ]
    return [
        Heading("Through which situations does a decision act?"),
        Bullets(paths or ["The graph has no stable edge from a decision to a later situation."]),
        Pictures(
            [Picture("graph", "The causal graph", lambda: png(graph_figure(graph, label)))],
            "An arrow points from cause to effect. A dashed line, or one with no arrow, is partly "
            "undecided, and two arrowheads mean a hidden common cause. Figures are stabilities.",
        ),
        Table(["From", "Edge", "To", "Stability", "With these ends"], rows, 3),
    ]
