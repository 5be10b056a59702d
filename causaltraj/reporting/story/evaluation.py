"""How good is the policy, how does it fail, and is it worse than its baseline?"""

import math
from typing import Any

from causaltraj.core.text import interval, number, percent, signed
from causaltraj.reporting.story.blocks import Bullets, Section, Text
from causaltraj.reporting.tables import Table
from causaltraj.stats.performance import estimate_text, rate_text
from causaltraj.verbs.evaluate.evaluation import FAILED, POLICY, RETURN, Evaluation

TITLE = "How good is it, and how does it fail?"


def evaluation_sections(evaluation: Evaluation) -> list[Section]:
    """All but the first note, which heads the page."""
    details = evaluation.details
    sections = [
        Section("findings", details.env or "Findings", [Bullets(evaluation.notes[1:])]),
        Section("endings", "Returns and endings", [measures_table(evaluation)]),
    ]
    if details.lost_episodes:
        sections.append(
            Section(
                "seeds", "The seeds that lost most, or newly failed", [_seeds_table(evaluation)]
            )
        )
    if details.losses:
        sections.append(Section("losses", "Where the two act differently", _losses(evaluation)))
    return sections


def failures_section(evaluation: Evaluation | None) -> Section | None:
    if evaluation is None:
        return None
    return Section("failures", TITLE, [Bullets(evaluation.notes), measures_table(evaluation)])


def measures_table(evaluation: Evaluation) -> Table:
    table = evaluation.to_frame().dropna(subset="value")
    sides = list(dict.fromkeys(table["policy"]))
    cells = {(row.policy, row.measure): _cell(row) for row in table.itertuples()}
    rows = [
        [
            {RETURN: "Mean return", FAILED: "Failure rate"}.get(measure, f"Ending: {measure}"),
            *(cells.get((side, measure), "") for side in sides),
            ", ".join(map(str, evaluation.details.example_seeds.get(measure, ()))),
        ]
        for measure in dict.fromkeys(table["measure"])
    ]
    seeds = "Seeds that show it" if sides == [POLICY] else "The policy's seeds"
    return Table(["", *map(str.capitalize, sides), seeds], rows)


def _cell(row: Any) -> str:
    text = estimate_text if row.measure == RETURN else rate_text
    return text(row.value, row.ci_low, row.ci_high)


def _seeds_table(evaluation: Evaluation) -> Table:
    rows = [
        [
            str(lost.seed),
            lost.policy_ending,
            lost.baseline_ending,
            number(lost.policy_return),
            number(lost.baseline_return),
            signed(lost.policy_return - lost.baseline_return),
        ]
        for lost in evaluation.details.lost_episodes
    ]
    header = ["Seed", "Policy's ending", "Baseline's", "Policy's return", "Baseline's", "Change"]
    return Table(header, rows, 3)


def _losses(evaluation: Evaluation) -> list[Any]:
    is_rate = evaluation.details.loss_measure == FAILED
    unit = 100 if is_rate else 1
    rows = [
        [
            loss.words,
            loss.change,
            "clear" if loss.clear else "not proven",
            number(unit * loss.cost),
            interval(unit * loss.ci_low, unit * loss.ci_high),
            percent(loss.met),
        ]
        for loss in evaluation.details.losses
        if math.isfinite(loss.cost)
    ]
    meaning = "points of failure rate" if is_rate else "return"
    return [
        Text(
            f"A cost is in {meaning}, for an episode that meets the situation. It is clear if it "
            "stands out even when all situations are tested."
        ),
        Table(["Situation", "The policy", "Verdict", "Cost", "Range", "Episodes"], rows, 3),
    ]
