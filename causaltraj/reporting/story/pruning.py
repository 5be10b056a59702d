"""How much of the policy can go, and which ranking finds that best?"""

import json
import math
from functools import partial
from typing import Any

import pandas as pd

from causaltraj.core.errors import InputError
from causaltraj.core.text import number, percent, told_apart
from causaltraj.deploy.stored_gate import GATE, RANDOM
from causaltraj.effects.result import DISCOVERY_LEVEL
from causaltraj.ranking.baselines import passing
from causaltraj.ranking.catalogue import METHODS, SBFL_METHODS
from causaltraj.reporting.drawing.figures import AXES, curve_figure, gate_figure
from causaltraj.reporting.drawing.maps import episode_figure
from causaltraj.reporting.drawing.style import png
from causaltraj.reporting.findings import Findings
from causaltraj.reporting.story.blocks import (
    Answer,
    Bullets,
    Heading,
    Picture,
    Pictures,
    Section,
    Text,
)
from causaltraj.reporting.tables import (
    curves_table,
    gate_table,
    judged_areas,
    method_areas,
    methods_table,
    pair_test,
)
from causaltraj.stats.performance import Performance, change_text
from causaltraj.verbs.compare.comparison import Comparison
from causaltraj.verbs.prune.curves import AREAS, Curves, raised_return, whole_and_pruned
from causaltraj.verbs.regularize.gate import Gate

METHOD_WORDS = (
    "elimination, shrunk, impact, effect and shapley use the measured effects, and need uses the "
    "gate's need for the policy per step. frequency puts the "
    "commonest situations first, and random is the floor. ochiai, tarantula, zoltar and wong2 "
    "are fault-localization scores (SBFL), which count passed and failed episodes."
)
AREA_WORDS = {"area": "situations", "steps_area": "steps"}


def raised_headline(curves: Curves, own: Performance | None = None) -> str:
    if (raised := raised_return(curves.to_frame())) is None:
        return ""
    before, after = told_apart(own.mean_return if own else raised.original, raised.pruned)
    return (
        f"Pruning raises the return, from {before} to {after}, with the policy kept in only "
        f"{percent(raised.states_fraction)} of the situations ({raised.method}). So in some of the "
        "others it does worse than the default action."
    )


def pruning_section(findings: Findings) -> Section | None:
    if findings.curves is None:
        return None
    table = findings.curves.to_frame()
    default = findings.situations.default
    floor = number(table["default_return"].mean() if "default_return" in table else None)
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
            f"else. It is tried on {count}new episodes, which the ranking never saw. The reward "
            f"that it keeps is a share of the policy's lead: 0% is the mean return with {default} "
            f"alone ({floor}), and 100% is the whole policy's."
        ),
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
    headline = raised_headline(findings.curves, findings.own)
    return Section(
        "pruning",
        "How much can go?",
        [*blocks, Bullets(notes, True)],
        _answer(findings, findings.curves),
        headline,
    )


def _curve_png(table: pd.DataFrame, share: str) -> bytes:
    return png(curve_figure(table, share))


def _answer(findings: Findings, curves: Curves) -> Answer:
    table = curves.to_frame()
    summary = curves.summary()
    if table["recovered"].isna().all():
        return Answer(
            "No reward to recover",
            f"The policy has no clear lead over {findings.situations.default} alone, which return "
            f"{number(table['default_return'].mean())}.",
            is_alert=True,
        )
    method = findings.results.ranking.method
    is_own = method in set(summary["method"])
    own = summary[summary["method"] == (method if is_own else summary["method"].iloc[0])]
    states, steps = (own[f"{kind}_for_90"].mean(skipna=False) for kind in ("states", "steps"))
    if math.isnan(states):
        most = percent(table["recovered"][table["method"] == own["method"].iloc[0]].max())
        detail = (
            f"Pruned policies keep at most {most}. New episodes meet situations that the log "
            "never did."
        )
        return Answer("90% of the reward is out of reach", detail)
    n_states = len(findings.states)
    n_clear = len(findings.gains)
    if states == 1:
        return Answer("Nothing", "With any situation left out, under 90% of the reward remains.")
    kept = round(states * n_states)
    by = "" if is_own else f" by {own['method'].iloc[0]}"
    detail = (
        f"Keep the policy in the top {kept:,} of {n_states:,}{by}, with "
        f"{findings.situations.default} elsewhere, and 90% of its lead over those remains. It then "
        f"acts in {percent(steps)} of the steps."
    )
    curve = table[(table["method"] == own["method"].iloc[0]) & (table["run"] == own["run"].iloc[0])]
    whole, pruned = whole_and_pruned(curve)
    if math.isfinite(pruned.mean_return):
        detail += f" {_capitalized(change_text(findings.own or whole, pruned))}."
    if kept > n_clear > 0:
        detail += (
            f" That is more than the {n_clear:,} with a clear gain, since small and rare effects "
            "add up."
        )
    if findings.has_rules:
        return Answer(f"{percent(1 - steps)} of the steps", detail)
    return Answer(f"{percent(1 - states)} of the situations", detail)


def _capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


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


def sbfl_notes(findings: Findings) -> set[str]:
    """The rankings' own notes on their threshold, which the report puts in a sentence instead."""
    results = findings.results
    asked = {r.provenance.options.get("pass_threshold") for r in (results.ranking, *results.curves)}
    return {passing(findings.log, threshold)[2] for threshold in asked}


