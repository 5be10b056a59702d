"""A `Program` in words, a table and a plot."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from causaltraj.core.provenance import FINDINGS, METHOD
from causaltraj.core.text import counted, percent
from causaltraj.pages.blocks import Block, Bullets, Code, Page, Pictures, Section, Table, Text
from causaltraj.pages.figures import BLUE, GREY, PAGE_WIDTH, VERMILION, chart, new_figure, tidy
from causaltraj.rollout.controllers import DEFAULT_ALONE
from causaltraj.stats.intervals import MIN_EPISODES
from causaltraj.stats.performance import (
    Performance,
    change_text,
    estimate_text,
    failing_words,
    rate_text,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from causaltraj.trials.result import TrialResult
    from causaltraj.verbs.simplify.playing import ProgramTrial
    from causaltraj.verbs.simplify.program import Program

# The openings of two notes, by which a report knows them.
ENOUGH = "A program of"
IN_PLACE = "With the program in the policy's place,"
OWN_EPISODES = (
    "Shares of the lead are from episodes that both played, in which the policy's return can "
    "differ by luck from this page's figure."
)
TITLE = "Can a few lines replace the network?"


def printed(program: Program) -> list[Block]:
    listing = Code(program.listing())
    return [Text(_answer(program)), listing, _sizes_table(program), Bullets(program.notes)]


def page(program: Program) -> Page:
    findings = [program._answer, *program._notes_on(FINDINGS)]
    sizes = chart("sizes", "The return by the program's size", plot, program)
    sections = [
        Section("program", "The program", [Code(program.listing())]),
        Section("findings", "How sure", [Bullets(findings)]),
        Section("sizes", "Other sizes", [Pictures([sizes]), _sizes_table(program)]),
        Section("notes", "How this was measured", [Bullets(program._notes_on(METHOD), True)]),
    ]
    return Page(_answer(program), sections)


def _answer(program: Program) -> str:
    own = program.details.policy
    kept = program.chosen_row.recovered
    policy = f" The policy itself returns {own.mean_text}{failing_words(own)}"
    policy += (
        f", and the program keeps {percent(kept)} of its lead over random play" * (kept > 0) + "."
    )
    return program_sentence(program) + policy * bool(own.episodes)


def plot(program: Program) -> Figure:
    return _sizes_figure(program, program.details.policy.mean_return)


def _sizes_table(program: Program) -> Table:
    rows = [
        [
            "chosen" * row.chosen,
            str(row.leaves),
            str(row.weights),
            estimate_text(row.mean_return, row.return_low, row.return_high),
            rate_text(row.recovered, row.ci_low, row.ci_high),
            f"{row.episodes:,}" + " (too few episodes)" * (row.episodes < MIN_EPISODES),
            rate_text(row.failed, row.failed_low, row.failed_high),
        ]
        for row in program.to_frame().itertuples()
    ]
    header = ["", "Leaves", "Weights", "Return", "Lead kept", "Episodes", "Failed"]
    end = None if program.to_frame()["failed"].notna().any() else -1
    return Table(header[:end], [row[:end] for row in rows])


def _sizes_figure(program: Program, policy_return: float) -> Figure:
    table = program.to_frame()
    chosen = table[table["chosen"]]
    figure = new_figure(PAGE_WIDTH, 3.6)
    axes = figure.subplots()
    axes.vlines(table["leaves"], table["return_low"], table["return_high"], BLUE, alpha=0.5)
    axes.plot(table["leaves"], table["mean_return"], ".-", color=BLUE, label="programs")
    ring: dict[str, Any] = {"color": VERMILION, "mfc": "none", "markersize": 11}
    axes.plot(chosen["leaves"], chosen["mean_return"], "o", label="chosen", **ring)
    axes.axhline(policy_return, color=GREY, ls="--", label="the policy")
    axes.set(xscale="log", xlabel="Leaves", ylabel="Mean return")
    ticks = [2**power for power in range(int(table["leaves"].max()).bit_length())]
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.minorticks_off()
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    tidy(axes)
    return figure


def _is_enough(program: Program) -> bool:
    """Did the search say that this program keeps what was asked for?"""
    return "".join(program.notes[:1]).startswith(ENOUGH) and program.chosen_row.recovered > 0


def _size_words(leaves: int, weights: int) -> str:
    return f"{counted(leaves, 'leaf', 'leaves')} and {counted(weights, 'weight')}"


def program_sentence(program: Program) -> str:
    row = program.chosen_row
    own = program.performance()
    size = f"{counted(row.leaves, 'way')} to act"
    result = f"returns {own.mean_text}{failing_words(own)}"
    if _is_enough(program):
        is_sure = (
            row.ci_low >= program.provenance.options.get("recovered", 0)
            and row.episodes >= MIN_EPISODES
        )
        return (
            f"A program with {size} {'can' if is_sure else 'may well'} replace the policy: it "
            f"{result}."
        )
    verdict = "No small program was shown to match it"
    if row.episodes < MIN_EPISODES:
        verdict = "Too few episodes were played to tell whether a small program matches it"
    return f"{verdict}: the best, with {size}, {result}."


def program_caveats(program: Program) -> list[str]:
    options = program.provenance.options
    if not _is_enough(program):
        return ["The search was short. The command simplify can look for longer."] * (
            "run" in options
        )
    if program.chosen_row.episodes < MIN_EPISODES:
        return [
            f"The program was tested on only {counted(program.chosen_row.episodes, 'episode')}."
        ]
    if program.chosen_row.ci_low < options.get("recovered", 0):
        return [
            f"The program may keep as little as {percent(program.chosen_row.ci_low)} of the "
            "policy's lead."
        ]
    return []


def program_section(
    program: Program | None, why_none: str, own: Performance | None
) -> Section | None:
    """`own` is the page's one figure for the policy's return."""
    if program is None:
        refusal = Text(f"No program was sought. {why_none}")
        return Section("program", TITLE, [refusal]) if why_none else None
    own = own or program.details.policy
    verdict, *notes = [note for note in program.notes if not note.startswith(IN_PLACE)] or [""]
    alt = "The return by the program's size"
    blocks: list[Block] = [
        Text(f"{verdict} {IN_PLACE} {change_text(own, program.performance())}."),
        Text(OWN_EPISODES, True),
        Code(program.listing()),
        Bullets(notes, True),
        _sizes_table(program),
        Pictures([chart("sizes", alt, _sizes_figure, program, own.mean_return)]),
    ]
    return Section("program", TITLE, blocks)


def verdict_sentences(
    result: TrialResult, row: dict[str, Any], trial: ProgramTrial, target: float, level: float
) -> list[str]:
    has_seeds = trial.rollouts.reproducible.policy
    size = _size_words(row["leaves"], row["weights"])
    if math.isnan(row["recovered"]):
        return [
            f"The program has {size}. The budget left too few episodes to judge it on, so it may "
            "not work at all. Give the search a larger budget.",
            *result.blocking_sentences(has_seeds),
        ]
    share = rate_text(row["recovered"], row["ci_low"], row["ci_high"])
    kept = f"keeps {share} of the policy's lead over random play"
    asked = f"the {percent(target)} asked for"
    best = f"The best has {size}, and {kept}"
    if result.fails_more():
        verdict = f"No program was found that keeps {asked} without more failures. {best}."
    elif row["ci_high"] < target:
        verdict = f"No program was found that keeps {asked}. {best}."
    elif row["recovered"] < target:
        verdict = f"No program was shown to keep {asked}. {best}."
    elif not result.clears_guard:
        verdict = f"No program was shown to keep {asked} without more failures. {best}."
    else:
        verdict = f"{ENOUGH} {size} {kept}."
        verdict += f" The interval still allows less than {asked}." * bool(row["ci_low"] < target)
    return [
        f"{verdict} {result.guard_sentence('It', has_seeds)}",
        f"{IN_PLACE} {change_text(*result.performances(level))}. That is on "
        f"{counted(len(result), 'new episode')} that had no part in the search. Random play "
        f"returns {trial.outcomes(DEFAULT_ALONE).performance(level).return_text}.",
        *result.watch.sentences(),
    ]


def budget_sentences(rows: Sequence[dict[str, Any]]) -> list[str]:
    """A few lucky episodes can make a size that the search rejected look perfect."""
    if all(row["episodes"] >= MIN_EPISODES for row in rows):
        return []
    return [
        f"Sizes with fewer than {MIN_EPISODES} episodes have too few for a range, and can look "
        "better than they are. The search judged them on other episodes. A larger budget "
        "measures them better, and may find a better program."
    ]
