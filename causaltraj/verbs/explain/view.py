"""An `Explanation` in words, a table, a plot and a page."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from causaltraj.core.limits import MAX_BUDGET
from causaltraj.core.text import counted, listed, number, number_text, rough, signed, visible
from causaltraj.core.types import Array
from causaltraj.pages.blocks import TOP_ROWS, Block, Table
from causaltraj.pages.figures import (
    BLUE,
    GREY,
    INK,
    VERMILION,
    data_url,
    frame_file,
    new_figure,
    tidy,
)
from causaltraj.pages.render import write_page
from causaltraj.pages.results import framed
from causaltraj.stats.performance import estimate_text
from causaltraj.verbs.explain.analysis import Analysis
from causaltraj.verbs.explain.forks import Trajectory
from causaltraj.verbs.explain.margins import MAX_MARGIN
from causaltraj.verbs.explain.outlook import NO_TOLERANCE
from causaltraj.verbs.explain.runs import NUDGE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from causaltraj.verbs.explain.explanation import Explanation, Rescue

PAGE = Path(__file__).with_name("templates") / "explanation.html"
MAX_FRAMES = 600  # of each film, besides those of measured steps
TIGHT_MARGIN = 1
MAX_STRETCHES = 4
HINDSIGHT = (
    "This holds for this episode's hidden state. Whatever was drawn before a fork stays in it, "
    "also luck that the policy could not see, so a rescue may be hindsight and no mistake."
)
SETTLING_MARGIN = 2  # of the forks that would just do


def printed(explanation: Explanation) -> list[Block]:
    return framed(explanation, [_steps_table(explanation)])


def _steps_table(explanation: Explanation) -> Table:
    """The outlook: around the loss and the rescue, and at steps spread over the episode."""
    table = explanation.to_frame().dropna(subset="outlook")
    name = explanation.action_name
    marked = [*(explanation.lost or ()), *([explanation.rescue.step] if explanation.rescue else ())]
    is_near = table["step"].isin([step + offset for step in marked for offset in (0, 1)])
    places = np.linspace(0, len(table) - 1, min(len(table), TOP_ROWS - is_near.sum())).round()
    rows = [
        [
            str(row.step),
            name(row.action),
            f"{name(row.best_action)} ({signed(row.best_gain)})" * (row.best_gain > 0),
            estimate_text(row.outlook, row.outlook_low, row.outlook_high),
            number(row.policy_outlook),
            number(row.margin),
        ]
        for row in table[is_near | np.isin(np.arange(len(table)), places)].itertuples()
    ]
    return Table(
        ["Step", "Action", "Better action", "Within reach", "Policy alone", "Margin"], rows, 3
    )


def plot(explanation: Explanation) -> Figure:
    figure = new_figure(9, 4.2)
    table = explanation.to_frame()
    points = table.dropna(subset="outlook")
    margins = table.dropna(subset="margin")
    upper, lower = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    band = points["step"], points["outlook_low"], points["outlook_high"]
    upper.fill_between(*band, color=BLUE, alpha=0.18, linewidth=0)
    upper.plot(points["step"], points["outlook"], ".-", color=BLUE, label="within reach")
    upper.plot(points["step"], points["policy_outlook"], ":", color=BLUE, label="policy alone")
    upper.axhline(explanation.final_return, color=GREY, linestyle="--", label="this episode")
    if (lost := explanation.lost) is not None:
        upper.axvspan(lost[0] - 0.5, lost[1] + 0.5, color=VERMILION, alpha=0.3, label="lost")
    upper.set(ylabel="Return", xlim=(-0.5, len(table) - 0.5))
    lower.vlines(margins["step"], 0, margins["margin"], GREY)
    lower.plot(margins["step"], margins["margin"], ".", color=INK)
    lower.set(xlabel="Step", ylabel="Margin")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    tidy(upper)
    tidy(lower)
    return figure


def save_page(explanation: Explanation, path: Path) -> None:
    films = explanation._films()
    table = explanation.to_frame()
    for name in ("action", "best_action"):
        table[name] = table[name].astype(str).fillna("").map(explanation.action_name).map(visible)
    words = table.pop("situation")
    table["observation"] = words.where(words != "", table["observation"]).map(visible)
    rescue = explanation.rescue
    measured = table["step"][table[["outlook", "effect"]].notna().any(axis=1)]
    shared = rescue.step if rescue else 0
    values = {
        "title": explanation.episode["env"],
        "notes": explanation.notes,
        "level": explanation.provenance.options.get("level", 0.95),
        "margins": margin_sentence(table),
        "rescue": rescue and f"{rescue.words}. This once it returns {number(films.rescued_return)}",
        "data": {
            "steps": json.loads(table.to_json(orient="records")),
            "final": explanation.final_return,
            "lost": explanation.lost,
            "rescue": rescue and [rescue.step, rescue.length],
            "mostMargin": MAX_MARGIN,
            "frames": _pictures(films.original, set(measured[:MAX_FRAMES])),
            "rescuedFrames": _pictures(films.rescued[shared:], set()),
        },
    }
    write_page(path, PAGE, **values)


def _pictures(frames: Sequence[Array], wanted: set[int]) -> list[str | None]:
    """A long film keeps only some of its frames, and always the last."""
    kept = {*range(0, len(frames), len(frames) // MAX_FRAMES + 1), len(frames) - 1, *wanted}
    return [data_url(frame_file(frame)) if n in kept else None for n, frame in enumerate(frames)]


def margin_sentence(table: pd.DataFrame) -> str:
    margins = table.dropna(subset="margin").set_index("step")["margin"]
    kinds = {
        f"Tight, with no margin above {TIGHT_MARGIN} shown": margins <= TIGHT_MARGIN,
        f"Safe, with a margin of {MAX_MARGIN} or more": margins >= MAX_MARGIN,
    }
    parts = [f"{name}: {_stretches(flags)}." for name, flags in kinds.items() if flags.any()]
    return " ".join(parts)


def _stretches(flags: pd.Series) -> str:
    runs = (list(own) for is_in, own in groupby(flags.index, flags.__getitem__) if is_in)
    longest = sorted(runs, key=lambda run: run[0] - run[-1])
    names = [_measured_stretch(run) for run in sorted(longest[:MAX_STRETCHES])]
    others = len(longest) - MAX_STRETCHES
    return listed(names + [f"{others} more"] * (others > 0))


def _measured_stretch(steps: Sequence[int]) -> str:
    if len(steps) == 1:
        return f"step {steps[0]}"
    if len(steps) > steps[-1] - steps[0]:
        return f"steps {steps[0]} to {steps[-1]}"
    return f"the {len(steps)} steps that were measured from {steps[0]} to {steps[-1]}"


def opening(trajectory: Trajectory, returns: Sequence[float], is_worst: bool) -> str:
    """`returns` are those of the policy's episodes that were surveyed."""
    text = (
        f"The episode of seed {trajectory.seed.reset} returns {number(trajectory.rewards.sum())} "
        f"in {len(trajectory):,} steps."
    )
    count = len(returns)
    if count < (2 if is_worst else 1):
        return text
    usual = number(np.mean(returns))
    if is_worst:
        return f"{text} It is the worst of {count}, whose mean return is {usual}."
    return f"{text} The policy's mean return is {usual}, from {count} of its episodes."


