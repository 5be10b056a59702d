"""An evaluation's notes. The first is the answer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from causaltraj.core.limits import MAX_EVAL_EPISODES
from causaltraj.core.text import (
    RARE,
    counted,
    number,
    number_text,
    one_in,
    percent,
    rate_words,
    rough,
    told_apart,
)
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.simulators.endings import TERMINATED, TIMED_OUT
from causaltraj.stats.intervals import rate_interval
from causaltraj.stats.performance import TOO_FEW, Performance, estimate_text, rate_text
from causaltraj.stats.sequential import (
    BETTER,
    MAX_PAIRS,
    MIN_PAIRS_TO_PASS,
    NO_WORSE,
    UNDECIDED,
    WORSE,
)
from causaltraj.tasks.endings import UNSUCCESSFUL
from causaltraj.trials.guard import ANY_GUARDED, quoted
from causaltraj.trials.verdicts import Measure, SequentialTest
from causaltraj.verbs.evaluate.sample import FAILED, Sample

if TYPE_CHECKING:
    from causaltraj.verbs.evaluate.evaluation import Loss, RiskyStarts, WarningSign
    from causaltraj.verbs.evaluate.rare import InverseSampling

NO_SEEDS = (
    "Episodes that were played again did not repeat: something has randomness that the seed does "
    "not set, or changes with use. So no seed is offered."
)
ALL_ALIKE = (
    "All episodes went alike, whatever their seeds, so they may be copies of one. They say nothing "
    "of any other start."
)
ONE_EPISODE = (
    "With env_seed, nothing is left to chance: every episode is a copy of one, which counts once. "
    "This says nothing of other seeds."
)
OF_SIGNS = (
    "A warning sign comes before a failure, and need not cause it. It was found on the first "
    "episodes and counted on fresh ones, where it must show before an episode's last tenth, or its "
    "last ten steps if those are fewer."
)
OF_SITUATIONS = (
    "The situations' figures come from further episodes in which a coin gave each situation to one "
    "policy or the other. They need not add up to the whole difference."
)
MAX_LOSS_SENTENCES = 3
FEW_RETURNS = 10  # whose 5% and 95% quantiles are their ends
MAX_SEEDS = 3
EXAMPLE_RATE = 0.001
ALIASES = (TERMINATED, UNSUCCESSFUL)


def performance_sentence(own: Performance, is_whole: bool) -> str:
    """Unless the sample is whole, it lacks an episode that was too long."""
    episodes = counted(own.episodes, "episode") + " that ended" * (not is_whole)
    returns = f"The policy returns {own.return_text} on average"
    if math.isnan(own.failed):
        return f"{returns}, in {episodes}."
    if not own.failed and not is_whole:
        return f"{returns}, with no failure in {episodes}."
    if not own.failed:
        return (
            f"{returns}, with no failure in {episodes}. Its true failure rate could still be as "
            f"high as {rate_words(own.failed_high)}."
        )
    if own.failed < RARE:
        failures = counted(round(own.failed * own.episodes), "failure")
        return f"{returns}, and its failure rate is {own.failed_text}: {failures} in {episodes}."
    return f"{returns}, and fails in {own.failed_text} of {episodes}."


def cost_sentence(sampling: InverseSampling, length: float, steps_left: int) -> str:
    needed = sampling.needed
    episodes = max(1, int(min(steps_left / length, sampling.most or math.inf)))
    limit = "--episodes" if episodes == sampling.most else "The budget"
    bound = rate_interval(0, episodes, sampling.level)[1]
    return (
        f"A failure rate within a factor of {sampling.factor:g} takes {needed:,} failures. At "
        f"{one_in(EXAMPLE_RATE)}, that is {rough(needed / EXAMPLE_RATE)} episodes and "
        f"{rough(needed / EXAMPLE_RATE * length)} steps. {limit} allows about {rough(episodes)} "
        f"episodes, which is enough for a rate down to {rate_words(min(1, needed / episodes))}. If "
        f"none fails, they show that it is below {rate_words(bound)}."
    )


def precision_sentence(sampling: InverseSampling, outcomes: Outcomes) -> str:
    own = outcomes.performance(sampling.level)
    factor = f"a factor of {sampling.factor:g}"
    if math.isnan(own.failed):
        return f"The precision of {factor} was not reached, since there is no failure rate."
    count = round(own.failed * own.episodes)
    if count and max(own.failed / own.failed_low, own.failed_high / own.failed) <= sampling.factor:
        return f"The precision was reached: the failure rate is known within {factor} on each side."
    episodes = sampling.needed / (own.failed or own.failed_high)
    return (
        f"The precision was not reached: {factor} takes {sampling.needed:,} failures, and there "
        f"{'was' if count == 1 else 'were'} {count:,}. That would take "
        f"{'about' if count else 'at least'} {rough(episodes)} "
        f"episodes{' (--episodes)' * bool(sampling.most)} and "
        f"{rough(1.2 * episodes * outcomes.steps.mean())} steps (--budget)."
    )


def start_sentences(risky: RiskyStarts | None, level: float) -> list[str]:
    if risky is None:
        return []
    picked = f"{counted(risky.picked, 'further episode')} with picked starts"
    if not risky.seeds:
        return [f"No risky starts were found: none of {picked} failed."] * bool(risky.picked)
    seeds = ", ".join(map(str, risky.seeds[:MAX_SEEDS]))
    found = (
        f"Of {picked}, {len(risky.seeds):,} failed, such as those with the seeds {seeds}. They are "
        "no part of the failure rate."
    )
    if not risky.rule:
        return [f"No rule for risky starts held up on fresh episodes. {found}"]

    def rate(count: int, episodes: int) -> str:
        text = rate_text(count / episodes, *rate_interval(count, episodes, level))
        return f"{count:,} of {episodes:,} episodes failed, which is {text}"

    return [
        f"Risky starts: {risky.rule}. These are {percent(risky.share)} of all starts. From them, "
        f"{rate(risky.inside_failures, risky.inside)}. From the others, "
        f"{rate(risky.outside_failures, risky.outside)}.",
        found,
    ]


def spread_sentence(sample: Sample) -> list[str]:
    returns = sample.outcomes.returns
    if len(returns) < 2:
        return []
    if not np.ptp(returns):
        return ["Every episode had the same return."]
    low, high = told_apart(*np.quantile(returns, [0.05, 0.95], method="nearest"))
    most = "Nine in ten" if len(returns) > FEW_RETURNS else "All"
    middle = f"{most} lie between {low} and {high}" if low != high else f"Most are {low}"
    seed = f" (seed {sample.seeds[int(returns.argmin())]})" if sample.seeds else ""
    return [
        f"Returns have a standard deviation of {number(returns.std(ddof=1))}. {middle}, and the "
        f"lowest is {number(returns.min())}{seed}."
    ]


def _failures_in(sides: Sequence[Outcomes]) -> list[str]:
    return list(dict.fromkeys(label for side in sides for label in side.failures if label))


def failure_sentences(sides: Sequence[Outcomes]) -> list[str]:
    seen = _failures_in(sides)
    is_partial = any(np.isnan(side.failed).any() for side in sides)
    return [f"{'Known to be' if is_partial else 'Counted as'} failures: {quoted(seen)}."] * bool(
        seen
    )


def unmet_sentences(sides: Sequence[Outcomes], named: Sequence[str] | None) -> list[str]:
    """`named` is the user's own list of failures."""
    seen = _failures_in(sides)
    # An episode without success answers to more names than its label.
    unseen = [n for n in named or () if n not in seen and not (seen and n in ALIASES)]
    return [f"No episode ended as {quoted(unseen)}. Check the spelling, if one should."] * bool(
        unseen
    )


