"""Which decisions earn the reward?"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import pandas as pd

from causaltraj.core.text import listed, number, percent, signed, told_apart
from causaltraj.effects.action_totals import action_totals
from causaltraj.effects.view import effects_figure
from causaltraj.logs.designs import SAMPLED
from causaltraj.pages.blocks import (
    Block,
    Card,
    Cards,
    Heading,
    Picture,
    Pictures,
    Section,
    Table,
    Text,
)
from causaltraj.pages.figures import chart, png
from causaltraj.ranking.causal import NEED
from causaltraj.states.rules import Rules
from causaltraj.states.vocabulary import Vocabulary
from causaltraj.stats.multiplicity import DISCOVERY_LEVEL
from causaltraj.stats.performance import estimate_text
from causaltraj.study.findings import Findings
from causaltraj.study.maps import effect_maps, need_figure

TITLE = "Which decisions earn the reward?"
MIN_EPISODES_TO_TELL = 10  # in each arm
MAX_ALIKE = 6
FURTHER_ROWS = 12
CHART_ROWS = 20
SKETCH_KEY = (
    "In the pictures the blue mark is the agent, which faces where it points. Black cells with a "
    "cross are deadly, the star is the goal, grey cells are walls and pale ones are out of sight. "
    "D is a door, K a key, and a dot another object."
)
CHART_CAPTION = "In this page's order. A large effect stands low if its situation seldom comes up."
MAP_CAPTION = (
    "Effects over the commonest layouts, where at least 5 episodes each had the policy and the "
    "default. Blue is a gain, red a loss, and a dot marks a clear one. If the agent has a "
    "direction, each triangle of a cell stands for facing that side."
)
NEED_CAPTION = (
    "The two features that say most of the need for the policy. Darker cells need it more, and "
    "blank ones were seldom visited. Each outline holds the cells in which one rule is the "
    "commonest, since rules read other features too. The orange path starts at its dot, and is "
    "one of the episodes that taught the rules, and may hold random actions."
)
RULES_KEY = (
    "Each situation here is a kind of moment, and its effect counts all the steps that an "
    "episode spends there. The kinds were drawn up beforehand from a gate: a small model that "
    "scores how much a single step needs the policy. Where a card has several "
    "frames, they are examples from different episodes. A title that says “mostly” holds in four "
    "of five of its steps or more, and the exact rule stands below it."
)
VERDICTS = {"gain": "clear gain", "loss": "clear loss", "unsure": "not proven"}


def tone_of(row: Any) -> str:
    return ("gain" if row.effect > 0 else "loss") if row.clear else "unsure"


def evidence_of(row: Any, default: str, has_counts: bool = True) -> str:
    """From a row of the findings' states."""
    if row.status != "ok":
        return f"It has no estimate ({row.status.replace('_', ' ')})."
    counts = f" ({row.n_policy:,} and {row.n_default:,} episodes)" * has_counts
    if min(row.n_policy, row.n_default) < MIN_EPISODES_TO_TELL and not row.clear:
        return f"There are too few episodes to say what it returns here{counts}."
    if math.isnan(row.mean_policy):
        return f"The return differs by {signed(row.effect)} from that with {default} here{counts}."
    own, other = told_apart(row.mean_policy, row.mean_default)
    return f"From there on it returns {own}, against {other} with {default} in its place{counts}."


def verdict_of(row: Any, unit: str) -> str:
    if not math.isfinite(row.ci_low):
        return "Not proven"
    effect, low, high = told_apart(row.effect, row.ci_low, row.ci_high)
    if row.clear:
        likely = f" (likely {low} to {high})" * (low != high)
        return f"Clear {tone_of(row)}: {'+' * bool(row.effect > 0)}{effect}{likely} {unit}"
    if row.ci_low * row.ci_high > 0:
        if row.q_value < DISCOVERY_LEVEL:
            return "Not proven: a check behind this estimate failed"
        return "Not proven: its range leaves out zero, but among many situations luck does that"
    return f"Not proven: the effect could be {low} to {high}"


def effect_unit(findings: Findings) -> str:
    """What an effect is counted over, to follow its figure."""
    return "in an episode that meets it" if findings.log.design == "state" else "at each such step"


def meeting_of(findings: Findings, row: Any) -> str:
    if findings.log.design == "state":
        return f"{percent(row.met)} of episodes meet it"
    return f"an episode has {number(row.met, 2)} such steps"


def earning_of(findings: Findings, row: Any) -> str:
    if math.isnan(row.earns):
        return ""
    return f"As {meeting_of(findings, row)}, it earns {number(row.earns)} an episode."


def state_cards(findings: Findings, groups: Sequence[pd.DataFrame]) -> Cards:
    """A card for each group of states with one description, with the figures of its first."""
    situations = findings.situations
    cards = []
    for group in groups:
        row, *others = group.itertuples()
        cards.append(
            Card(
                row.rank,
                row.state,
                situations.decision(row.state),
                " ".join(
                    filter(
                        None,
                        [
                            evidence_of(row, situations.default),
                            earning_of(findings, row),
                            situations.numbers(row.state),
                        ],
                    )
                ),
                verdict_of(row, effect_unit(findings)),
                tone_of(row),
                situations.picture(row.state, f"state-{row.rank}"),
                _alike_sentence(others),
                situations.exact(row.state),
            )
        )
    return Cards(cards, findings.has_rules)


