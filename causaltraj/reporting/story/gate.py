"""How often must the policy act, if a gate picks the moments?"""

import math
from functools import partial

from causaltraj.core.text import number, percent
from causaltraj.reporting.drawing.figures import GATE_AXES, gate_figure
from causaltraj.reporting.drawing.style import png
from causaltraj.reporting.findings import Findings, gate_default_return
from causaltraj.reporting.story.blocks import (
    Bullets,
    Picture,
    Pictures,
    Section,
    Text,
)
from causaltraj.reporting.tables import (
    gate_table,
)
from causaltraj.stats.performance import Performance, change_text, failing_words
from causaltraj.verbs.regularize.gate import Gate


def gate_sentence(gate: Gate, findings: Findings) -> str:
    """Empty if the gate has no setting to offer."""
    chosen = gate.chosen
    if not chosen.after.episodes:
        return ""
    return (
        f"If the policy acts in only {percent(chosen.steps_fraction)} of the steps, picked by a "
        f"learned gate, with {findings.situations.default} in the rest, it returns "
        f"{chosen.after.mean_text}{failing_words(chosen.after)}."
    )


def regularized_sentences(
    gate: Gate, own: Performance | None = None, default_return: float = math.nan
) -> list[str]:
    chosen = gate.chosen
    if not chosen.after.episodes:
        return []
    default = gate_default_return(gate) if math.isnan(default_return) else default_return
    return [
        f"The 90% is of the policy's lead over the default, which alone returns {number(default)}.",
        f"RegularizedPolicy(recovered=0.9) was then tried on {chosen.after.episodes:,} further "
        f"episodes. The policy acts in {percent(chosen.steps_fraction)} of their steps, and "
        f"{change_text(own or chosen.before, chosen.after)}.",
    ]


def gate_section(findings: Findings) -> Section | None:
    if (gate := findings.results.gate) is None:
        return None
    blocks = [
        Text(
            "A gate is a small model, learned from earlier episodes, that decides at each step "
            "whether the policy acts. These curves are from new episodes. The second counts the "
            "policy's steps, because a share can also fall when episodes just get longer."
        ),
        Pictures(
            [
                Picture(
                    name, f"Reward against: {GATE_AXES[share]}", partial(_gate_png, gate, share)
                )
                for name, share in (("gate", "steps_fraction"), ("gate-steps", "policy_steps"))
            ]
        ),
        gate_table(gate),
        *map(Text, regularized_sentences(gate, findings.own, findings.default_return)),
        Bullets(gate.notes, True),
    ]
    return Section("gate", "How often must the policy act?", blocks)


def _gate_png(gate: Gate, share: str) -> bytes:
    return png(gate_figure(gate.to_frame(), [share]))
