"""Results as small tables of finished text, shared by the pages and the terminal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from causaltraj.core.results import Result
from causaltraj.core.text import chance, interval, number, percent, signed
from causaltraj.deploy.stored_gate import GATE, RANDOM, SPREAD
from causaltraj.effects.result import is_clear
from causaltraj.states.catalogue import built_in
from causaltraj.states.rules import Rules
from causaltraj.stats.intervals import MIN_EPISODES
from causaltraj.stats.performance import estimate_text, rate_text
from causaltraj.verbs.prune.curves import AREAS, Curves, whole_and_pruned

if TYPE_CHECKING:
    from causaltraj.verbs.compare.comparison import Comparison
    from causaltraj.verbs.explain.explanation import Explanation
    from causaltraj.verbs.regularize.gate import Gate
    from causaltraj.verbs.simplify.program import Program

SUMMARY_TITLES = {
    "area": "Area by situations",
    "steps_area": "Area by steps",
    "states_for_50": "Situations for 50%",
    "steps_for_50": "Steps for 50%",
    "states_for_90": "Situations for 90%",
    "steps_for_90": "Steps for 90%",
}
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


def ranking_table(ranking: pd.DataFrame) -> Table:
    rows = [[str(row.rank), row.state, number(row.score)] for row in ranking.itertuples()]
    return Table(["Rank", "State", "Score"], rows, 2)


def is_of_rules(result: Result) -> bool:
    return isinstance(built_in(result.provenance.abstraction), Rules)


def judged_areas(result: Result) -> Sequence[str]:
    """A rule can be as broad as it likes, so a share of the rules means nothing."""
    return AREAS[1:] if is_of_rules(result) else AREAS


def curves_table(curves: Curves) -> Table:
    """Means over runs. A share is left out unless every run reached its target."""
    areas = judged_areas(curves)
    shares = [name for name in SUMMARY_TITLES if name not in AREAS]
    shares = [name for name in shares if name.startswith("steps") or not is_of_rules(curves)]
    by_method = curves.summary().groupby("method", sort=False)[[*areas, *shares]]
    means = by_method.mean(skipna=False).round(9)
    rows = [
        [str(method), *map(_area, figures[list(areas)]), *map(percent, figures[shares])]
        for method, figures in means.sort_values(
            areas[0], ascending=False, kind="stable"
        ).iterrows()
    ]
    return Table(["Method", *(SUMMARY_TITLES[name] for name in means)], rows)


def pruned_table(curves: Curves) -> Table:
    """Of the first run."""
    table = curves.to_frame()
    rows: list[list[str]] = []
    for method, curve in table[table["run"] == table["run"].iloc[0]].groupby("method", sort=False):
        whole, pruned = whole_and_pruned(curve)
        if np.isfinite(pruned.mean_return):
            rows = rows or [["the whole policy", whole.return_text, whole.failed_text]]
            rows.append([str(method), pruned.return_text, pruned.failed_text])
    return Table(["Policy", "Mean return", "Failure rate"], rows)


def _area(value: float) -> str:
    return f"{value:.3f}" if np.isfinite(value) else number(None)


def gate_table(gate: Gate) -> Table:
    rows = [
        [GATE_LABELS.get(method, method), percent(share), number(count)]
        for method, share, count in gate.summary().itertuples(index=False)
    ]
    return Table(["The policy acts", "Steps for 90%", "Policy steps an episode"], rows)


def method_areas(comparison: Comparison, summary: str) -> pd.DataFrame:
    """By method, the best first."""
    table = comparison.to_frame()
    rows = table[(table["summary"] == summary) & (table["kind"] == "method")]
    return (
        rows.set_index("method")
        .round({"mean": 9})
        .sort_values("mean", ascending=False, kind="stable")
    )


def pair_test(
    comparison: Comparison, summary: str, method: str, other: str
) -> dict[str, Any] | None:
    """The test of `method` less `other`, whichever way round the table has it."""
    table = comparison.to_frame()
    is_pair = table["method"].isin((method, other)) & table["other"].isin((method, other))
    for row in table[is_pair & (table["summary"] == summary)].to_dict("records"):
        if row["method"] == method:
            return row
        mirrored = {
            "difference": -row["difference"],
            "ci_low": -row["ci_high"],
            "ci_high": -row["ci_low"],
        }
        return row | mirrored | {"prob_improvement": 1 - row["prob_improvement"]}
    return None


def methods_table(comparison: Comparison, summary: str = "area") -> Table:
    """Each method's area, with its test against the best."""
    methods = method_areas(comparison, summary)
    rows = []
    titles = [
        "Area",
        "Likely range",
        *(["Interquartile mean"] if methods["iqm"].notna().any() else []),
    ]
    for method, row in methods.iterrows():
        test = [number(None)] * 3
        if pair := pair_test(comparison, summary, methods.index[0], str(method)):
            test = [
                f"{pair['difference']:.3f}",
                interval(pair["ci_low"], pair["ci_high"]),
                chance(pair["p_holm"]),
            ]
        own = [_area(row["mean"]), interval(row["ci_low"], row["ci_high"]), _area(row["iqm"])]
        rows.append([str(method), *own[: len(titles)], *test])
    return Table(["Method", *titles, "Behind the best by", "Likely range", "Holm p"], rows)


def sizes_table(program: Program) -> Table:
    rows = [
        [
            "chosen" * row.chosen,
            str(row.leaves),
            str(row.weights),
            estimate_text(row.mean_return, row.return_low, row.return_high),
            rate_text(row.recovered, row.ci_low, row.ci_high),
            rate_text(row.failed, row.failed_low, row.failed_high),
            f"{row.episodes:,}" + " (too few episodes)" * (row.episodes < MIN_EPISODES),
        ]
        for row in program.to_frame().itertuples()
    ]
    return Table(["", "Leaves", "Weights", "Return", "Lead kept", "Failed", "Episodes"], rows)


def steps_table(explanation: Explanation, most: int) -> Table:
    """The outlook: around the loss and the rescue, and at steps spread over the episode."""
    table = explanation.to_frame().dropna(subset="outlook")
    name = explanation.action_name
    marked = [*(explanation.lost or ()), *([explanation.rescue.step] if explanation.rescue else ())]
    is_near = table["step"].isin([step + offset for step in marked for offset in (0, 1)])
    places = np.linspace(0, len(table) - 1, min(len(table), most - is_near.sum())).round()
    rows = [
        [
            str(row.step),
            name(row.action),
            f"{name(row.best_action)} ({signed(row.best_gain)})" * (row.best_gain > 0),
            estimate_text(row.outlook, row.outlook_low, row.outlook_high),
            number(row.policy_outlook),
            number(row.margin),
        ]
        for row in table[is_near | np.isin(np.arange(len(table)), places)].itertuples()
    ]
    return Table(
        ["Step", "Action", "Better action", "Within reach", "Policy alone", "Margin"], rows, 3
    )


def numbers_table(table: pd.DataFrame) -> Table:
    """Any table whose text columns come first."""
    is_text = [not pd.api.types.is_numeric_dtype(kind) for kind in table.dtypes]
    writers: list[Any] = [
        str if text else chance if name in ("p_value", "q_value") else number
        for name, text in zip(table, is_text, strict=True)
    ]
    rows = [
        [write(cell) for cell, write in zip(row, writers, strict=True)]
        for row in table.itertuples(index=False)
    ]
    return Table([name.replace("_", " ").capitalize() for name in table], rows, sum(is_text))
