"""What the command line, `print` and a notebook show of a result."""

from typing import Any

from causaltraj.core.results import Result
from causaltraj.effects.result import Effects
from causaltraj.logs.designs import ESTIMAND_MEANINGS
from causaltraj.ranking.result import Ranking
from causaltraj.reporting import tables
from causaltraj.reporting.story.blocks import Text

TOP_ROWS = 15


def result_blocks(result: Result) -> list[Any]:
    if isinstance(result, Effects):
        return framed(result, _effects(result))
    if isinstance(result, Ranking):
        return framed(result, [tables.ranking_table(result.to_frame().head(TOP_ROWS))])
    # Late, so that printing a log's analysis does not load every verb.
    from causaltraj.reporting.story.verb_results import verb_blocks

    return verb_blocks(result)


def framed(result: Result, figures: list[Any]) -> list[Any]:
    """Between the result's title and its notes. Empty tables are left out."""
    blocks = [block for block in figures if not isinstance(block, tables.Table) or block.rows]
    return [Text(repr(result)), *blocks, *map(Text, result.notes)]


def _effects(effects: Effects) -> list[Any]:
    table = effects.to_frame()
    first = table.iloc[0]
    meaning = ESTIMAND_MEANINGS.get(first["estimand"], first["estimand"])
    clearest = table.sort_values("p_value", kind="stable").head(TOP_ROWS)
    blocks = [
        Text(f"An effect is {meaning} (discount {first['discount']:.6g})."),
        tables.states_table(clearest),
    ]
    if effects.calibration is not None:
        blocks.append(tables.numbers_table(effects.calibration))
    return blocks
