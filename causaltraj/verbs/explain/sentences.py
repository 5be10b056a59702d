"""An explanation's notes. The second is the account, and all others agree with it."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise

import numpy as np

from causaltraj.core.limits import MAX_BUDGET
from causaltraj.core.text import counted, listed, number, number_text, percent, rough
from causaltraj.stats.performance import estimate_text
from causaltraj.verbs.explain.account import SHORT_STEPS
from causaltraj.verbs.explain.analysis import Analysis
from causaltraj.verbs.explain.explanation import Rescue
from causaltraj.verbs.explain.forks import Trajectory
from causaltraj.verbs.explain.margins import MAX_MARGIN
from causaltraj.verbs.explain.runs import NUDGE
from causaltraj.verbs.explain.stakes import NO_TOLERANCE

TIGHT_MARGIN = 1
MAX_STRETCHES = 3
STEEP = 1 / 3  # of the whole loss
MIN_MARGINS = 6  # for stretches to be named, unless those are all
HINDSIGHT = (
    "Each try keeps all that came before its step, also what the policy could not see. So the "
    "rescue may be hindsight of a hidden state, which the policy had no way to know. The command "
    "debug tests an edit over many episodes."
)
NO_DRAW = (
    "No try was seen to draw a random number. If the simulator draws any out of our sight, as in "
    "compiled code or another process, every try had this episode's luck, and these figures hold "
    "for no other."
)
NUDGED = (
    "The policy's own tries get a tiny nudge of one action, so a rescue must beat what any change "
    "would do."
)
SETTLING_MARGIN = 2  # of the forks that would just do


def opening(trajectory: Trajectory, returns: Sequence[float]) -> str:
    """`returns` are those of the episodes of which it is the worst."""
    text = (
        f"The episode of seed {trajectory.seed.reset} returns {number(trajectory.rewards.sum())} "
        f"in {counted(len(trajectory), 'step')}."
    )
    if len(returns) < 2:
        return text
    return (
        f"{text} It is the worst of {len(returns)}, whose mean return is "
        f"{number(np.mean(returns))}."
    )


def account_sentence(analysis: Analysis, rescue: Rescue | None) -> str:
    """How it ended, where it was lost, what to do there, and how often that works."""
    return " ".join(
        filter(None, [_ending(analysis) + _placing(analysis), _remedy(analysis, rescue)])
    )


def _ending(analysis: Analysis) -> str:
    trajectory = analysis.forker.trajectory
    if (loop := trajectory.loop(analysis.forker.is_deterministic)) is not None:
        turn = "thing" if loop[1] == 1 else f"{loop[1]} things in turn"
        return (
            f"The episode ends in a loop: from step {loop[0]} on it sees the same {turn}, until "
            "time runs out"
        )
    return f"The episode ends as “{trajectory.ending}” after {counted(len(trajectory), 'step')}"


def _placing(analysis: Analysis) -> str:
    """To follow the ending."""
    outlook = analysis.outlook
    stretch, rescue, is_gradual, _ = analysis.account
    if is_gradual:
        return ", and the loss is gradual or scattered, with no one short stretch to blame."
    if stretch is not None:
        lost = "lost return" if analysis.forker.trajectory.failed == 0 else "was lost"
        return f", and it {lost} {_when(*stretch)}."
    if not outlook.points:
        return ". The budget ended before anything else was tried."
    best = max(point.best.value for point in outlook.points.values())
    tolerance = analysis.stakes.tolerance
    if rescue is not None or best - outlook.final > tolerance:
        return ", and it cannot be told at which step it was lost, if it was."
    size = f" by more than {number(tolerance)}" * (tolerance > NO_TOLERANCE)
    return (
        ". No step was found to lose it: nothing that was tried leads to a return that is "
        f"higher{size}."
    )


def _remedy(analysis: Analysis, rescue: Rescue | None) -> str:
    stretch, tested, is_gradual, saves = analysis.account
    if rescue is None or tested is None:
        luck = "No other action clearly beat the policy's, so it may be bad luck."
        return ("No rescue was confirmed." if open_sentences(analysis, 1) else luck) * bool(
            stretch or is_gradual
        )
    trajectory = analysis.forker.trajectory
    opening = "One rescue is to" if is_gradual else "The rescue is to"
    does = (
        "raises the return by "
        f"{estimate_text(rescue.gain, rescue.ci_low, rescue.ci_high).partition(' ')[0]}"
    )
    if saves.is_by_ending:
        does = "saves it" if trajectory.failed == 1 else "avoids that ending"
    if analysis.forker.is_deterministic or not rescue.tries:
        return f"{opening} {rescue.words}, which {does}."
    rates = f"in {percent(rescue.saves)} of {counted(rescue.tries, 'try', 'tries')}"
    if saves.is_by_ending:
        alone = percent(rescue.policy_saves)
        if rescue.policy_saves > 0.5:
            return (
                f"That was mostly bad luck, since the policy gets through from there in {alone} of "
                f"tries; {opening.lower()} {rescue.words}, which {does} {rates}."
            )
        return f"{opening} {rescue.words}, which {does} {rates} (the policy alone: {alone})."
    stays = ", but mostly fails all the same" * (
        2 * sum(one.has_failed for one in tested.rescued) > rescue.tries
    )
    return (
        f"{opening} {rescue.words}, which {does} on average, and beats this episode {rates}{stays}."
    )


def evidence(analysis: Analysis, rescue: Rescue | None) -> list[str]:
    tested = analysis.account.rescue
    lines = []
    if rescue is not None and tested is not None:
        trajectory = analysis.forker.trajectory
        kind = "discounted " * (trajectory.discount < 1)
        reach = estimate_text(*analysis.outlook.points[rescue.step].best[:3])
        gain = estimate_text(rescue.gain, rescue.ci_low, rescue.ci_high)
        endings = [one.ending for one in tested.rescued]
        ends = "".join(
            f" It {'mostly ' * (len({*endings}) > 1)}ends as “{max(endings, key=endings.count)}”."
            for _ in endings[:1]
        )
        lines.append(
            f"With the rescue, the {kind}return is {reach}, a gain of {gain} over the policy.{ends}"
        )
    lines += [_nudge_sentence(analysis), _earlier_sentence(analysis), _falls_sentence(analysis)]
    stretch, own = analysis.account.stretch, analysis.outlook.lost(by_policy=True)
    if rescue and stretch and own and own[1] < stretch[0] and own[0] > 0:
        lines.append(
            f"The policy's own prospects fell earlier, {_when(*own)}. From then on it needed "
            f"help, and the help that was tried stops working {_when(*stretch)}."
        )
    if not (analysis.forker.has_drawn or analysis.forker.snapshots):  # Those are of known tasks.
        lines.append(NO_DRAW)
    if math.isnan(analysis.forker.trajectory.failed):
        lines.append(
            f"Nobody said whether “{analysis.forker.trajectory.ending}” is a failure. To learn "
            "how often a rescue avoids one, name the failures (--failure), if need be with a "
            "function that tells the endings apart (--ending)."
        )
    return list(filter(None, lines))


def _falls_sentence(analysis: Analysis) -> str:
    """Of a loss that is scattered or was not placed, where the chart falls most."""
    points = sorted(analysis.outlook.points.items())
    falls = {
        (first, stop - 1): early.best.value - late.best.value
        for (first, early), (stop, late) in pairwise(points)
        if stop - first <= SHORT_STEPS
    }
    total = max((own.best.value for _, own in points), default=0) - analysis.outlook.final
    least = max(STEEP * total, analysis.stakes.tolerance)
    steep = [_when(*ends) for ends, fall in falls.items() if fall > least][:MAX_STRETCHES]
    is_told = bool(steep) and (analysis.account.is_gradual or analysis.account.stretch is None)
    return f"By the tries, the return within reach falls most {listed(steep)}." * is_told


def _earlier_sentence(analysis: Analysis) -> str:
    """Where the chart is clearly higher before the rescue than at it."""
    points = analysis.outlook.points
    if (rescue := analysis.account.rescue) is None:
        return ""
    reach = points[rescue.step].best.high + analysis.stakes.tolerance
    higher = [step for step, own in points.items() if step < rescue.step and own.best.low > reach]
    if not higher:
        return ""
    step = max(higher)
    return (
        f"Help at step {step} could have reached more: {estimate_text(*points[step].best[:3])}. "
        "The rescue is the later one that still makes up for much of the loss."
    )


def _when(first: int, last: int) -> str:
    return f"at step {first}" if first == last else f"within steps {first} to {last}"


def _nudge_sentence(analysis: Analysis) -> str:
    """Where nothing else is random, the policy's forks differ only by the placebo."""
    outlook = analysis.outlook
    forker = analysis.forker
    if forker.has_drawn or not forker.default.space.is_continuous or not analysis.is_policy_fixed:
        return ""
    helped = [
        step
        for step, point in outlook.points.items()
        if point.policy.low > outlook.final + analysis.stakes.tolerance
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


def open_sentences(analysis: Analysis, budget: int) -> list[str]:
    tested = analysis.tested
    if tested is None or tested.is_confirmed or tested.gain <= analysis.stakes.tolerance:
        return []
    ratio = 1 - tested.low / tested.gain if math.isfinite(tested.low) else 2
    return [
        f"The best candidate for a rescue, at step {tested.step}, gained {number(tested.gain)}, "
        f"but could have by luck. If that is real, a budget of about "
        f"{rough(SETTLING_MARGIN * ratio**2 * budget)} steps would settle it."
    ]


def margin_sentence(margins: Mapping[int, int], end: int, length: int, default: str) -> str:
    """`end` is the step from which the policy has nothing left to lose."""
    if not end:
        return (
            "There is no room for error to measure: the policy alone had little to lose from this "
            "start."
        )
    of = (
        f"the {counted(end, 'step')} in which the policy alone could still do well"
        if end < length
        else f"its {counted(length, 'step')}"
    )
    if not margins:
        return f"Room for error was not measured in {of}: the budget went into finding the rescue."
    if len(margins) < min(MIN_MARGINS, end):
        return (
            f"Room for error was measured at only {len(margins):,} of {of}, which is too "
            "little to describe."
        )
    kinds = {
        step: (own > TIGHT_MARGIN) + (own >= MAX_MARGIN) for step, own in sorted(margins.items())
    }
    runs = [(kind, list(steps)) for kind, steps in groupby(kinds, kinds.__getitem__)]
    names = f"Tight, at {TIGHT_MARGIN} or none", "Some", f"Wide, at {MAX_MARGIN} or more"
    parts = [
        f"{name}: {_stretches(own)}."
        for kind, name in enumerate(names)
        if (own := [steps for other, steps in runs if other == kind])
    ]
    measured = "all" if len(margins) == end else f"{len(margins):,}"
    return (
        f"Room for error is how many steps in a row it can bear with {default}. It was measured at "
        f"{measured} of {of}. {' '.join(parts)}"
    )


def _stretches(runs: Sequence[list[int]]) -> str:
    longest = sorted(sorted(runs, key=lambda run: run[0] - run[-1])[:MAX_STRETCHES])
    names = [f"steps {run[0]} to {run[-1]}" if run[1:] else f"step {run[0]}" for run in longest]
    others = len(runs) - MAX_STRETCHES
    return listed(names + [counted(others, "shorter stretch", "shorter stretches")] * (others > 0))


def method_sentences(analysis: Analysis, budget: int) -> list[str]:
    forker = analysis.forker
    effects = analysis.steps.effects
    margins = analysis.margins
    length = len(forker.trajectory)
    points = counted(len(analysis.outlook.points), "step")
    notes = [
        f"The return within reach was measured at {points}. It is the better of the policy and the "
        "best run of other actions that was tried there, so more may have been within reach. Each "
        f"try is a fork, which started from {'a snapshot' if forker.snapshots else 'a replay'}."
    ]
    if analysis.steps.is_exact and forker.snapshots:  # Those are only of tasks that we know.
        notes.append("No fork drew a random number that could matter, so the effects are exact.")
    elif analysis.steps.is_exact:
        notes.append("Each effect is from one pair of forks.")
    elif effects:
        least = min(effect.replicates for effect in effects.values())
        noise = ", which share fresh noise" * forker.has_drawn
        notes.append(f"Each effect is the mean of {least} or more pairs of forks{noise}.")
    notes += [NUDGED] * forker.default.space.is_continuous
    if margins.found:
        how = f"It is estimated from up to {margins.runs} pairs of forks a length, and errs low."
        loss = f"less than {number(analysis.stakes.tolerance)}"
        loss = loss if analysis.stakes.tolerance > NO_TOLERANCE else "nothing"
        notes.append(
            f"Room for error, or margin, counts the default actions in a row, up to {MAX_MARGIN}, "
            f"that lose {loss}. {how if margins.runs else 'It is exact.'}"
        )
    wanted = analysis.margins_end
    covered = min(len(effects) / length, (len(margins.found) + 1) / (wanted + 1))
    if covered < 1:
        needed = budget / np.clip(covered, 0.5 / length, 0.5)
        remedy = f"Measuring all would take a budget of {rough(needed)} steps or more."
        remedy = remedy if needed <= MAX_BUDGET else "No budget is large enough for all."
        notes.append(
            f"Of the {length:,} steps, the action's effect was measured at {len(effects):,}, and "
            f"the room for error at {len(margins.found):,}. The others are not measured. {remedy}"
        )
    return notes
