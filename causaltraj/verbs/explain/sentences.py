"""What `explain` says of its result."""

import math

import numpy as np

from causaltraj.core.limits import MAX_BUDGET
from causaltraj.core.text import counted, number, number_text, rough
from causaltraj.stats.performance import estimate_text
from causaltraj.verbs.explain.analysis import Analysis
from causaltraj.verbs.explain.explanation import Rescue
from causaltraj.verbs.explain.forks import Trajectory
from causaltraj.verbs.explain.margins import MAX_MARGIN
from causaltraj.verbs.explain.outlook import NO_TOLERANCE, Point
from causaltraj.verbs.explain.runs import NUDGE

HINDSIGHT = (
    "This holds for this episode's hidden state. Whatever was drawn before a fork stays in it, "
    "also luck that the policy could not see, so a rescue may be hindsight and no mistake."
)
SETTLING_MARGIN = 2  # of the forks that would just do


def ending_sentence(trajectory: Trajectory) -> str:
    if (loop := trajectory.loop()) is not None:
        start, period = loop
        return (
            f"The episode ends in a loop: from step {start} on it sees the same "
            f"{'thing' if period == 1 else f'{period} things in turn'}, until time runs out."
        )
    return "" if trajectory.is_terminated else "The episode ends because time runs out."


def verdict(analysis: Analysis, rescue: Rescue | None) -> str:
    parts = [ending_sentence(analysis.forker.trajectory), _lost_sentence(analysis)]
    return " ".join(
        filter(None, [*parts, _nudge_sentence(analysis), _rescue_sentence(analysis, rescue)])
    )


def _within_reach(point: Point) -> str:
    return estimate_text(*point.best[:3])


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
            f"{_within_reach(peak)} was within reach, which could be chance."
        )
    reach = _within_reach(outlook.points[lost[0]])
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
    against = (
        "the policy with a tiny nudge"
        if analysis.forker.default.space.is_continuous
        else "the policy"
    )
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
