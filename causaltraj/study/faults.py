"""Is the policy wrong anywhere? Only what fresh episodes confirmed is called a fault."""

from typing import Any

import pandas as pd

from causaltraj.core.text import counted, number
from causaltraj.pages.blocks import Block, Bullets, Card, Cards, Heading, Section, Text
from causaltraj.study.decisions import decisions_table, effect_unit, state_cards
from causaltraj.study.findings import SUSPECT_CARDS, Findings
from causaltraj.verbs.debug.faults import Faults
from causaltraj.verbs.debug.view import OUTCOME_OPENINGS, faults_table, gain_words, mended_sentence

TITLE = "Is it wrong anywhere, and what mends it?"
MAX_CARDS = 12


def fault_title(findings: Findings, faults: Faults, row: Any) -> str:
    if faults.search.source is not None:
        return str(row.change).removesuffix(".") + "."
    is_met = row.state in findings.ranks
    name = findings.situations.name(row.state) if is_met else f"State {row.state}"
    own, better = (faults.action_name(a) for a in (row.policy_action, row.better_action))
    return f"{name}: it takes {own}, where {better} is better."


def unsearched_sentence(findings: Findings) -> str:
    why = findings.results.why_no_faults or "The command debug does that."
    return f"No search for faults was run. {why}"


def faults_section(findings: Findings) -> Section:
    faults = findings.results.faults
    losses = findings.losses
    blocks: list[Block] = []
    if faults is None:
        blocks.append(Text(unsearched_sentence(findings)))
    else:
        blocks = _searched(findings, faults)
        losses = losses[~losses["state"].isin(faults.confirmed_rows["state"])]
    leads = findings.better_actions
    if leads:
        blocks += [Heading("Other actions that did better"), Bullets(leads)]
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
            state_cards(findings, findings.alike(losses.head(SUSPECT_CARDS))),
        ]
        blocks += [decisions_table(findings, losses[SUSPECT_CARDS:MAX_CARDS])] * (
            len(losses) > SUSPECT_CARDS
        )
    return Section("faults", TITLE, blocks)


def _searched(findings: Findings, faults: Faults) -> list[Block]:
    cards = [
        _card(findings, faults, *numbered)
        for numbered in enumerate(faults.confirmed_rows[:MAX_CARDS].itertuples(), 1)
    ]
    outcome = mended_sentence(faults) if cards else "No fault was confirmed."
    test = "the policy gains from the edit on new episodes, each played with it and without"
    if faults.search.is_from_log:
        test = "its action did better in logged episodes that played no part in finding it"
    return [
        Text(
            "A fault is where an edit makes the policy better. "
            f"It is confirmed only if {test}. {outcome}"
        ),
        Cards(cards, findings.has_rules),
        *[faults_table(faults)] * bool(faults.to_frame()["trade_off"].any()),
        # The report has its own figure for the policy's return.
        Bullets([note for note in faults.notes if not note.startswith(OUTCOME_OPENINGS)]),
    ]


def _card(findings: Findings, faults: Faults, place: int, row: Any) -> Card:
    rank = findings.ranks.get(row.state) if faults.search.source is None else None
    which = "other episodes of the log" if faults.search.is_from_log else "new episodes"
    evidence = [f"Tested on {row.episodes:,} {which}."]
    if pd.notna(row.episode_seed):
        evidence.append(f"The episode with reset seed {row.episode_seed} shows it.")
    losses = findings.losses.set_index("state")["effect"]
    if rank and row.state in losses:
        evidence.append(
            f"The log shows it too, as an effect of {number(losses[row.state])} "
            f"{effect_unit(findings)}. That figure leaves out all other episodes, and compares the "
            f"policy with {findings.situations.default}."
        )
    return Card(
        rank,
        row.state,
        fault_title(findings, faults, row),
        " ".join(evidence),
        f"Confirmed fault: {gain_words(faults, row)}",
        "loss",
        findings.situations.picture(row.state, f"fault-{place}") if rank else None,
    )
