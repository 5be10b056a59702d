"""A report's sections in their order, under its opening, and its pages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from causaltraj.core.text import counted, percent, told_apart
from causaltraj.logs.designs import FORKING, SAMPLED
from causaltraj.pages.blocks import Block, Bullets, Heading, Section, Text
from causaltraj.pages.figures import data_url, frame_file
from causaltraj.pages.glossary import glossary
from causaltraj.pages.maps import CELLS
from causaltraj.pages.render import write_page
from causaltraj.study.decisions import VERDICTS, decisions_section, evidence_of, tone_of
from causaltraj.study.faults import faults_section
from causaltraj.study.findings import Findings
from causaltraj.study.opening import Answer, answers_of
from causaltraj.study.pruning import kept_states, pruning_section
from causaltraj.study.trust import method_section, trust_section
from causaltraj.verbs.compare.view import changes_section, methods_section
from causaltraj.verbs.debug.view import gain_words
from causaltraj.verbs.evaluate.view import failures_section
from causaltraj.verbs.interact.interactions import Interactions
from causaltraj.verbs.interact.view import MAX_PAIRS, pairs_section
from causaltraj.verbs.regularize.view import gate_section
from causaltraj.verbs.simplify.view import program_section

THUMBNAIL_SIDE = 240
MAX_PICTURE_BYTES = 1_500_000
FAULT = "confirmed fault"
BESIDE_CARDS = (
    "A card's effect is what is lost when that one situation is taken from the policy, while it "
    "acts in most others. So where two need each other, both cards are large, and count the same "
    "reward: do not add them up. Where two back each other up, each card understates what "
    "dropping both would cost."
)
BESIDE_PRUNING = (
    "That need not break the pair: it was measured with the policy overruled in many other "
    "situations, which leads into places that the pruned policy may seldom meet. To choose what "
    "to drop, go by the pruning, which played that very policy."
)
TEMPLATES = Path(__file__).with_name("templates")


@dataclass(frozen=True)
class Story:
    title: str
    experiment: str
    answers: Sequence[Answer]
    sections: Sequence[Section]


def story_of(findings: Findings) -> Story:
    results = findings.results
    system = findings.log.setup.system
    estimator = findings.states["estimator"].iloc[0]
    curves, tests, method = findings.curves, findings.comparison, results.ranking.method
    sections = [
        changes_section(results.changes, findings.label, estimator) if results.changes else None,
        failures_section(results.evaluation) if results.evaluation else None,
        decisions_section(findings),
        faults_section(findings),
        program_section(results.program, results.why_no_program, findings.own),
        gate_section(results.gate, findings.own, findings.default_return) if results.gate else None,
        pruning_section(findings),
        _pairs(findings, results.interactions) if results.interactions else None,
        trust_section(findings),
        methods_section(tests, curves, findings.log, method) if curves and tests else None,
    ]
    answers = answers_of(findings)
    last = method_section(findings)
    sections += [*glossary(answers, sections, last, "default action"), last]
    title = system.env if system else "Recorded episodes"
    return Story(title, _experiment(findings), answers, list(filter(None, sections)))


def _pairs(findings: Findings, interactions: Interactions) -> Section:
    """With what follows for one who also reads the cards and the pruning."""
    section = pairs_section(interactions, findings.short_label)
    pairs = interactions.to_frame().query("kind != ''").head(MAX_PAIRS)
    if pairs.empty:
        return section
    lines = [BESIDE_CARDS]
    if (kept := kept_states(findings)) is not None:
        parted = (
            [findings.ranks[key] for key in sorted((row.state, row.other), key=kept.__contains__)]
            for row in pairs.itertuples()
            if row.kind == "complements" and (row.state in kept) != (row.other in kept)
        )
        lines += [
            f"The pruned policy drops #{a} and keeps #{b}. {BESIDE_PRUNING}" for a, b in parted
        ][:1]
    return section._replace(blocks=[*section.blocks[:2], *map(Text, lines), *section.blocks[2:]])


def _experiment(findings: Findings) -> str:
    log = findings.log
    default = findings.situations.default
    episodes = counted(log.n_episodes, "episode")
    system = log.setup.system
    policy = f"The policy {system.policy}" if system and system.policy else "The policy"
    if log.design in FORKING:
        return (
            f"{policy} played {episodes}. At some steps each was played again with {default} in "
            "its place, to see what its own decision was worth."
        )
    if log.design == SAMPLED:
        return (
            f"The log has {episodes} of a policy that samples its actions. Its own draws show "
            "what each decision is worth, against a uniformly random action."
        )
    rate = log.setup.experiment.design.mutation_rate
    share = percent(rate) if rate else "some"
    where = "the situations of each episode" if log.design == "state" else "its steps"
    return (
        f"{policy} played {episodes}. In {share} of {where}, picked by chance, it was overruled "
        f"with {default}, to see what its own decision was worth."
    )


def story_blocks(story: Story) -> list[Block]:
    """What a report's first screen says."""
    blocks: list[Block] = [Text(story.experiment)]
    for answer in story.answers:
        blocks += [Heading(answer.question), Text(f"{answer.lead} {answer.detail}".strip())]
        blocks.append(Bullets([" ".join(point).strip() for point in answer.points]))
        blocks.append(Bullets([f"Caveat: {caveat}" for caveat in answer.caveats]))
    return blocks


