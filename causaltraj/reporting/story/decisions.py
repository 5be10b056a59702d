"""Which decisions matter?"""

import math
from functools import partial
from typing import Any

import pandas as pd

from causaltraj.core.text import counted, interval, listed, number, percent, signed, told_apart
from causaltraj.effects.by_action import effects_by_action
from causaltraj.effects.result import DISCOVERY_LEVEL
from causaltraj.logs.designs import SAMPLED
from causaltraj.ranking.causal import NEED
from causaltraj.reporting.drawing.figures import effects_figure
from causaltraj.reporting.drawing.maps import effect_maps
from causaltraj.reporting.drawing.need_map import need_figure
from causaltraj.reporting.drawing.style import png
from causaltraj.reporting.findings import Findings
from causaltraj.reporting.story.blocks import (
    Answer,
    Card,
    Cards,
    Heading,
    Picture,
    Pictures,
    Section,
    Text,
)
from causaltraj.reporting.story.situations import Situations
from causaltraj.reporting.tables import Table
from causaltraj.states.rules import Rules
from causaltraj.states.vocabulary import Vocabulary

ANSWER_LINES = 3
FURTHER_ROWS = 12
CHART_ROWS = 20
SKETCH_KEY = (
    "In the pictures the blue mark is the agent, which faces where it points. Black cells with a "
    "cross are deadly, the star is the goal, grey cells are walls and pale ones are out of sight. "
    "D is a door, K a key, and a dot another object."
)
MAP_CAPTION = (
    "Effects over the commonest layouts, where at least 5 episodes each had the policy and the "
    "default. Blue is a gain, red a loss, and a dot marks a clear one. If the agent has a "
    "direction, each triangle of a cell stands for facing that side."
)
NEED_CAPTION = (
    "The two features that say most of the need for the policy. Darker cells need it more, and "
    "blank ones were seldom visited. Each outline holds the cells in which one rule is the "
    "commonest, since rules read other features too. The orange path starts at its dot, and is "
    "one of the episodes that taught the rules, with some random actions."
)
RULES_KEY = (
    "Each situation here is a kind of moment, and its effect counts all the steps that an "
    "episode spends there. The kinds were drawn up beforehand from a gate: a small model that "
    "scores how much a single step needs the policy. Where a card has several "
    "frames, they are examples from different episodes."
)
VERDICTS = {"gain": "clear gain", "loss": "clear loss", "unsure": "not proven"}


def tone_of(row: Any) -> str:
    return ("gain" if row.effect > 0 else "loss") if row.clear else "unsure"


def evidence_of(row: Any, default: str) -> str:
    """From a row of the findings' states."""
    if row.status != "ok":
        return f"It has no estimate ({row.status.replace('_', ' ')})."
    counts = f"({row.n_policy:,} and {row.n_default:,} episodes)"
    if math.isnan(row.mean_policy):
        return f"The return differs by {signed(row.effect)} from that with {default} here {counts}."
    own, other = told_apart(row.mean_policy, row.mean_default)
    return f"Return {own}, against {other} with {default} here {counts}."


def verdict_of(row: Any) -> str:
    if not math.isfinite(row.ci_low):
        return "Not proven"
    _, low, high = told_apart(row.effect, row.ci_low, row.ci_high)
    if row.clear:
        return _size_of(row) + f", likely {low} to {high}" * (low != high)
    if row.ci_low * row.ci_high > 0:
        if row.q_value < DISCOVERY_LEVEL:
            return "Not proven: a check behind this estimate failed"
        return "Not proven: among many situations, some look like this by luck"
    return f"Not proven: the effect could be {low} to {high}"


def state_cards(findings: Findings, states: pd.DataFrame) -> Cards:
    situations = findings.situations
    cards = [
        Card(
            row.rank,
            row.state,
            situations.decision(row.state),
            f"{evidence_of(row, situations.default)} {situations.numbers(row.state)}".strip(),
            verdict_of(row),
            tone_of(row),
            situations.picture(row.state, f"state-{row.rank}"),
        )
        for row in states.itertuples()
    ]
    return Cards(cards, findings.has_rules)


def decisions_table(findings: Findings, states: pd.DataFrame) -> Table:
    rows = [
        [
            f"#{row.rank} {findings.situations.decision(row.state)}",
            VERDICTS[tone_of(row)],
            number(row.effect),
            interval(row.ci_low, row.ci_high),
        ]
        for row in states.itertuples()
    ]
    return Table(["Decision", "Verdict", "Effect", "Likely range"], rows, 2)


