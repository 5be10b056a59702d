"""A `Ranking` as a table and a plot."""

from __future__ import annotations

from typing import TYPE_CHECKING

from causaltraj.core.text import number
from causaltraj.pages.blocks import TOP_ROWS, Block, Table
from causaltraj.pages.figures import MAX_BARS, intervals_figure
from causaltraj.pages.results import framed

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from causaltraj.ranking.result import Ranking


def printed(ranking: Ranking) -> list[Block]:
    top = ranking.to_frame().head(TOP_ROWS)
    rows = [[str(row.rank), row.state, number(row.score)] for row in top.itertuples()]
    return framed(ranking, [Table(["Rank", "State", "Score"], rows, 2)])


def plot(ranking: Ranking) -> Figure:
    return intervals_figure(ranking.to_frame().head(MAX_BARS), "state", "score", "Score")