def write_pages(findings: Findings, *paths: Path) -> Story:
    """Each picture is drawn once, for all the pages."""
    story = story_of(findings)
    drawn = dict[str, bytes]()
    for path in paths:
        suffix = path.suffix.lower()
        write_page(
            path,
            TEMPLATES / f"report{suffix}",
            story=story,
            drawn=drawn,
            all_states=all_states(findings) if suffix == ".html" else None,
        )
    return story


def all_states(findings: Findings) -> dict[str, Any]:
    """A row has the table's cells, and then what opening it shows."""
    situations = findings.situations
    faults = findings.results.faults
    confirmed = [] if faults is None else list(faults.confirmed_rows.itertuples())
    is_by_state = faults is not None and faults.search.source is None
    mends = {
        fault.state: fault for fault in confirmed if is_by_state and fault.state in findings.ranks
    }
    rows = []
    room = MAX_PICTURE_BYTES
    for row in findings.states.itertuples():
        key = row.state
        picture: Any = situations.sketch(key)
        if picture is None and room > 0 and (image := situations.image(key)) is not None:
            picture = data_url(frame_file(image, THUMBNAIL_SIDE * (3 if findings.has_rules else 1)))
            room -= len(picture)
        verdict = VERDICTS[tone_of(row)] if row.status == "ok" else "no estimate"
        figures = (row.effect, row.ci_low, row.ci_high, row.q_value)
        rows.append(
            [
                row.rank,
                key,
                situations.actions.get(key, ""),
                FAULT if key in mends else verdict,
                *(float(f"{value:.8g}") if math.isfinite(value) else None for value in figures),
                row.n_policy,
                row.n_default,
                situations.name(key) if findings.has_rules else situations.words(key),
                f"{evidence_of(row, situations.default)} {situations.numbers(key)}".strip(),
                picture,
                situations.doing(key),
                _mend(faults, mends[key]) if key in mends else "",
                situations.exact(key),
                # With the digits that the cards have.
                told_apart(*figures[:3]),
            ]
        )
    for fault in confirmed:
        if mends.get(fault.state) is not fault:  # It is in no state of the log.
            named = [None, fault.state, "", FAULT]
            rows.append([*named, *[None] * 6, "", "", None, "", _mend(faults, fault), "", None])
    return {"rows": rows, "cells": CELLS}


def _mend(faults: Any, fault: Any) -> str:
    return f"{str(fault.change).removesuffix('.')}: {gain_words(faults, fault)}."
