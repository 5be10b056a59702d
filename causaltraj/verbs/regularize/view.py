"""A `Gate` in words, a table and plots."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import pandas as pd

from causaltraj.core.text import number, percent
from causaltraj.logs.settings import default_words
from causaltraj.pages.blocks import Block, Bullets, Page, Pictures, Section, Table, Text
from causaltraj.pages.figures import LINE_COLOURS, LINE_DASHES, chart, new_figure
from causaltraj.stats.performance import Performance, change_text, failing_words
from causaltraj.verbs.prune.view import (
    AXES,
    TARGET,
    draw_reward_axis,
    reward_column,
    step_count,
    steps_sentences,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from causaltraj.verbs.regularize.gate import Gate

GATE = "gate"
RANDOM = "random"
SPREAD = "spread"
GATE_LABELS = {
    GATE: "where the gate says",
    RANDOM: "at random steps",
    SPREAD: "where its outputs differ most",
}
TO_USE = (
    "Save the gate with --out gate.parquet. Then RegularizedPolicy(policy, 'gate.parquet') is a "
    "policy that acts as above."
)
GATE_AXES = {"steps_fraction": AXES["steps_fraction"], "policy_steps": "Policy steps an episode"}


def printed(gate: Gate) -> list[Block]:
    return [Text(_answer(gate)), *_chosen(gate, None), *_needed(gate, math.nan)]


def page(gate: Gate) -> Page:
    return Page(
        _answer(gate),
        [gate_section(gate, None, math.nan), Section("use", "How to use it", [Text(TO_USE)])],
    )


def _answer(gate: Gate) -> str:
    answer = gate_sentence(gate, default_words(gate.provenance.default_action))
    own = gate.chosen.before
    alone = f"Acting at every step, it returns {own.mean_text}{failing_words(own)}."
    return f"{answer} {alone}" if answer else gate._answer or repr(gate)


def plot(gate: Gate) -> Figure:
    return _gate_figure(gate.to_frame(), list(GATE_AXES))


def _needed(gate: Gate, default_return: float) -> list[Block]:
    """Nothing unless the policy has a lead."""
    summary = gate.summary().dropna()
    rows = [
        [GATE_LABELS.get(method, method), percent(share), step_count(count)]
        for method, share, count in summary.itertuples(index=False)
    ]
    default = gate_default_return(gate) if math.isnan(default_return) else default_return
    words = default_words(gate.provenance.default_action)
    opening = (
        f"With {words} alone, the return is {number(default)}. By the curves, 90% of the "
        "policy's lead over that takes about this much. Where episodes are few, the gate "
        "may take more, to be safe."
    )
    header = ["The policy acts", "Share of the played steps", "Policy steps an episode"]
    return [Text(opening), Table(header, rows)] if rows else []


def gate_default_return(gate: Gate) -> float:
    return float(gate.to_frame().query("setting == 0")["mean_return"].mean())


def gate_sentence(gate: Gate, default: str) -> str:
    """Empty if the gate has no setting to offer."""
    chosen = gate.chosen
    if not chosen.after.episodes:
        return ""
    return (
        f"If the policy acts in only {percent(chosen.steps_fraction)} of the steps, which a small "
        f"learned model picks, with {default} in the rest, it returns "
        f"{chosen.after.mean_text}{failing_words(chosen.after)}."
    )


def _chosen(gate: Gate, own: Performance | None) -> list[Block]:
    """What the setting that users get did."""
    chosen = gate.chosen
    if not chosen.after.episodes:
        return [Bullets(gate.notes)]
    tried = (
        f"The gate aims at 90% of the policy's lead. On {chosen.after.episodes:,} further "
        f"episodes, it lets the policy act in {percent(chosen.steps_fraction)} of the steps, and "
        f"{change_text(own or chosen.before, chosen.after)}."
    )
    default = gate_default_return(gate)
    kept = (chosen.after.mean_return - default) / (chosen.before.mean_return - default or math.nan)
    tried += f" That is {percent(kept)} of the lead, and short of the aim." * (
        kept < TARGET - 0.005
    )
    steps = steps_sentences(chosen.steps_before, chosen.steps_after, chosen.steps_fraction)
    return [Bullets([tried, *gate.notes, *steps])]


def gate_section(gate: Gate, own: Performance | None, default_return: float) -> Section:
    """`own` and `default_return` are the page's figures for the policy and for the default."""
    charts = [
        chart(name, f"Reward against: {GATE_AXES[share]}", _gate_figure, gate.to_frame(), [share])
        for name, share in (("gate", "steps_fraction"), ("gate-steps", "policy_steps"))
    ]
    caption = (
        "Each dot is measured on new episodes. The second chart counts the policy's steps, because "
        "a share can also fall when episodes just get longer."
    )
    blocks = [*_chosen(gate, own), Pictures(charts, caption), *_needed(gate, default_return)]
    return Section("gate", "How often must the policy act?", blocks)


def _gate_figure(table: pd.DataFrame, shares: Sequence[str]) -> Figure:
    from matplotlib.ticker import PercentFormatter

    figure = new_figure(4.6 * len(shares), 4.6)
    value = reward_column(table)
    panels = figure.subplots(1, len(shares), sharey=True, squeeze=False)[0]
    for axes, share in zip(panels, shares, strict=True):
        for index, (method, curve) in enumerate(table.groupby("method", sort=False)):
            curve = curve.sort_values("setting")
            look = index % len(LINE_DASHES)
            colour = LINE_COLOURS[look]
            name = GATE_LABELS.get(str(method), "other")
            axes.plot(
                curve[share],
                curve[value],
                LINE_DASHES[look],
                color=colour,
                marker=".",
                label=name,
            )
            if value == "recovered":
                axes.fill_between(
                    curve[share],
                    curve["ci_low"],
                    curve["ci_high"],
                    color=colour,
                    alpha=0.14,
                    linewidth=0,
                )
        axes.set_xlabel(GATE_AXES[share])
        if share == "steps_fraction":
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        draw_reward_axis(axes, value, is_labelled=axes is panels[0])
    figure.legend(
        *panels[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=1 + len(shares),
        fontsize=9,
        frameon=False,
        title="The policy acts",
    )
    return figure
