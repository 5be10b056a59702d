"""A `Comparison` of ranking methods, estimators or two logs in words, tables and plots."""

from __future__ import annotations

from collections.abc import Callable
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from causaltraj.core.text import chance, counted, interval, number, percent, told_apart
from causaltraj.effects.inference.testing import is_supported
from causaltraj.logs.log import Log
from causaltraj.pages.blocks import (
    TOP_ROWS,
    Block,
    Bullets,
    Heading,
    Pictures,
    Section,
    Table,
    Text,
    numbers_table,
)
from causaltraj.pages.figures import MAX_BARS, chart, intervals_figure
from causaltraj.pages.results import framed
from causaltraj.ranking.baselines import passing
from causaltraj.ranking.catalogue import SBFL_METHODS
from causaltraj.stats.intervals import MIN_EPISODES
from causaltraj.stats.multiplicity import DISCOVERY_LEVEL
from causaltraj.stats.performance import TOO_FEW, estimate_text
from causaltraj.verbs.prune.curves import Curves
from causaltraj.verbs.prune.summaries import AREAS
from causaltraj.verbs.prune.view import area_text, curves_table, judged_areas

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from causaltraj.verbs.compare.comparison import Comparison

# In the column `change`: why a state's effect differs between two logs.
ACTION, LATER_PLAY = "action", "later play"
MAX_SENTENCES = 5
MOVED = 0.5
METHOD_WORDS = {
    "elimination": "drops the least useful situations from a model of the task, round by round",
    "impact": "multiplies each measured effect by how often its situation comes up",
    "effect": "sorts by the measured effect alone",
    "shrunk": "is impact, made less noisy where the estimates are uncertain",
    "need": "sorts by how much each step of a rule needs the policy",
    "shapley": "shares the reward fairly among decisions that back each other up",
    "frequency": "puts the commonest situations first",
    "random": "is a random order, which any method should beat",
}
SBFL_WORDS = (
    "ochiai, tarantula, zoltar and wong2 are scores from software testing, called spectrum-based "
    "fault localization (SBFL). They count passed and failed episodes in which a situation was "
    "overruled (:mutated) or left to the policy (:kept)."
)
AREA_WORDS = {"area": "situations", "steps_area": "steps"}


def printed(comparison: Comparison) -> list[Block]:
    if comparison.is_of_logs:
        return list(changes_section(comparison, str).blocks)
    if "summary" not in comparison.to_frame():
        parts = comparison.select("overall"), comparison.select("state").head(TOP_ROWS)
        return framed(comparison, list(map(numbers_table, parts)))
    blocks: list[Block] = []
    areas = judged_areas(comparison)
    for verdict, summary in zip_longest(method_verdicts(comparison), areas, fillvalue=""):
        blocks += [Text(verdict), methods_table(comparison, summary)]
    return framed(comparison, blocks)


def plot(comparison: Comparison) -> Figure:
    table = comparison.to_frame()
    if comparison.is_of_logs:
        return _changes_figure(table[table["kind"] == "state"].head(MAX_BARS))
    if "summary" in table:
        areas = table[(table["kind"] == "method") & (table["summary"] == "area")]
        areas = areas.sort_values("mean", ascending=False)
        return intervals_figure(areas, "method", "mean", "Area under the pruning curve")
    states = table[table["kind"] == "state"].head(MAX_BARS)
    return intervals_figure(states, "state", "difference", "Difference between the estimators")