def decisions_section(findings: Findings) -> Section:
    top = findings.top
    situations = findings.situations
    states = findings.states
    level = percent(states["level"].iloc[0])
    criterion = "the policy is hard to spare there, which also depends on how often it comes up"
    if findings.results.ranking.method == NEED:
        criterion = "each of its steps needs the policy much, however rare those are"
    blocks: list[Any] = [
        Text(
            "One ranking orders this whole report, and the numbers with # are its places. A "
            f"situation ranks high if {criterion}. Its effect is the return from that moment on "
            "with the policy's "
            f"decision, less that with {situations.default}. The likely range is a {level} "
            "confidence interval. An effect is clear if chance is an unlikely cause even when all "
            "situations are tested. One that is not proven may be real, but too small or too rare "
            "to show in these episodes."
        ),
        *_rules_key(findings),
        state_cards(findings, top),
    ]
    first = top["state"].iloc[0]
    if situations.image(first) is None and situations.sketch(first):
        blocks.append(Text(SKETCH_KEY, True))
    if len(further := findings.gains[findings.gains["rank"] > len(top)]):
        shown = (
            f"The first {FURTHER_ROWS} of {len(further):,}. The table of all situations has the "
            "rest."
        )
        blocks += [
            Heading("Clear gains further down"),
            decisions_table(findings, further[:FURTHER_ROWS]),
        ]
        blocks += [Text(shown, True)] * (len(further) > FURTHER_ROWS)
    chart = states.head(CHART_ROWS).assign(state=lambda table: "#" + table["rank"].astype(str))
    blocks += [
        Heading("The top effects side by side"),
        Pictures([Picture("effects", "The top effects", lambda: png(effects_figure(chart)))]),
    ]
    if maps := effect_maps(findings.log, states):
        pictures = [
            Picture(f"map{n or ''}", "Effects over a layout", partial(png, m))
            for n, m in enumerate(maps)
        ]
        blocks += [Heading("Effects on the map"), Pictures(pictures, MAP_CAPTION)]
    blocks += [*_need_map(findings), *_by_action(findings)]
    return Section("top", "Which decisions matter?", blocks, _answer(findings))


def _rules_key(findings: Findings) -> list[Text]:
    rules = findings.situations.abstraction
    if not isinstance(rules, Rules):
        return []
    return [Text(RULES_KEY if rules.has_gate else rules.summary())]


def _need_map(findings: Findings) -> list[Any]:
    fitted = getattr(findings.situations.abstraction, "fitted", None) or {}
    if not fitted.get("map"):
        return []
    vocabulary = Vocabulary.from_data(fitted["vocabulary"])
    draw = partial(need_figure, fitted["map"], vocabulary, findings.ranks)
    picture = Picture("need-map", "The need for the policy over two features", lambda: png(draw()))
    return [Heading("Where the policy is needed"), Pictures([picture], NEED_CAPTION)]


def _line(situations: Situations, row: Any) -> str:
    verdict = _size_of(row) if row.clear else "Not proven"
    return f"#{row.rank} {situations.decision(row.state)} {verdict}."


def _size_of(row: Any) -> str:
    effect = told_apart(row.effect, row.ci_low, row.ci_high)[0]
    return f"Clear {tone_of(row)}: {'+' * bool(row.effect > 0)}{effect}"


def _answer(findings: Findings) -> Answer:
    situations = findings.situations
    count = len(findings.gains)
    lines = [_line(situations, row) for row in findings.states.head(ANSWER_LINES).itertuples()]
    total = counted(len(findings.states), "situation")
    if (findings.states["status"] == "constant_outcome").any():
        same = "Every episode had the same return, so no decision can be told from another."
        return Answer("Nothing to measure", same, is_alert=True)
    if findings.states["q_value"].isna().all():
        return Answer(f"{total} ranked, none tested", "The top of the ranking:", lines)
    short = f"A clear gain in {count:,} of {total}" if count else f"No clear gain in any of {total}"
    if len(losses := findings.losses):
        short = f"A clear gain in {count:,} and a clear loss in {len(losses):,} of {total}"
        worst = losses.nsmallest(1, "effect").query(f"rank > {ANSWER_LINES}")
        lines += [f"And further down: {_line(situations, row)}" for row in worst.itertuples()]
    return Answer(short, "The top of the ranking:", lines)


def _by_action(findings: Findings) -> list[Any]:
    if findings.log.design == SAMPLED:
        return []
    if findings.has_rules and findings.log.design == "state":
        return []  # One coin then covers all the actions that a rule holds.
    first = findings.states.iloc[0]
    table = effects_by_action(findings.log, first["discount"], first["level"])
    if len(table) < 2:
        return []
    if findings.diagnostics[0].passed is False:  # The coins do not match the propensities.
        table["clear"] = False
    rows = [
        [
            row.action,
            VERDICTS[tone_of(row)],
            number(row.effect),
            interval(row.ci_low, row.ci_high),
            number(row.decisions),
            number(row.effect / row.decisions),
        ]
        for row in table.itertuples()
    ]
    gains = table[table["clear"] & (table["effect"] > 0)]
    each = (
        f"{findings.situations.verb(r.action)} ({signed(r.effect)})" for r in gains.itertuples()
    )
    verdict = (
        f"The policy clearly gains where it {listed(list(each))}."
        if len(gains)
        else "No action shows a clear gain."
    )
    return [
        Heading("Summed by action"),
        Text(
            f"{verdict} These are the effects of an episode's decisions, added up by the policy's "
            "action, so rare situations count too. Decisions that need each other each count the "
            "same reward, so a sum can exceed the return."
        ),
        Table(
            [
                "Action",
                "Verdict",
                "Summed effect",
                "Likely range",
                "Decisions an episode",
                "Effect of one",
            ],
            rows,
            2,
        ),
    ]