def _ending_sentence(trajectory: Trajectory) -> str:
    if (loop := trajectory.loop()) is not None:
        start, period = loop
        return (
            f"The episode ends in a loop: from step {start} on it sees the same "
            f"{'thing' if period == 1 else f'{period} things in turn'}, until time runs out."
        )
    return "" if trajectory.is_terminated else "The episode ends because time runs out."


def verdict(analysis: Analysis, rescue: Rescue | None) -> str:
    parts = [_ending_sentence(analysis.forker.trajectory), _lost_sentence(analysis)]
    parts += [_nudge_sentence(analysis), _rescue_sentence(analysis, rescue)]
    return " ".join(filter(None, parts))


def _lost_sentence(analysis: Analysis) -> str:
    outlook = analysis.outlook
    kind = "discounted " * (analysis.forker.trajectory.discount < 1)
    if not outlook.points:
        return "The budget ended before the outlook was measured."
    if (lost := outlook.lost()) is None:
        step, peak = max(outlook.points.items(), key=lambda item: item[1].best.value)
        if peak.best.value - outlook.final <= analysis.tolerance:
            size = f" by more than {number(analysis.tolerance)}"
            return (
                "It was not lost, as far as the forks show: nothing that was tried leads to a "
                f"{kind}return that is higher{size * (analysis.tolerance > NO_TOLERANCE)}."
            )
        return (
            f"It cannot be told whether it was lost. At step {step} a {kind}return of "
            f"{estimate_text(*peak.best[:3])} was within reach, which could be chance."
        )
    reach = estimate_text(*outlook.points[lost[0]].best[:3])
    text = f"It was lost {_stretch(*lost)}. Until then a {kind}return of {reach} was within reach."
    if (own := outlook.lost(by_policy=True)) is not None and own[1] < lost[0]:
        text += f" Left to the policy, it was already lost {_stretch(*own)}."
    return text


