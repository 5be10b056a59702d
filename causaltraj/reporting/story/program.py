"""Can a few lines replace the network?"""

from typing import Any

from causaltraj.core.text import counted
from causaltraj.reporting.drawing.figures import sizes_figure
from causaltraj.reporting.drawing.style import png
from causaltraj.reporting.findings import Findings
from causaltraj.reporting.story.blocks import Bullets, Code, Picture, Pictures, Section, Text
from causaltraj.reporting.tables import sizes_table
from causaltraj.stats.intervals import MIN_EPISODES
from causaltraj.stats.performance import change_text, failing_words
from causaltraj.verbs.simplify.program import ENOUGH, IN_PLACE, Program

TITLE = "Can a few lines replace the network?"


def is_enough(program: Program) -> bool:
    """Did the search say that this program keeps what was asked for?"""
    return "".join(program.notes[:1]).startswith(ENOUGH) and program.chosen_row.recovered > 0


def program_sentence(program: Program) -> str:
    row = program.chosen_row
    own = program.performance()
    size = f"{counted(row.leaves, 'leaf', 'leaves')} and {counted(row.weights, 'weight')}"
    result = f"returns {own.mean_text}{failing_words(own)}"
    if is_enough(program):
        return f"A program of {size} can replace the policy: it {result}."
    return f"No small program was shown to match it. The best, of {size}, {result}."


def program_caveats(program: Program) -> list[str]:
    options = program.provenance.options
    if not is_enough(program):
        return ["The search was short. The command simplify can look for longer."] * (
            "run" in options
        )
    if program.chosen_row.episodes < MIN_EPISODES:
        return [
            f"The program was tested on only {counted(program.chosen_row.episodes, 'episode')}."
        ]
    if program.chosen_row.ci_low < options.get("recovered", 0):
        return [f"The program's true return could be as low as {program.performance().low_text}."]
    return []


def program_section(findings: Findings) -> Section | None:
    program = findings.results.program
    if program is None:
        reason = findings.results.why_no_program
        blocks: list[Any] = [Text(f"No program was sought. {reason}")]
        return Section("program", TITLE, blocks) if reason else None
    own = program.performance()
    # The report has its own figure for the policy's return.
    verdict, *notes = [note for note in program.notes if not note.startswith(IN_PLACE)] or [""]
    change = change_text(findings.own or program.details.policy, own)
    blocks = [
        Text(f"{verdict} {IN_PLACE} {change}."),
        Code(program.listing()),
        Bullets(notes, True),
        sizes_table(program),
        Pictures(
            [
                Picture(
                    "sizes",
                    "The return by the program's size",
                    lambda: png(_figure(findings, program)),
                )
            ]
        ),
    ]
    return Section("program", TITLE, blocks)


def _figure(findings: Findings, program: Program) -> Any:
    return sizes_figure(program, (findings.own or program.details.policy).mean_return)