def unnamed_sentences(outcomes: Outcomes) -> list[str]:
    if not (unnamed := list(dict.fromkeys(outcomes.labels[np.isnan(outcomes.failed)]))):
        return []
    if {*outcomes.labels} == {TIMED_OUT}:
        return [
            "There is no failure rate: every episode ran to the time limit, and no --failure "
            "says that this is one."
        ]
    return [
        f"There is no failure rate, since nothing says whether {quoted(unnamed)} "
        f"{'is a failure' if len(unnamed) == 1 else 'are failures'}. Name the endings that are "
        "(--failure), if need be with a function that tells them apart (--ending)."
    ]


def sign_sentences(sample: Sample, signs: Sequence[WarningSign], is_readable: bool) -> list[str]:
    if not sample.failure_endings or (sample.outcomes.failed == 1).all():
        return []
    if not is_readable:
        return ["To get warning signs on pixels, name features for them to read (--features)."]
    if not signs:
        return ["No warning sign was found that held up on further episodes."]
    commonest = sample.failure_endings[0]
    lines = [f"No warning sign held up for the commonest failure, “{commonest}”."]
    lines *= signs[0].ending != commonest
    lines += [
        f"Warning sign of “{sign.ending}”: {sign.rule}. Of "
        f"{counted(sign.flagged, 'fresh episode')} with it, "
        f"{percent(sign.flagged_failures / sign.flagged)} ended that way, typically "
        f"{counted(round(sign.lead), 'step')} later. Of the {sign.others:,} without it, "
        f"{percent(sign.other_failures / max(sign.others, 1))} did."
        for sign in signs
    ]
    return lines