def _stretch(first: int, last: int) -> str:
    return f"after step {first}" if first == last else f"over steps {first} to {last}"


def _nudge_sentence(analysis: Analysis) -> str:
    """Where nothing else is random, the policy's forks differ only by the placebo."""
    outlook = analysis.outlook
    forker = analysis.forker
    if forker.has_drawn or not forker.default.space.is_continuous or not analysis.is_policy_fixed:
        return ""
    helped = [
        step
        for step, point in outlook.points.items()
        if point.policy.low > outlook.final + analysis.tolerance
    ]
    if not helped:
        return ""
    step = max(helped)
    usual = number(outlook.points[step].policy.value)
    return (
        f"Any nudge helps, up to step {step}: with noise of {number_text(NUDGE)} on that one "
        f"action, the policy itself returns {usual} on average. So "
        "the outcome is chaotic, and no action up to there is to blame."
    )


def _rescue_sentence(analysis: Analysis, rescue: Rescue | None) -> str:
    if rescue is None:
        is_lost = analysis.outlook.lost() is not None
        return "No rescue clearly beat the policy, so it may be bad luck." * is_lost
    gain = estimate_text(rescue.gain, rescue.ci_low, rescue.ci_high)
    against = "the policy" + " with a tiny nudge" * analysis.forker.default.space.is_continuous
    return f"The best rescue found is to {rescue.words}, which gains {gain} over {against}."


def open_sentences(analysis: Analysis, budget: int) -> list[str]:
    tested = analysis.tested
    if tested is None or tested.is_confirmed or tested.gain <= analysis.tolerance:
        return []
    ratio = 1 - tested.low / tested.gain if math.isfinite(tested.low) else 2
    return [
        f"The best candidate for a rescue, at step {tested.step}, gained {number(tested.gain)}, "
        f"but could have by luck. If that is real, a budget of about "
        f"{rough(SETTLING_MARGIN * ratio**2 * budget)} would settle it."
    ]


def method_sentences(analysis: Analysis, budget: int) -> list[str]:
    forker = analysis.forker
    effects = analysis.steps.effects
    margins = analysis.margins
    length = len(forker.trajectory)
    points = counted(len(analysis.outlook.points), "step")
    notes = [
        f"The outlook was measured at {points}. It is the better of the policy and the best run "
        "of other actions that was tried there, so more may have been within reach."
    ]
    if analysis.steps.is_exact and forker.snapshots:  # Those are only of tasks that we know.
        notes.append("No fork drew a random number that could matter, so the effects are exact.")
    elif analysis.steps.is_exact:
        notes.append(
            "No fork was seen to draw a random number, so each effect is from one pair of forks. "
            "Noise that the environment draws out of our sight, as in compiled code, stayed this "
            "episode's own."
        )
    elif effects:
        least = min(effect.replicates for effect in effects.values())
        notes.append(
            f"Each effect is the mean of {least} or more pairs of forks, which share fresh noise."
        )
    if margins.found:
        how = f"It is estimated from up to {margins.runs} pairs of forks a length, and errs low."
        loss = f"less than {number(analysis.tolerance)}"
        loss = loss if analysis.tolerance > NO_TOLERANCE else "nothing"
        notes.append(
            f"A margin is the number of default actions in a row, up to {MAX_MARGIN}, that lose "
            f"{loss}. {how if margins.runs else 'It is exact.'}"
        )
    notes.append(
        f"Forks started from {'snapshots' if forker.snapshots else 'replays of the episode'}."
    )
    wanted = (analysis.outlook.lost() or [length])[0]
    covered = min(len(effects) / length, len(margins.found) / wanted if wanted else 1)
    if covered < 1:
        needed = budget / np.clip(covered, 0.5 / length, 0.5)
        remedy = f"Measuring all would take a budget of about {rough(needed)}."
        remedy = remedy if needed <= MAX_BUDGET else "No budget is large enough for all."
        notes.append(
            f"The budget covered the effect of {len(effects):,} and the margin of "
            f"{len(margins.found):,} of the {length:,} steps. The others are not measured, and "
            f"their cells are empty. {remedy}"
        )
    return notes
