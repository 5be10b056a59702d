"""An `Evaluation` as tables, plots and a page."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from causaltraj.core.calls import command
from causaltraj.core.provenance import FINDINGS, METHOD, WHY
from causaltraj.core.text import number, percent, short, signed
from causaltraj.logs.settings import SYSTEM_OPTIONS
from causaltraj.pages.blocks import (
    Block,
    Bullets,
    Commands,
    Heading,
    Page,
    Pictures,
    Section,
    Table,
    Text,
    bullets_under,
)
from causaltraj.pages.figures import (
    BLUE,
    GREEN,
    GREY,
    INK,
    MAX_BARS,
    ORANGE,
    PAGE_WIDTH,
    PURPLE,
    SKY,
    VERMILION,
    chart,
    intervals_figure,
    literal_legend,
    new_figure,
    tidy,
)
from causaltraj.pages.films import film_blocks
from causaltraj.stats.performance import estimate_text, rate_text
from causaltraj.verbs.evaluate.sample import DIFFERENCE, FAILED, POLICY, RETURN

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from causaltraj.verbs.evaluate.evaluation import Details, Evaluation

TITLE = "How good is it, and how does it fail?"
SEED_KEY = "Each command replays its episode, and looks for where it could have gone better."


def printed(evaluation: Evaluation) -> list[Block]:
    details = evaluation.details
    findings, why, asides = map(evaluation._notes_on, (FINDINGS, WHY, METHOD))
    blocks: list[Block] = [Text(evaluation._answer), Bullets(findings)]
    blocks += bullets_under(_why_title(details), why)
    blocks += [Heading("Returns and endings"), _measures_table(evaluation, has_seeds=True)]
    if details.lost_episodes:
        blocks += [Heading("The seeds that lost most, or newly failed"), _seeds_table(evaluation)]
    if details.losses:
        blocks += [Heading("Where the two act differently"), *_losses(details)]
    if details.examples and (line := episode_command(evaluation, details.examples[0].seed)):
        blocks.append(Text(f"To look at an episode by its seed: {line}"))
    return [*blocks, *bullets_under("How this was measured", asides)]


def page(evaluation: Evaluation) -> Page:
    details = evaluation.details
    findings, why, asides = map(evaluation._notes_on, (FINDINGS, WHY, METHOD))
    sections = [
        Section("findings", "How sure" if details.verdict else "Findings", [Bullets(findings)]),
        Section("why", _why_title(details), [Bullets(why), *_losses(details)]),
        Section("endings", "Returns and endings", [*_spread(details), _measures_table(evaluation)]),
        Section("episodes", "Episodes to look at", _examples(evaluation)),
        Section("notes", "How this was measured", [Bullets(asides, True)]),
    ]
    return Page(evaluation._answer, sections)


def failures_section(evaluation: Evaluation) -> Section:
    findings, why, asides = map(evaluation._notes_on, (FINDINGS, WHY, METHOD))
    notes = Bullets([*evaluation.notes[:1], *findings, *why])
    table = _measures_table(evaluation, has_seeds=True)
    return Section(
        "failures", TITLE, [notes, *_spread(evaluation.details), table, Bullets(asides, True)]
    )


def plot(evaluation: Evaluation) -> Figure:
    table = evaluation.to_frame()
    rates = table[(table["policy"] != DIFFERENCE) & (table["measure"] != RETURN)]
    rates = rates.dropna(subset="value").sort_values("measure", kind="stable")
    named = rates.assign(name=rates["measure"] + ", " + rates["policy"])
    return intervals_figure(named.head(2 * MAX_BARS), "name", "value", "Share of episodes")


def _why_title(details: Details) -> str:
    return "Why they differ" if details.verdict else "What goes with its failures"


def episode_command(evaluation: Evaluation, seed: int) -> str:
    """With every option that the episode depends on. Empty if those are not known."""
    if (call := evaluation.provenance.call) is None:
        return ""
    options = {
        n: v for n, v in call.options.items() if n in ("env", "policy", "seed", *SYSTEM_OPTIONS)
    }
    return command("explain", options | {"episode_seed": seed, "out": f"episode-{seed}.html"})


def _examples(evaluation: Evaluation) -> list[Block]:
    blocks: list[Block] = []
    for example in evaluation.details.examples:
        blocks.append(Text(f"{example.words} (seed {example.seed})."))
        if example.has_film and evaluation._film:
            blocks += film_blocks(
                f"episode-{example.seed}", evaluation._film(example.seed).frames, ""
            )
        if line := episode_command(evaluation, example.seed):
            blocks.append(Commands([line]))
    return [Text(SEED_KEY, True), *blocks] * bool(blocks)


def _spread(details: Details) -> list[Block]:
    picture = chart("returns", "The spread of the returns, by ending", _spread_figure, details)
    return [Pictures([picture])] * bool(details.histogram.edges)


def _spread_figure(details: Details) -> Figure:
    edges, sides = np.array(details.histogram.edges), details.histogram.counts
    figure = new_figure(PAGE_WIDTH, 1.3 + 1.6 * len(sides))
    panels = figure.subplots(len(sides), sharex=True, sharey=True, squeeze=False)[:, 0]
    warm, cool = [VERMILION, ORANGE, PURPLE], [BLUE, GREEN, SKY, INK]
    labels = list(dict.fromkeys(label for own in sides.values() for label in own))
    colours = {}
    for label in labels:
        own = warm if label in details.histogram.failures else cool
        colours[label] = (own or warm or cool or [GREY]).pop(0)
    bars = {}
    for axes, (side, counts) in zip(panels, sides.items(), strict=True):
        below = np.zeros(len(edges) - 1)
        for label, heights in counts.items():
            bars[label] = axes.bar(
                edges[:-1], heights, np.diff(edges), below, align="edge", color=colours[label]
            )
            below += heights
        axes.set_ylabel("Episodes")
        axes.set_title(f"The {side}" * (len(sides) > 1), fontsize=10, loc="left")
        tidy(axes)
    panels[-1].set_xlabel("Return")
    literal_legend(figure, bars.values(), [short(n, 18) for n in bars], loc="outside lower center")
    return figure


def _measures_table(evaluation: Evaluation, has_seeds: bool = False) -> Table:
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
    header = ["", *map(str.capitalize, sides), seeds]
    end = None if has_seeds and any(row[-1] for row in rows) else -1
    return Table(header[:end], [row[:end] for row in rows])


def _cell(row: Any) -> str:
    if row.policy == DIFFERENCE and row.measure != RETURN:
        return f"{estimate_text(100 * row.value, 100 * row.ci_low, 100 * row.ci_high)} points"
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


def _losses(details: Details) -> list[Block]:
    is_rate = details.loss_measure == FAILED
    unit = 100 if is_rate else 1
    rows = [
        [
            loss.words,
            loss.change,
            "clear" if loss.clear else "not proven",
            estimate_text(unit * loss.cost, unit * loss.ci_low, unit * loss.ci_high),
            percent(loss.met),
        ]
        for loss in details.losses
        if math.isfinite(loss.cost)
    ]
    meaning = "points of failure rate" if is_rate else "return"
    noun = "Gain" if details.traces_gain else "Cost"
    return (
        []
        if not rows
        else [
            Text(
                f"A {noun.lower()} is in {meaning}, for an episode that meets the situation. It is "
                "clear if it stands out even when all situations are tested."
            ),
            Table(["Situation", "Where they differ", "Verdict", noun, "Met in"], rows, 3),
        ]
    )
