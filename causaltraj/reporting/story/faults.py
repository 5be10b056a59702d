"""Is the policy wrong anywhere? Only what fresh episodes confirmed is called a fault."""

import math
from typing import Any

import pandas as pd

from causaltraj.core.text import counted, likely, number
from causaltraj.effects.suspects import SUSPECT, UNCONFIRMED
from causaltraj.reporting.findings import SUSPECT_CARDS, Findings
from causaltraj.reporting.story.blocks import Answer, Bullets, Card, Cards, Heading, Section, Text
from causaltraj.reporting.story.decisions import decisions_table, state_cards
from causaltraj.reporting.tables import Table
from causaltraj.stats.performance import Performance, change_text, estimate_text
from causaltraj.verbs.debug.faults import OUTCOME_OPENINGS, Faults

TITLE = "Is the policy wrong anywhere?"
ANSWER_LINES = 3
MAX_CARDS = 12


def faults_headline(faults: Faults, own: Performance | None) -> str:
    if not (count := faults.confirmed_rows["patch"].nunique()):
        return ""
    if not faults.search.episodes:
        return f"{counted(count, 'fault')} confirmed."
    before, after = faults.before_and_after()
    change = change_text(own or before, after)
    return f"{counted(count, 'fault')} confirmed. With the edits, {change}."


def fault_sentence(faults: Faults, row: Any, name: str) -> str:
    if faults.search.source is not None:
        return str(row.change)
    own, better = (faults.action_name(a) for a in (row.policy_action, row.better_action))
    return f"{name}: it takes {own}, where {better} is better."


def faults_table(faults: Faults) -> Table:
    """The confirmed edits and the trade-offs."""
    table = faults.to_frame()
    rows = [
        [
            str(row.patch),
            row.change,
            "confirmed" if row.confirmed else "trade-off",
            estimate_text(row.gain, row.ci_low, row.ci_high),
            number(row.gain_alone),
            f"{100 * row.failed_change:+.1f} points"
            if pd.notna(row.failed_change)
            else number(None),
            "" if pd.isna(row.episode_seed) else str(row.episode_seed),
        ]
        for row in table[table["confirmed"] | table["trade_off"]].itertuples()
    ]
    header = ["No.", "Edit", "Verdict", "Gain", "Gain alone", "Failures", "Seed that shows it"]
    return Table(header, rows, 3)


def faults_section(findings: Findings) -> Section:
    faults = findings.results.faults
    losses = findings.losses
    blocks: list[Any] = []
    if faults is None:
        answer = Answer("Not searched", "The command debug does that.")
        blocks.append(Text(f"No search for faults is part of this report. {answer.detail}"))
    else:
        answer, blocks = _searched(findings, faults)
        losses = losses[~losses["state"].isin(faults.confirmed_rows["state"])]
    leads = [
        note for note in findings.results.effects.notes if note.startswith((SUSPECT, UNCONFIRMED))
    ]
    if leads:
        blocks += [Heading("Other actions that did better"), Bullets(leads)]
        answer = answer._replace(lines=[*answer.lines, leads[0], UNCONFIRMED])
    if len(losses):
        suspects = (
            f"In {counted(len(losses), 'situation')} the log shows a higher return with "
            f"{findings.situations.default} than with the policy."
        )
        why = (
            "That is a lead, and no confirmed fault: the situation may only lead into a fault "
            "elsewhere, or help only while other actions are replaced too."
        )
        blocks += [
            Heading("Suspects"),
            Text(f"{suspects} {why}"),
            state_cards(findings, losses.head(SUSPECT_CARDS)),
        ]
        blocks += [decisions_table(findings, losses[SUSPECT_CARDS:MAX_CARDS])] * (
            len(losses) > SUSPECT_CARDS
        )
        answer = answer._replace(detail=f"{answer.detail} {suspects}")
    return Section(
        "faults", TITLE, blocks, answer, faults_headline(faults, findings.own) if faults else ""
    )


def _searched(findings: Findings, faults: Faults) -> tuple[Answer, list[Any]]:
    cards = [
        _card(findings, faults, *numbered)
        for numbered in enumerate(faults.confirmed_rows[:MAX_CARDS].itertuples(), 1)
    ]
    blocks = [
        Text(
            "A fault is where an edit makes the policy better. It is confirmed only if the policy "
            "gains from the edit on new episodes, each played with it and without. A gain here is "
            "the mean over all episodes, also those that never meet the fault."
        ),
        Cards(cards, findings.has_rules),
        *[faults_table(faults)] * bool(faults.to_frame()["trade_off"].any()),
        # The report has its own figure for the policy's return.
        Bullets([note for note in faults.notes if not note.startswith(OUTCOME_OPENINGS)]),
    ]
    if cards:
        short = f"Yes: {counted(faults.confirmed_rows['patch'].nunique(), 'fault')} confirmed"
        return Answer(short, "", [card.title for card in cards[:ANSWER_LINES]], True), blocks
    detail = "That does not rule one out. The command debug searches for longer."
    if math.isfinite(faults.missable) and faults.search.tried:
        detail = f"No other action in any one state gains more than {faults.missable:.2g}."
    return Answer("No fault was confirmed", detail), blocks


def _card(findings: Findings, faults: Faults, place: int, row: Any) -> Card:
    is_state = faults.search.source is None
    rank = findings.ranks.get(row.state) if is_state else None
    name = (
        findings.situations.name(row.state)
        if rank
        else f"State {row.state}"
        if is_state
        else row.state
    )
    seed = f"The episode with reset seed {row.episode_seed} shows it." * pd.notna(row.episode_seed)
    return Card(
        rank,
        row.state,
        fault_sentence(faults, row, name),
        f"Tested on {row.episodes:,} new episodes. {seed}".strip(),
        f"Confirmed: the change gains {number(row.gain)}, {likely(row.ci_low, row.ci_high)}",
        "loss",
        findings.situations.picture(row.state, f"fault-{place}") if rank else None,
    )
