"""In which situations must the policy act?"""

import json
import math
from functools import partial
from typing import Any

import pandas as pd

from causaltraj.core.errors import InputError
from causaltraj.core.text import counted, number, percent, told_apart
from causaltraj.reporting.drawing.figures import AXES, curve_figure
from causaltraj.reporting.drawing.maps import episode_figure
from causaltraj.reporting.drawing.style import png
from causaltraj.reporting.findings import Findings
from causaltraj.reporting.story.blocks import (
    Bullets,
    Picture,
    Pictures,
    Section,
    Text,
)
from causaltraj.reporting.story.methods import sbfl_notes
from causaltraj.stats.performance import Performance, change_text, failing_words
from causaltraj.verbs.prune.curves import Curves, raised_return, whole_and_pruned


def raised_sentence(curves: Curves, own: Performance | None = None) -> str:
    if (raised := raised_return(curves.to_frame())) is None:
        return ""
    is_comparable = own is not None and own.mean_return < raised.pruned
    before = own.mean_return if own and is_comparable else raised.original
    returns = told_apart(before, raised.pruned)
    return (
        f"Pruning raises the return, from {returns[0]} to {returns[1]}, with the policy kept in "
        f"only {percent(raised.states_fraction)} of the situations ({raised.method}). So in some "
        "of the others it does worse than the default action."
    )


def pruning_section(findings: Findings) -> Section | None:
    if findings.curves is None:
        return None
    table = findings.curves.to_frame()
    default = findings.situations.default
    floor = number(findings.default_return)
    n_runs = table["run"].nunique()
    count = ""
    if "returns" in table:
        count = f"{len(table['returns'].iloc[0]):,} "
    bands = (
        f"Lines are means of {n_runs} runs, and bands one standard error."
        if n_runs > 1
        else "Bands are confidence intervals."
    )
    blocks: list[Any] = [
        Text(
            f"To prune is to keep the policy in the top of a ranking, with {default} everywhere "
            f"else. It is tried on {count}new episodes, which the ranking never saw. The curves "
            f"show how much of the policy's lead it keeps: 0% is the mean return with {default} "
            f"alone ({floor}), and 100% is the whole policy's."
        ),
        Text(" ".join(_pruning_sentences(findings, findings.curves))),
        Pictures(
            [
                Picture(s, f"Reward against: {t}", partial(_curve_png, table, s))
                for s, t in AXES.items()
                if s == "steps_fraction" or not findings.has_rules
            ],
            f"A line for each ranking method: the higher and further left, the better. {bands}",
        ),
    ]
    if example := _example(table):
        blocks.append(example)
    notes = [note for note in findings.curves.notes if note not in sbfl_notes(findings)]
    if raised := raised_sentence(findings.curves, findings.own):
        blocks.insert(2, Text(raised))
    return Section("pruning", "In which situations must it act?", [*blocks, Bullets(notes, True)])


def _curve_png(table: pd.DataFrame, share: str) -> bytes:
    return png(curve_figure(table, share))


def pruning_sentence(findings: Findings, curves: Curves) -> str:
    return _pruning_sentences(findings, curves)[0]


def _pruning_sentences(findings: Findings, curves: Curves) -> list[str]:
    """Of the first run of the report's own method. The first sentence is the answer."""
    table = curves.to_frame()
    default = findings.situations.default
    if table["recovered"].isna().all():
        return [f"The policy has no clear lead over {default}, so there is nothing to prune."]
    method = findings.results.ranking.method
    if not (is_own := method in set(table["method"])):
        method = table["method"].iloc[0]
    curve = table[table["method"] == method]
    curve = curve[curve["run"] == curve["run"].iloc[0]]
    reached = curve[curve["recovered"] >= 0.9].sort_values("states_fraction")
    if reached.empty:
        return [
            f"Pruned policies keep at most {percent(curve['recovered'].max())} of its lead over "
            f"{default}.",
            "New episodes meet situations that the log never did.",
        ]
    point = reached.iloc[0]
    if point["states_fraction"] == 1:
        return [f"With any situation left out, it keeps under 90% of its lead over {default}."]
    total = len(findings.states)
    kept = round(point["states_fraction"] * total)
    whole, pruned = whole_and_pruned(curve)
    where = (
        f"If the policy acts only in the top {kept:,} of {counted(total, 'situation')}"
        f"{'' if is_own else f' by {method}'}, which are {percent(point['steps_fraction'])} of its "
        f"steps, with {default} in the rest"
    )
    if not math.isfinite(pruned.mean_return):
        return [f"{where}, it keeps 90% of its lead."]
    sentences = [
        f"{where}, it returns {pruned.mean_text}{failing_words(pruned)}.",
        "That is the smallest measured share that keeps 90% of the lead: "
        f"{change_text(findings.own or whole, pruned)}.",
    ]
    if kept > len(findings.gains) > 0:
        sentences.append(
            f"It takes more than the {len(findings.gains):,} with a clear gain, since small and "
            "rare effects add up."
        )
    return sentences


def _example(curves: pd.DataFrame) -> Pictures | None:
    if "example" not in curves or not curves["example"].fillna("").any():
        return None
    row = curves[curves["example"].fillna("") != ""].iloc[0]
    try:
        example = json.loads(row["example"])
        figures = {name: episode_figure(name, example[name]) for name in ("original", "pruned")}
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise InputError(f"The curves' column 'example' is damaged ({error}). Clear it.") from error
    return Pictures(
        [
            Picture(f"episodes-{n}", f"An episode of the {n} policy", partial(png, f))
            for n, f in figures.items()
        ],
        "A typical episode, by the whole policy and with the top "
        f"{percent(row['states_fraction'])} of the situations kept ({row['method']}). Over all "
        f"episodes, that pruned policy returns {number(row.get('mean_return'))} and acts in "
        f"{percent(row['steps_fraction'])} of the steps.",
    )
