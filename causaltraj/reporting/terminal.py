"""Results on standard output."""

import shutil
import sys
import textwrap
from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text as RichText

from causaltraj.core.results import Result
from causaltraj.core.text import number, visible
from causaltraj.effects.fit import Diagnostic
from causaltraj.effects.result import Effects
from causaltraj.logs.designs import ESTIMAND_MEANINGS
from causaltraj.reporting import tables
from causaltraj.reporting.story.blocks import Answer, Bullets, Heading, Section, Text
from causaltraj.reporting.story.changes import changes_section
from causaltraj.reporting.story.evaluation import evaluation_sections
from causaltraj.reporting.story.faults import faults_table
from causaltraj.reporting.story.pairs import pairs_section
from causaltraj.reporting.story.pruning import (
    method_verdicts,
    raised_headline,
    regularized_sentences,
)
from causaltraj.reporting.story.story import Story
from causaltraj.verbs.compare.comparison import Comparison
from causaltraj.verbs.debug.faults import Faults
from causaltraj.verbs.evaluate.evaluation import Evaluation
from causaltraj.verbs.explain.explanation import Explanation
from causaltraj.verbs.interact.interactions import Interactions
from causaltraj.verbs.prune.curves import Curves
from causaltraj.verbs.regularize.gate import Gate
from causaltraj.verbs.simplify.program import Program

TOP_ROWS = 15
MARKS = {True: "ok", False: "WARNING", None: "skipped"}
UNFOLDED_WIDTH = 200


def say(line: Any) -> None:
    print(visible(line))


def show_table(table: tables.Table) -> None:
    shown = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(table.header):
        side = "left" if index < table.text_columns else "right"
        shown.add_column(RichText(visible(title)), justify=side, overflow="fold")  # type: ignore[arg-type]
    for row in table.rows:
        shown.add_row(*(RichText(visible(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=UNFOLDED_WIDTH)).print(shown)


def say_wrapped(text: str, first: str = "") -> None:
    width = min(shutil.get_terminal_size().columns, 110) if sys.stdout.isatty() else sys.maxsize
    print(
        textwrap.fill(
            visible(text), width, initial_indent=first, subsequent_indent=" " * len(first)
        )
    )


def show_story(story: Story) -> None:
    """What a report's first screen says."""
    for line in (*story.headlines, story.opening):
        say_wrapped(line)
    for section in story.answered:
        short, detail, lines, _ = section.answer or Answer("", "")
        print()
        say_wrapped(f"{section.title} {short}. {detail}")
        for line in lines:
            say_wrapped(line, "  ")
    print()


def show_section(section: Section | None) -> None:
    for block in section.blocks if section else ():
        if isinstance(block, tables.Table):
            show_table(block)
        elif isinstance(block, Text | Heading):
            say_wrapped(block.text)
        elif isinstance(block, Bullets):
            for line in block.lines:
                say_wrapped(line, "- ")


def show(result: Result) -> None:

    if isinstance(result, Evaluation):
        return show_evaluation(result)
    say(repr(result))
    table = result.to_frame()
    if isinstance(result, Interactions):
        return show_section(pairs_section(result, str))
    if isinstance(result, Comparison) and result.is_of_logs:
        return show_section(changes_section(result, str))
    if isinstance(result, Effects):
        show_estimand(result)
        clearest = table.sort_values("p_value", kind="stable").head(TOP_ROWS)
        show_table(tables.states_table(clearest))
        if result.calibration is not None:
            show_table(tables.numbers_table(result.calibration))
    elif isinstance(result, Curves):
        if headline := raised_headline(result):
            say_wrapped(headline)
        original, default = table[["original_return", "default_return"]].mean()
        say(f"Mean return: {number(original)} by the policy, {number(default)} by the default.")
        say("The percentages that follow are of the policy's lead over the default.")
        show_table(tables.curves_table(result))
        if (pruned := tables.pruned_table(result)).rows:
            say(
                "The policy, and the first pruned policy of each method that keeps 90% of its lead:"
            )
            show_table(pruned)
    elif isinstance(result, Gate):
        show_table(tables.gate_table(result))
        for line in regularized_sentences(result):
            say_wrapped(line)
    elif isinstance(result, Faults):
        if (edits := faults_table(result)).rows:
            show_table(edits)
    elif isinstance(result, Program):
        print(f"\n{result}")
        show_table(tables.sizes_table(result))
    elif isinstance(result, Explanation):
        show_table(tables.steps_table(result, TOP_ROWS))
    elif isinstance(result, Comparison) and "summary" in table:
        for verdict, summary in zip_longest(
            method_verdicts(result), tables.judged_areas(result), fillvalue=""
        ):
            say_wrapped(verdict)
            show_table(tables.methods_table(result, summary))
    elif isinstance(result, Comparison):
        show_table(tables.numbers_table(result.select("overall")))
        show_table(tables.numbers_table(result.select("state").head(TOP_ROWS)))
    else:
        show_table(tables.ranking_table(table.head(TOP_ROWS)))
    for note in result.notes:
        say_wrapped(note)
    return None


def show_evaluation(evaluation: Evaluation) -> None:
    say_wrapped("".join(evaluation.notes[:1]))
    findings, *further = evaluation_sections(evaluation)
    show_section(findings)
    print()
    for section in further:
        say(section.title)
        show_section(section)


def show_estimand(effects: Effects) -> None:
    first = effects.to_frame().iloc[0]
    say(f"An effect is {ESTIMAND_MEANINGS[first['estimand']]} (discount {first['discount']:.6g}).")


def show_diagnostics(checks: Iterable[Diagnostic]) -> None:
    for check in checks:
        say(f"[{MARKS[check.passed]}] {check.name}: {check.verdict}")
