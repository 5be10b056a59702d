"""What is printed of the results of the verbs in `verbs/`."""

from itertools import zip_longest
from typing import Any

from causaltraj.core.results import Result
from causaltraj.core.text import number
from causaltraj.reporting import tables
from causaltraj.reporting.story.blocks import Code, Heading, Pictures, Section, Text
from causaltraj.reporting.story.changes import changes_section
from causaltraj.reporting.story.evaluation import evaluation_sections
from causaltraj.reporting.story.faults import faults_table
from causaltraj.reporting.story.gate import regularized_sentences
from causaltraj.reporting.story.methods import method_verdicts
from causaltraj.reporting.story.pairs import pairs_section
from causaltraj.reporting.story.pruning import raised_sentence
from causaltraj.reporting.story.results import TOP_ROWS, framed
from causaltraj.verbs.compare.comparison import Comparison
from causaltraj.verbs.debug.faults import Faults
from causaltraj.verbs.evaluate.evaluation import Evaluation
from causaltraj.verbs.explain.explanation import Explanation
from causaltraj.verbs.interact.interactions import Interactions
from causaltraj.verbs.prune.curves import Curves
from causaltraj.verbs.regularize.gate import Gate
from causaltraj.verbs.simplify.program import Program


def verb_blocks(result: Result) -> list[Any]:
    if isinstance(result, Evaluation):
        findings, *further = evaluation_sections(result)
        titled = [block for part in further for block in (Heading(part.title), *part.blocks)]
        return [Text("".join(result.notes[:1])), *findings.blocks, *titled]
    if isinstance(result, Interactions):
        return [Text(repr(result)), *_words(pairs_section(result, str))]
    if isinstance(result, Comparison) and result.is_of_logs:
        return _words(changes_section(result, str))
    return framed(result, _figures(result))


def _words(section: Section | None) -> list[Any]:
    return [
        block for block in (section.blocks if section else ()) if not isinstance(block, Pictures)
    ]


def _figures(result: Result) -> list[Any]:
    if isinstance(result, Curves):
        return _curves(result)
    if isinstance(result, Gate):
        return [tables.gate_table(result), *map(Text, regularized_sentences(result))]
    if isinstance(result, Faults):
        return [faults_table(result)]
    if isinstance(result, Program):
        return [Code(result.listing()), tables.sizes_table(result)]
    if isinstance(result, Explanation):
        return [tables.steps_table(result, TOP_ROWS)]
    if isinstance(result, Comparison):
        return _comparison(result)
    raise TypeError(f"{type(result).__name__} has no printed form.")


def _curves(curves: Curves) -> list[Any]:
    returns = curves.to_frame().reindex(columns=["original_return", "default_return"]).mean()
    original, default = map(number, returns)
    blocks: list[Any] = [Text(raised)] if (raised := raised_sentence(curves)) else []
    blocks += [
        Text(f"Mean return: {original} by the policy, {default} by the default."),
        Text("The percentages that follow are of the policy's lead over the default."),
        tables.curves_table(curves),
    ]
    if (pruned := tables.pruned_table(curves)).rows:
        title = "The policy, and the first pruned policy of each method that keeps 90% of its lead:"
        blocks += [Text(title), pruned]
    return blocks


def _comparison(comparison: Comparison) -> list[Any]:
    if "summary" not in comparison.to_frame():
        parts = comparison.select("overall"), comparison.select("state").head(TOP_ROWS)
        return list(map(tables.numbers_table, parts))
    blocks: list[Any] = []
    areas = tables.judged_areas(comparison)
    for verdict, summary in zip_longest(method_verdicts(comparison), areas, fillvalue=""):
        blocks += [Text(verdict), tables.methods_table(comparison, summary)]
    return blocks
