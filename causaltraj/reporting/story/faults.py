"""Is the policy wrong anywhere? Only what fresh episodes confirmed is called a fault."""

import math
from typing import Any

import pandas as pd

from causaltraj.core.text import counted, interval, likely, number
from causaltraj.reporting.findings import SUSPECT_CARDS, Findings
from causaltraj.reporting.story.blocks import Answer, Bullets, Card, Cards, Heading, Section, Text
from causaltraj.reporting.story.decisions import decisions_table, state_cards
from causaltraj.reporting.tables import Table
from causaltraj.stats.performance import Performance, change_text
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
    return f"{counted(count, 'fault')} confirmed. With the better actions, {change}."


def fault_sentence(faults: Faults, row: Any, name: str) -> str:
    own, better = (faults.action_name(a) for a in (row.policy_action, row.better_action))
    return f"{name}: it takes {own}, where {better} is better."


def faults_table(faults: Faults, most: int) -> Table:
    rows = [
        [
            row.state,
            faults.action_name(row.policy_action),
            faults.action_name(row.better_action),
            "confirmed" if row.confirmed else "not confirmed",
            number(row.gain),
            interval(row.ci_low, row.ci_high),
            "" if pd.isna(row.episode_seed) else str(row.episode_seed),
        ]
        for row in faults.to_frame().head(most).itertuples()
    ]
    return Table(
        ["State", "Takes", "Tried", "Verdict", "Gain", "Likely range", "Seed that shows it"],
        rows,
        4,
    )


def faults_section(findings: Findings) -> Section:
    faults = findings.results.faults
    losses = findings.losses
    blocks: list[Any] = []
    if faults is None:
        answer = Answer(
            "Not searched",
            "The command debug does that. Unless the actions are Discrete, give it a --reference "
            "policy.",
        )
        blocks.append(Text(f"No search for faults is part of this report. {answer.detail}"))
    else:
        answer, blocks = _searched(findings, faults)
        losses = losses[~losses["state"].isin(faults.confirmed_rows["state"])]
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
            "A fault is a situation where another action is better. It is confirmed only if the "
            "policy gains from that change on new episodes, each played with it and without. The "
            f"search tried {counted(faults.to_frame()['patch'].nunique(), 'change')}."
        ),
        Cards(cards, findings.has_rules),
        # The report has its own figure for the policy's return.
        Bullets([note for note in faults.notes if not note.startswith(OUTCOME_OPENINGS)]),
    ]
    if cards:
        short = f"Yes: {counted(faults.confirmed_rows['patch'].nunique(), 'fault')} confirmed"
        return Answer(short, "", [card.title for card in cards[:ANSWER_LINES]], True), blocks
    small = f"that costs under about {faults.missable:.2g} in return, or one " * (
        0 < faults.missable < math.inf
    )
    missed = (
        f"one {small}in a rare situation" if math.isfinite(faults.missable) else "one of any size"
    )
    detail = f"The search could have missed {missed}. The command debug searches for longer."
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
