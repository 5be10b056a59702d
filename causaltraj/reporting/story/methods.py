"""Which ranking method finds the needed decisions best? This is for researchers."""

from typing import Any

from causaltraj.core.text import number, percent, told_apart
from causaltraj.effects.result import DISCOVERY_LEVEL
from causaltraj.ranking.baselines import passing
from causaltraj.ranking.catalogue import SBFL_METHODS
from causaltraj.reporting.findings import Findings
from causaltraj.reporting.story.blocks import (
    Bullets,
    Heading,
    Section,
    Text,
)
from causaltraj.reporting.tables import (
    curves_table,
    judged_areas,
    method_areas,
    methods_table,
    pair_test,
)
from causaltraj.verbs.compare.comparison import Comparison
from causaltraj.verbs.prune.curves import AREAS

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


def sbfl_notes(findings: Findings) -> set[str]:
    """The rankings' own notes on their threshold, which the report puts in a sentence instead."""
    results = findings.results
    asked = {r.provenance.options.get("pass_threshold") for r in (results.ranking, *results.curves)}
    return {passing(findings.log, threshold)[2] for threshold in asked}


def method_verdicts(comparison: Comparison) -> list[str]:
    """For each curve: the best method, and whether its lead over the next is real."""
    verdicts = []
    for summary in judged_areas(comparison):
        areas = method_areas(comparison, summary)
        if len(areas) < 2:
            continue
        best, second = areas.index[:2]
        scores = told_apart(*areas["mean"][:2])
        verdicts.append(
            f"Counting {AREA_WORDS[summary]}, {best} scores highest, with {scores[0]}. Next is "
            f"{second}, with {scores[1]}. "
            f"{_lead_sentence(pair_test(comparison, summary, best, second))}"
        )
    return verdicts


def _lead_sentence(pair: dict[str, Any] | None) -> str:
    if pair is None:
        return "They share too few runs for a test."
    if pair["difference"] == 0:
        return "That is a tie."
    if pair["p_holm"] < DISCOVERY_LEVEL:
        return "The lead is real."
    if pair["ci_low"] > 0:
        return (
            "The lead could be chance. Its own range leaves out zero, but that is not enough when "
            "so many pairs of methods are compared."
        )
    return "The lead could be chance."


def methods_section(findings: Findings) -> Section | None:
    curves = findings.curves
    comparison = findings.comparison
    if curves is None or comparison is None:
        return None
    verdicts = method_verdicts(comparison)
    methods = set(curves.to_frame()["method"])
    areas = (
        "Each ranking method was used to prune the policy. Its score is the area under its curve, "
        "and 1 would mean the whole reward with hardly any policy. This report is ordered by "
        f"{findings.results.ranking.method}."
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
        threshold, passed, _ = passing(
            findings.log, curves.provenance.options.get("pass_threshold")
        )
        names.append(
            f"{SBFL_WORDS} An episode passes from a return of {number(threshold)} up, which "
            f"{percent(passed.mean())} reach."
        )
    blocks: list[Any] = [Text(areas), Bullets(verdicts), curves_table(curves), Bullets(names, True)]
    for summary in judged_areas(comparison) if verdicts else ():
        blocks += [
            Heading(f"The best against the others, by share of {AREA_WORDS[summary]}"),
            methods_table(comparison, summary),
        ]
    return Section(
        "methods", "For researchers: which ranking is best?", [*blocks, Bullets(notes, True)]
    )
