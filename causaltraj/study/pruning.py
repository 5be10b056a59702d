"""In which situations must the policy act?"""

import math

import pandas as pd

from causaltraj.core.text import counted, listed, number, percent
from causaltraj.pages.blocks import Block, Bullets, Pictures, Section, Text
from causaltraj.pages.figures import chart
from causaltraj.stats.performance import change_text, failing_words
from causaltraj.stats.recovery import NO_BETTER
from causaltraj.study.findings import Findings
from causaltraj.verbs.prune.curves import Curves
from causaltraj.verbs.prune.summaries import whole_and_pruned
from causaltraj.verbs.prune.view import (
    AXES,
    curve_figure,
    dip_sentences,
    example_pictures,
    raised_sentence,
    steps_sentences,
)


def pruning_section(findings: Findings) -> Section | None:
    if findings.curves is None:
        return None
    table = findings.curves.to_frame()
    default = findings.situations.default
    floor = number(findings.default_return)
    n_runs = table["run"].nunique()
    count = f"{len(table['returns'].iloc[0]):,} " if "returns" in table else ""
    bands = (
        f"Lines are means of {n_runs} runs, and bands one standard error."
        if n_runs > 1
        else "Dots were measured, and lines only join them. Bands are confidence intervals."
    )
    blocks: list[Block] = [
        Text(
            f"To prune is to keep the policy in the top of a ranking, with {default} everywhere "
            f"else. It is tried on {count}new episodes, which the ranking never saw. The curves "
            f"show how much of the policy's lead it keeps: 0% is the mean return with {default} "
            f"alone ({floor}), and 100% is the whole policy's."
        ),
        Text(" ".join(pruning_sentences(findings, findings.curves))),
        Pictures(
            [
                chart(s, f"Reward against: {t}", curve_figure, table, s)
                for s, t in AXES.items()
                if s == "steps_fraction" or not findings.has_rules
            ],
            f"A line for each ranking method: the higher and further left, the better. {bands}",
        ),
    ]
    if example := example_pictures(table):
        blocks.append(example)
    notes = [note for note in findings.curves.notes if note not in findings.sbfl_notes]
    if table["recovered"].isna().all() and _has_lead(findings):  # They would deny that lead.
        notes = [note for note in notes if not note.startswith(NO_BETTER.partition("{")[0])]
    if raised := raised_sentence(findings.curves, findings.own):
        blocks.insert(2, Text(raised))
    return Section("pruning", "In which situations must it act?", [*blocks, Bullets(notes, True)])


def _has_lead(findings: Findings) -> bool:
    return findings.own is not None and findings.own.return_low > findings.default_return


def _own_curve(findings: Findings, curves: Curves) -> pd.DataFrame:
    """The first run of the report's own method, or else of the first."""
    table = curves.to_frame()
    is_own = table["method"] == findings.results.ranking.method
    curve = table[is_own if is_own.any() else table["method"] == table["method"].iloc[0]]
    return curve[curve["run"] == curve["run"].iloc[0]].sort_values("states_fraction")


def kept_states(findings: Findings) -> set[str] | None:
    """By the pruned policy that the report tells of, if that follows its own ranking."""
    if findings.curves is None:
        return None
    curve = _own_curve(findings, findings.curves)
    is_own = curve["method"].iloc[0] == findings.results.ranking.method
    for share in curve["states_fraction"][curve["recovered"] >= 0.9][: int(is_own)]:
        return set(findings.results.ranking.states[: round(share * len(findings.states))])
    return None


def pruning_sentences(findings: Findings, curves: Curves) -> list[str]:
    """Of the first run of the report's own method. The first sentence is the answer."""
    table = curves.to_frame()
    default = findings.situations.default
    if table["recovered"].isna().all() and _has_lead(findings):
        return [
            "The pruning had too few episodes to measure the policy's lead. Raise --eval-episodes."
        ]
    if table["recovered"].isna().all():
        return [f"The policy has no clear lead over {default}, so there is nothing to prune."]
    curve = _own_curve(findings, curves)
    method = curve["method"].iloc[0]
    is_own = method == findings.results.ranking.method
    reached = curve[curve["recovered"] >= 0.9]
    if reached.empty:
        return [
            f"Pruned policies keep at most {percent(curve['recovered'].max())} of its lead over "
            f"{default}.",
            "New episodes meet situations that the log never did.",
        ]
    point = reached.iloc[0]
    if point["states_fraction"] == 1:
        return [
            f"Pruned by the {method} ranking, no policy that was tried keeps 90% of its lead over "
            f"{default}."
        ]
    total = len(findings.states)
    kept = round(point["states_fraction"] * total)
    whole, pruned = whole_and_pruned(curve)
    where = (
        f"If the policy acts only in the {kept:,} of {counted(total, 'situation')} that "
        f"{'a ranking' if is_own else method} puts first, with {default} in the rest"
    )
    gate = findings.results.gate  # A page has one figure for the length of the policy's episodes.
    steps = steps_sentences(
        gate.chosen.steps_before
        if gate and gate.chosen.before.episodes
        else point.get("original_steps", math.nan),
        point.get("policy_steps", math.nan),
        point["steps_fraction"],
    )
    steps = steps or [f"It then takes {percent(point['steps_fraction'])} of those episodes' steps."]
    if not math.isfinite(pruned.mean_return):
        return [f"{where}, it keeps 90% of its lead. {steps[0]}"]
    sentences = [
        f"{where}, it returns {pruned.mean_text}{failing_words(pruned)}. {steps[0]}",
        "That is the smallest measured share that keeps 90% of the lead: "
        f"{change_text(findings.own or whole, pruned)}.",
    ]
    if kept > len(findings.gains) > 0:
        sentences.append(
            f"It takes more than the {len(findings.gains):,} with a clear gain, since others "
            "that are idle alone can matter together."
        )
    if findings.has_rules and (states := kept_states(findings)):
        dropped = [f"#{rank}" for key, rank in findings.ranks.items() if key not in states]
        sentences.append(f"It drops {listed(dropped)}.")
    return [*sentences, *dip_sentences(curve)]