def _alike_sentence(rows: Sequence[Any]) -> str:
    if not rows:
        return ""
    named = [f"#{row.rank} ({signed(row.effect)})" for row in rows[:MAX_ALIKE]]
    named += [f"{len(rows) - MAX_ALIKE:,} more"] * (len(rows) > MAX_ALIKE)
    return f"The same description fits {listed(named)}."


def _effect_cells(row: Any) -> list[str]:
    figures = estimate_text(row.effect, row.ci_low, row.ci_high)
    return [VERDICTS[tone_of(row)], figures]


def decisions_table(findings: Findings, states: pd.DataFrame) -> Table:
    decision = findings.situations.decision
    rows = [[f"#{r.rank} {decision(r.state)}", *_effect_cells(r)] for r in states.itertuples()]
    header = ["Decision", "Verdict", "Effect (likely range)"]
    if states["earns"].notna().any():
        header.append("Earns an episode")
        rows = [[*row, number(earns)] for row, earns in zip(rows, states["earns"], strict=True)]
    return Table(header, rows, 2)


def decisions_section(findings: Findings) -> Section:
    situations = findings.situations
    states = findings.states
    shown = (
        "The clear gains are numbered by what they earn an episode: their effect, times how "
        "often they come up. These do not add up, since decisions that need each other each "
        "count the same reward."
    )
    if not findings.leading:
        shown = (
            "No gain is proven, so the cards show the top of the ranking. Treat them as guesses."
        )
    blocks: list[Block] = [
        Text(
            "A situation's effect is the return from that moment on with the policy's decision, "
            f"less that with {situations.default}. {shown}"
        ),
        state_cards(findings, findings.on_cards),
        Text(_terms(findings), True),
    ]
    if isinstance(rules := situations.abstraction, Rules):
        blocks.append(Text(RULES_KEY if rules.has_gate else rules.summary(), True))
    first = states["state"].iloc[0]
    if situations.image(first) is None and situations.sketch(first):
        blocks.append(Text(SKETCH_KEY, True))
    on_cards = [state for group in findings.on_cards for state in group["state"]]
    if len(further := findings.gains[~findings.gains["state"].isin(on_cards)]):
        cut = (
            f"The first {FURTHER_ROWS} of {len(further):,}. The table of all situations has the "
            "rest."
        )
        blocks += [
            Heading("Further clear gains"),
            decisions_table(findings, further[:FURTHER_ROWS]),
        ]
        blocks += [Text(cut, True)] * (len(further) > FURTHER_ROWS)
    top = states.nsmallest(FURTHER_ROWS, "place")
    if len(unproven := top[~top["clear"] & ~top["state"].isin(on_cards)]):
        blocks += [
            Heading("Not proven, though the ranking for pruning has them in its top"),
            decisions_table(findings, unproven),
        ]
    charted = states.head(CHART_ROWS).assign(state=lambda table: "#" + table["rank"].astype(str))
    blocks += [
        Heading("The first effects, side by side"),
        Pictures([chart("effects", "The top effects", effects_figure, charted)], CHART_CAPTION),
    ]
    if maps := effect_maps(findings.log, states):
        pictures = [
            Picture(f"map{n or ''}", "Effects over a layout", partial(png, m))
            for n, m in enumerate(maps)
        ]
        blocks += [Heading("Effects on the map"), Pictures(pictures, MAP_CAPTION)]
    blocks += [*_need_map(findings), *_by_action(findings)]
    return Section("top", TITLE, blocks)


def _terms(findings: Findings) -> str:
    level = percent(findings.states["level"].iloc[0])
    criterion = "the policy is hard to spare there, which also depends on how often it comes up"
    if findings.results.ranking.method == NEED:
        criterion = "each of its steps needs the policy much, however rare those are"
    return (
        "A number with # is a situation's place on this page. After the clear gains, the others "
        f"follow the ranking for pruning, which puts a situation high if {criterion}. A likely "
        f"range is a {level} confidence interval, for one situation alone. An effect is clear only "
        "if it stands out among all that were tested, so a range can leave out zero and still not "
        "be proof. Situations with one title differ in what the title leaves out. An effect that "
        "is not proven may be real, but too small or too rare to show."
    )


def _need_map(findings: Findings) -> list[Block]:
    fitted = getattr(findings.situations.abstraction, "fitted", None) or {}
    if not fitted.get("map"):
        return []
    vocabulary = Vocabulary.from_data(fitted["vocabulary"])
    alt = "The need for the policy over two features"
    picture = chart("need-map", alt, need_figure, fitted["map"], vocabulary, findings.ranks)
    return [Heading("Where the policy is needed"), Pictures([picture], NEED_CAPTION)]


def _by_action(findings: Findings) -> list[Block]:
    if findings.log.design == SAMPLED:
        return []
    if findings.has_rules and findings.log.design == "state":
        return []  # One coin then covers all the actions that a rule holds.
    first = findings.states.iloc[0]
    table = action_totals(findings.log, first["discount"], first["level"])
    if len(table) < 2:
        return []
    if findings.diagnostics[0].passed is False:  # The coins do not match the propensities.
        table["clear"] = False
    rows = [
        [row.action, *_effect_cells(row), number(row.decisions), number(row.effect / row.decisions)]
        for row in table.itertuples()
    ]
    figures = "Summed effect (likely range)", "Decisions an episode", "Effect of one"
    gains = table[table["clear"] & (table["effect"] > 0)]
    each = (
        f"{findings.situations.verb(r.action)} (+{told_apart(r.effect, r.ci_low, r.ci_high)[0]})"
        for r in gains.itertuples()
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
        Table(["Action", "Verdict", *figures], rows, 2),
    ]