def verdict_sentences(test: SequentialTest, steps: int, has_seeds: bool, level: float) -> list[str]:
    """`steps` are those that the test took."""
    result = test.result
    origin = f", which is {test.tolerances.origin}" * bool(test.tolerances.origin)
    lines = [
        f"{test.verdict.capitalize()}: {_how_sure(test)} {_figures(test, level)}",
        f"Return: {_verdict_words(test.returns)}. The difference is "
        f"{_difference(*test.returns[:3])}, and "
        f"the tolerance is {number_text(test.tolerances.returns)}{origin}.",
    ]
    for name, rate in test.rates.items():
        if name == FAILED or rate.verdict in (WORSE, UNDECIDED):
            title = {FAILED: "Failure rate", ANY_GUARDED: "All endings that are taken for failures"}
            points = _difference(*_rise(rate))
            lines.append(
                f"{title.get(name, f'Ending “{name}”')}: {_verdict_words(rate)}. The difference in "
                f"percentage points is {points}, and the tolerance is {100 * rate.tolerance:g}."
            )
    if test.verdict == WORSE and result.gains.mean() > 0 and result.steepest.name != FAILED:
        lines.append(
            "Nobody said that this ending is a failure. If it is none, name those that are."
        )
    lines += result.blocking_sentences(has_seeds)
    if test.verdict == UNDECIDED and result.is_whole:
        lines.append(_what_would_settle(test, steps))
    if test.verdict not in (WORSE, UNDECIDED) and not result.is_one_episode:
        lines.append(result.unseen_sentence())
    return lines


def _verdict_words(measure: Measure) -> str:
    _, low, high, tolerance, verdict = measure
    if verdict == UNDECIDED and low > -tolerance:
        return f"{verdict}, only because a pass takes {MIN_PAIRS_TO_PASS} pairs"
    if verdict == UNDECIDED and high < 0:
        return f"worse, but {verdict} whether by more than the tolerance"
    return verdict


def _difference(mean: float, low: float, high: float) -> str:
    return estimate_text(mean, low, high) if math.isfinite(low) else f"{number(mean)} ({TOO_FEW})"


def _rise(rate: Measure) -> tuple[float, float, float]:
    """In percentage points."""
    return 0.0 - 100 * rate.mean, 0.0 - 100 * rate.high, 0.0 - 100 * rate.low


def _bounds(figures: Sequence[float]) -> list[str]:
    """Their sizes, with the digits that they have beside their mean."""
    texts = zip(told_apart(*figures)[1:], figures[1:], strict=True)
    return [text.lstrip("-") if text.strip("-0.") else number(abs(own), 1) for text, own in texts]


