"""Results as small tables of finished text, shared by the pages and the terminal."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from causaltraj.evaluation.comparing.comparison import Comparison
from causaltraj.evaluation.curves import SUMMARIES, Curves
from causaltraj.evaluation.gate import GATE, RANDOM, SPREAD, Gate
from causaltraj.reporting.text import interval, number, percent

SUMMARY_TITLES = ["Area", "States for 50%", "Steps for 50%", "States for 90%", "Steps for 90%"]

GATE_LABELS = {
    GATE: "where the gate says",
    RANDOM: "at random steps",
    SPREAD: "where its outputs differ most",
}


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # these lead; the rest are numbers


def states_table(states: pd.DataFrame) -> Table:
    """From effects, with each state's rank and action if they have been joined on."""
    leading = [name for name in ("rank", "state", "action") if name in states]
    if "action" in leading and not states["action"].any():
        leading.remove("action")
    rows = [
        [
            *(str(row[name]) for name in leading),
            number(row["effect"]) if row["status"] == "ok" else row["status"].replace("_", " "),
            interval(row["ci_low"], row["ci_high"]),
            number(row["q_value"]),
            f"{row['n_policy']:,} / {row['n_default']:,}",
        ]
        for row in states.to_dict("records")
    ]
    titles = ["Effect", "Interval", "q", "Policy / default"]
    return Table([*map(str.capitalize, leading), *titles], rows, len(leading))


def ranking_table(ranking: pd.DataFrame) -> Table:
    rows = [[str(row.rank), row.state, number(row.score)] for row in ranking.itertuples()]
    return Table(["Rank", "State", "Score"], rows, 2)


def curves_table(curves: Curves) -> Table:
    """Means over runs. A share is left out unless every run reached its target."""
    by_method = curves.summary().groupby("method", sort=False)[list(SUMMARIES)]
    means = by_method.mean(skipna=False).sort_values("area", ascending=False)
    rows = [
        [method, f"{area:.3f}" if np.isfinite(area) else number(None), *map(percent, shares)]
        for method, area, *shares in means.itertuples()
    ]
    return Table(["Method", *SUMMARY_TITLES], rows)


def gate_table(gate: Gate) -> Table:
    rows = [
        [GATE_LABELS.get(method, method), percent(share), number(count)]
        for method, share, count in gate.summary().itertuples(index=False)
    ]
    return Table(["The policy acts", "Steps for 90%", "Policy steps an episode"], rows)


def methods_table(comparison: Comparison) -> Table:
    """Each method's area, with its test against the first method."""
    table = comparison.to_frame()
    table = table[table["summary"] == "area"]
    methods, first = table[table["kind"] == "method"], table["method"].iloc[0]
    pairs = table[(table["kind"] == "pair") & (table["method"] == first)].set_index("other")
    titles = ["Area", "Interval", *(["IQM"] if methods["iqm"].notna().any() else [])]
    rows = []
    for row in methods.sort_values("mean", ascending=False).itertuples():
        test = [number(None)] * 4
        if row.method in pairs.index:
            pair = pairs.loc[row.method]
            test = [
                f"{pair['difference']:+.3f}",
                interval(pair["ci_low"], pair["ci_high"]),
                number(pair["p_holm"]),
                percent(pair["prob_improvement"]),
            ]
        own = [f"{row.mean:.3f}", interval(row.ci_low, row.ci_high), f"{row.iqm:.3f}"]
        rows.append([row.method, *own[: len(titles)], *test])
    against = [f"Lead of {first}", "Interval", "Holm p", f"{first} wins"]
    return Table(["Method", *titles, *against], rows)


def numbers_table(table: pd.DataFrame) -> Table:
    """Any table whose text columns come first."""
    is_text = [not pd.api.types.is_numeric_dtype(kind) for kind in table.dtypes]
    rows = [
        [str(cell) if text else number(cell) for cell, text in zip(row, is_text, strict=True)]
        for row in table.itertuples(index=False)
    ]
    return Table([name.replace("_", " ").capitalize() for name in table], rows, sum(is_text))