def _introduced(method: str) -> str:
    if method in (*SBFL_METHODS, "frequency", "random"):
        return f"the baseline {method}"
    return f"the causal ranking {method}" if method.partition(":")[0] in METHODS else method


def method_verdicts(comparison: Comparison) -> list[str]:
    """For each curve: the best method, and whether its lead over the next is real."""
    verdicts = []
    for summary in judged_areas(comparison):
        words = AREA_WORDS[summary]
        areas = method_areas(comparison, summary)
        if len(areas) < 2:
            continue
        (best, second) = areas.index[:2]
        pair = pair_test(comparison, summary, *areas.index[:2])
        first, next_best = told_apart(*areas["mean"][:2])
        if pair is None:
            lead = f"It shares too few runs with {second} for a test."
        elif pair["difference"] == 0:
            lead = f"It ties with {second}."
        elif pair["p_holm"] < DISCOVERY_LEVEL:
            lead = f"Its lead over {second} is real (a score of {first} against {next_best})."
        else:
            lead = (
                f"Its lead over {second} could be chance (a score of {first} against {next_best})."
            )
        verdicts.append(f"To keep few {words}, the top score goes to {_introduced(best)}. {lead}")
    return verdicts


def methods_section(findings: Findings) -> Section | None:
    curves = findings.curves
    comparison = findings.comparison
    if curves is None or comparison is None:
        return None
    verdicts = method_verdicts(comparison)
    methods = set(curves.to_frame()["method"])
    areas = (
        "A method's score is its area: the mean height of its curve. 1 would mean the whole "
        "reward with hardly any policy."
    )
    if (curves.summary()[list(AREAS)] > 1).any(axis=None):
        areas += " An area above 1 means that pruned policies returned more than the whole one."
    blocks: list[Any] = [
        Text(" ".join([*verdicts, areas])),
        Text(METHOD_WORDS, True),
        curves_table(curves),
    ]
    if verdicts:
        for summary in judged_areas(comparison):
            words = AREA_WORDS[summary]
            blocks += [
                Heading(f"The best against the others, by share of {words}"),
                methods_table(comparison, summary),
            ]
    notes = [
        "A lead is called real if a paired t-test gives p below 0.05, after Holm's correction for "
        "testing every pair of methods. The tables give that as Holm p.",
        *comparison.notes,
    ]
    if methods & set(SBFL_METHODS):
        threshold, passed, _ = passing(
            findings.log, curves.provenance.options.get("pass_threshold")
        )
        notes.append(
            f"SBFL counts an episode as passed from a return of {number(threshold)} up, which "
            f"{percent(passed.mean())} reach."
        )
    blocks.insert(3, Bullets(notes, True))
    if not verdicts:
        return Section("methods", "Which ranking is best?", blocks)
    tops = {
        summary: method_areas(comparison, summary).index[:2] for summary in judged_areas(comparison)
    }
    tests = [pair_test(comparison, summary, *top) for summary, top in tops.items()]
    best = {top[0] for top in tops.values()}
    short = best.pop() if len(best) == 1 else "It depends on what you count"
    if not any(test and test["p_holm"] < DISCOVERY_LEVEL for test in tests):
        short = "No clear winner"
    own = findings.results.ranking.method
    scope = (
        "It is the one that orders this report."
        if short == own
        else f"This report is ordered by {own}."
    )
    return Section("methods", "Which ranking is best?", blocks, Answer(short, scope, verdicts))


def regularized_sentences(gate: Gate, own: Performance | None = None) -> list[str]:
    chosen = gate.chosen
    if not chosen.after.episodes:
        return []
    default = gate.to_frame().query("setting == 0")["mean_return"].iloc[0]
    return [
        f"The 90% is of the policy's lead over the default, which alone returns {number(default)}.",
        "RegularizedPolicy(recovered=0.9) errs on the safe side, and lets the policy act in "
        f"{percent(chosen.steps_fraction)} of the steps. On {chosen.after.episodes:,} new "
        f"episodes, {change_text(own or chosen.before, chosen.after)}.",
    ]


def gate_section(gate: Gate | None, own: Performance | None) -> Section | None:
    if gate is None:
        return None
    shares = gate.summary().set_index("method")["steps_for_90"]
    blocks = [
        Text(
            "A gate is a small model, learned from earlier episodes, that decides at each step "
            "whether the policy acts. These curves are from new episodes. An agent that stalls "
            "has a low share of steps for nothing, so the policy's steps are counted too."
        ),
        Pictures(
            [
                Picture(name, f"The gate's reward against {share}", partial(_gate_png, gate, share))
                for name, share in (("gate", "steps_fraction"), ("gate-steps", "policy_steps"))
            ]
        ),
        gate_table(gate),
        *map(Text, regularized_sentences(gate, own)),
        Bullets(gate.notes, True),
    ]
    answer = None
    if math.isfinite(shares[GATE]):
        detail = (
            "That keeps 90% of its lead, if a learned gate picks the moments. Moments picked at "
            f"random take {percent(shares.get(RANDOM, math.nan))}."
        )
        answer = Answer(
            f"{percent(shares[GATE])} of the steps", detail, gate.notes, bool(gate.notes)
        )
    return Section("gate", "How often must the policy act?", blocks, answer)


def _gate_png(gate: Gate, share: str) -> bytes:
    return png(gate_figure(gate.to_frame(), [share]))