def _changes_figure(states: pd.DataFrame) -> Figure:
    label = "Effect in log B, less that in log A\n(filled where clear)"
    return intervals_figure(states.dropna(subset="difference"), "state", "difference", label)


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
    comparison: Comparison, label: Callable[[str], str], other_estimator: str = ""
) -> Section:
    """`other_estimator` gave the effects on the rest of the page."""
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
    shown = states.head(TOP_ROWS).assign(state=lambda rows: rows["state"].map(label))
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
    blocks: list[Block] = [
        Text(f"{short}. {detail}"),
        Bullets(lines),
        Pictures([chart("changes", "The changes in effect", _changes_figure, shown)]),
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


def method_verdicts(comparison: Comparison) -> list[str]:
    """For each curve: the best method, and whether its lead over the next is real."""
    verdicts = []
    for summary in judged_areas(comparison):
        areas = _method_areas(comparison, summary)
        if len(areas) < 2:
            continue
        best, second = areas.index[:2]
        scores = list(map(area_text, areas["mean"][:2]))
        slack = areas.reindex(columns=["unmeasured"])["unmeasured"][:2].sum()
        verdicts.append(
            f"Counting {AREA_WORDS[summary]}, {best} scores highest, with {scores[0]}. Next is "
            f"{second}, with {scores[1]}. "
            f"{_lead_sentence(_pair_test(comparison, summary, best, second), slack)}"
        )
    return verdicts


def _lead_sentence(pair: dict[str, Any] | None, unmeasured: float = 0) -> str:
    if pair is None:
        return "They share too few runs for a test."
    if pair["difference"] == 0:
        return "That is a tie."
    if pair["p_holm"] < DISCOVERY_LEVEL and abs(pair["difference"]) <= unmeasured:
        return (
            "The lead is not shown: it rests on straight lines between points that lie far apart."
        )
    if pair["p_holm"] < DISCOVERY_LEVEL:
        return "The lead is real."
    if pair["ci_low"] > 0:
        return (
            "The lead could be chance. Its own range leaves out zero, but that is not enough when "
            "so many pairs of methods are compared."
        )
    return "The lead could be chance."


def methods_section(comparison: Comparison, curves: Curves, log: Log, ordered_by: str) -> Section:
    """`ordered_by` is the method of the report's own ranking."""
    verdicts = method_verdicts(comparison)
    methods = set(curves.to_frame()["method"])
    areas = (
        "Each ranking method was used to prune the policy. Its score is the area under its curve, "
        "and 1 would mean the whole reward with hardly any policy. The pruning above goes by "
        f"{ordered_by}."
    )
    if (curves.summary()[list(AREAS)] > 1).any(axis=None):
        areas += " An area above 1 means that pruned policies returned more than the whole one."
    families = {method.partition(":")[0] for method in methods}
    names = [f"{name} {words}." for name, words in METHOD_WORDS.items() if name in families]
    notes = [
        "A lead is called real if a paired t-test gives p below 0.05, after Holm's correction for "
        "testing every pair of methods. The tables give that as Holm p. Their ranges are for one "
        "pair alone.",
        *comparison.notes,
    ]
    if methods & set(SBFL_METHODS):
        threshold, passed, _ = passing(log, curves.provenance.options.get("pass_threshold"))
        names.append(
            f"{SBFL_WORDS} An episode passes from a return of {number(threshold)} up, which "
            f"{percent(passed.mean())} reach."
        )
    blocks: list[Block] = [
        Text(areas),
        Bullets(verdicts),
        curves_table(curves),
        Bullets(names, True),
    ]
    for summary in judged_areas(comparison) if verdicts else ():
        blocks += [
            Heading(f"The best against the others, by share of {AREA_WORDS[summary]}"),
            methods_table(comparison, summary),
        ]
    return Section(
        "methods", "For researchers: which ranking is best?", [*blocks, Bullets(notes, True)]
    )


def _method_areas(comparison: Comparison, summary: str) -> pd.DataFrame:
    """By method, the best first."""
    table = comparison.to_frame()
    rows = table[(table["summary"] == summary) & (table["kind"] == "method")]
    return (
        rows.set_index("method")
        .round({"mean": 9})
        .sort_values("mean", ascending=False, kind="stable")
    )


def _pair_test(
    comparison: Comparison, summary: str, method: str, other: str
) -> dict[str, Any] | None:
    """The test of `method` less `other`, whichever way round the table has it."""
    table = comparison.to_frame()
    is_pair = table["method"].isin((method, other)) & table["other"].isin((method, other))
    for row in table[is_pair & (table["summary"] == summary)].to_dict("records"):
        if row["method"] == method:
            return row
        low, high = -row["ci_high"], -row["ci_low"]
        return row | {"difference": -row["difference"], "ci_low": low, "ci_high": high}
    return None


def _area_range(row: Any) -> str:
    ends = row["ci_low"], row["ci_high"]
    return " to ".join(map(area_text, ends)) if np.isfinite(ends).all() else number(None)


def methods_table(comparison: Comparison, summary: str) -> Table:
    """Each method's area, with its test against the best."""
    methods = _method_areas(comparison, summary)
    rows = []
    titles = [
        "Area",
        "Likely range",
        *(["Interquartile mean"] if methods["iqm"].notna().any() else []),
    ]
    for method, row in methods.iterrows():
        test = [number(None)] * 3
        if pair := _pair_test(comparison, summary, methods.index[0], str(method)):
            test = [
                f"{pair['difference']:.3f}",
                _area_range(pair),
                chance(pair["p_holm"]),
            ]
        own = [
            area_text(row["mean"]),
            _area_range(row),
            area_text(row["iqm"]),
        ]
        rows.append([str(method), *own[: len(titles)], *test])
    return Table(["Method", *titles, "Behind the best by", "Likely range", "Holm p"], rows)