def _how_sure(test: SequentialTest) -> str:
    """What the test has shown, and what it has not."""
    returns = test.returns
    low, high = _bounds(returns[:3])
    rates = {own.verdict: (name, own) for name, own in reversed(test.rates.items())}
    shown = [f"loses at least {high} in return"] * (returns.high < 0)
    shown += [f"gains at least {low} in return"] * (returns.low > 0)
    if test.verdict == WORSE:
        shown *= returns.high < 0
    if (verdict := test.verdict) in (WORSE, BETTER) and verdict in rates:
        name, rate = rates[verdict]
        least = _bounds(_rise(rate))[verdict == BETTER]
        shown.append(
            f"{_ends(name)} {'more' if verdict == WORSE else 'less'} often, by at least {least} "
            "points"
        )
    clearly = f"it clearly {', and '.join(shown)}" * bool(shown)
    tolerance = number_text(returns.tolerance)
    if verdict == NO_WORSE:
        most = (
            f"it loses at most {low} in return"
            if returns.low < 0
            else clearly or "it loses nothing"
        )
        return f"{most}, which is within the tolerance of {tolerance}."
    if verdict != UNDECIDED:
        return f"{clearly}."
    if not test.result.is_whole:
        return "it cannot pass, since not every episode came to an end."
    doubts = [f"loses more than the tolerance of {tolerance}"] * (
        not returns.low >= -returns.tolerance
    )
    unsure = (name for name, own in test.rates.items() if own.low < -own.tolerance)
    doubts += (f"{_ends(name)} more often" for name in islice(unsure, 1))
    still = f"a rare disaster is still open: ruling that out takes {MIN_PAIRS_TO_PASS} pairs"
    if doubts:
        still = f"it is still open whether it {' or '.join(doubts)}"
    looks = "it looks better so far" * (returns.mean > 0 and test.result.failed_change <= 0)
    return ", but ".join(filter(None, [clearly or looks, still])) + "."


def _ends(rate: str) -> str:
    return "fails" if rate in (FAILED, ANY_GUARDED) else f"ends as “{rate}”"


def _figures(test: SequentialTest, level: float) -> str:
    result = test.result
    other, own = result.performances(level)
    returns = [own.mean_text, other.mean_text]
    if returns[0] == returns[1]:
        returns = told_apart(own.mean_return, other.mean_return)
    fails = f", and {result.rise_words()}" * (result.watch.is_all_named or result.failed_change > 0)
    return (
        f"The policy returns {returns[0]} against the baseline's {returns[1]}{fails}, on "
        f"{counted(len(result), 'pair')} of episodes."
    )


def _what_would_settle(test: SequentialTest, steps: int) -> str:
    """A bound's distance from its mean falls with the root of the number of pairs."""
    n = len(test.result)
    to_pass = [float(MIN_PAIRS_TO_PASS)]
    to_fail = []
    for mean, low, high, tolerance, _ in (test.returns, *test.rates.values()):
        if not math.isfinite(low):
            continue
        if mean < -tolerance:
            to_fail.append(n * ((high - mean) / (mean + tolerance)) ** 2)
        else:
            to_pass.append(n * ((mean - low) / max(mean + tolerance, 1e-12)) ** 2)
    pairs = min(to_fail) if to_fail else max(to_pass)
    least = ""
    if n < MIN_PAIRS_TO_PASS and not to_fail:
        least = f"No policy passes on fewer than {MIN_PAIRS_TO_PASS} pairs. "
    if not pairs <= min(max(MAX_PAIRS, 4 * n), MAX_EVAL_EPISODES):
        return f"{least}More episodes are unlikely to settle it, unless you widen the tolerance."
    pairs = max(pairs, 1.5 * n)
    count = MIN_PAIRS_TO_PASS if pairs == MIN_PAIRS_TO_PASS else rough(pairs)
    return (
        f"{least}If the differences stay as they are, about {count} pairs would settle it "
        f"(--episodes), which take about {rough(1.3 * steps * pairs / n)} steps (--budget)."
    )


def loss_sentences(losses: Sequence[Loss], measure: str, is_gain: bool) -> list[str]:
    clear = [loss for loss in losses if loss.clear]
    if not clear:
        return [
            "An experiment that mixed the two policies found no single situation that clearly "
            "makes the difference. It may be spread over many, or need a larger budget to show."
        ]
    lines = []
    for loss in clear[:MAX_LOSS_SENTENCES]:
        unit = 100 if measure == FAILED else 1
        size = estimate_text(unit * loss.cost, unit * loss.ci_low, unit * loss.ci_high)
        effect = f"{'gains' if is_gain else 'costs'} {size}"
        if measure == FAILED:
            effect = f"{'lowers' if is_gain else 'raises'} the failure rate by {size} points"
        lines.append(
            f"{loss.words}: at the steps where they differ, {loss.change}. This situation comes up "
            f"in {percent(loss.met)} of episodes, and in those the difference {effect}."
        )
    return lines


def interval_sentence(level: float, has_baseline: bool) -> str:
    sentence = f"Ranges are {100 * level:g}% confidence intervals."
    if has_baseline:
        sentence += " Those of differences allow for the test's stopping early."
    return sentence
