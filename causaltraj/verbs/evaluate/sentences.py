"""An evaluation in words. The first sentence is the answer."""

import math
from collections.abc import Sequence

import numpy as np

from causaltraj.core.text import counted, listed, number, number_text, percent, rough, told_apart
from causaltraj.stats.performance import Performance, estimate_text
from causaltraj.stats.sequential import MAX_PAIRS, MIN_PAIRS_TO_PASS, NO_WORSE, UNDECIDED
from causaltraj.verbs.evaluate.duel import LEAD_SHARE, Duel
from causaltraj.verbs.evaluate.evaluation import FAILED, RETURN, Loss, WarningSign
from causaltraj.verbs.evaluate.sample import Sample

NO_FAILURES_NAMED = (
    "No ending counts as a failure here, so there is no failure rate. Name those that do "
    "(--failure), if need be with a function that tells them apart (--ending)."
)
ONE_EPISODE = (
    "With env_seed, nothing is left to chance: every episode is a copy of one, which counts once. "
    "This says nothing of other seeds."
)
MAX_LOSS_SENTENCES = 3


def performance_sentence(own: Performance) -> str:
    episodes = counted(own.episodes, "episode")
    returns = f"The policy returns {own.return_text} on average"
    if math.isnan(own.failed):
        return f"{returns}, in {episodes}."
    if not own.failed:
        return (
            f"{returns}, with no failure in {episodes}. Its true failure rate could still be as "
            f"high as {percent(own.failed_high)}."
        )
    return f"{returns}, and fails in {own.failed_text} of {episodes}."


def spread_sentence(sample: Sample) -> list[str]:
    returns = sample.outcomes.returns
    if len(returns) < 2:
        return []
    if not np.ptp(returns):
        return ["Every episode had the same return."]
    low, high = told_apart(*np.quantile(returns, [0.05, 0.95], method="nearest"))
    middle = f"Nine in ten lie between {low} and {high}" if low != high else f"Most are {low}"
    return [
        f"Returns have a standard deviation of {number(returns.std(ddof=1))}. {middle}, and the "
        f"lowest is {number(returns.min())} (seed {sample.seeds[returns.argmin()]})."
    ]


def failure_sentences(samples: Sequence[Sample], named: Sequence[str] | None) -> list[str]:
    """`named` is the user's own list of failures."""
    if all(np.isnan(sample.outcomes.failed).all() for sample in samples):
        return [NO_FAILURES_NAMED]
    seen = list(dict.fromkeys(e for sample in samples for e in sample.failure_endings))
    lines = [f"Counted as failures: {_quoted(seen)}."] if seen else []
    if unseen := [label for label in named or () if label not in seen]:
        lines.append(f"No episode ended as {_quoted(unseen)}. Check the spelling, if one should.")
    return lines


def _quoted(labels: Sequence[str]) -> str:
    return listed([f"“{label}”" for label in labels])


def sign_sentences(sample: Sample, signs: Sequence[WarningSign], is_readable: bool) -> list[str]:
    if not sample.failure_endings or (sample.outcomes.failed == 1).all():
        return []
    if not is_readable:
        return ["To get warning signs on pixels, name features for them to read (--features)."]
    if not signs:
        return ["No warning sign was found that held up on further episodes."]
    lines = [
        f"Warning sign of “{sign.ending}”: {sign.rule}. Of {counted(sign.flagged, 'episode')} that "
        f"showed it, {sign.flagged_failures:,} ended that way, typically "
        f"{counted(round(sign.lead), 'step')} later. Of the other {sign.others:,}, "
        f"{sign.other_failures:,} did."
        for sign in signs
    ]
    caveat = (
        "Warning signs come before a failure, and need not cause it. They were found on some "
        "episodes and counted on others."
    )
    return [*lines, caveat]


def verdict_sentences(duel: Duel, level: float, default_words: str, steps: int) -> list[str]:
    own, other = (side.outcomes.performance(level) for side in (duel.policy, duel.baseline))
    returns = told_apart(own.mean_return, other.mean_return)
    headline = (
        f"{duel.verdict.capitalize()}: the policy returns {returns[0]} against the baseline's "
        f"{returns[1]}"
    )
    if duel.has_failures:
        rates = (
            percent((side.outcomes.failed == 1).mean()) for side in (duel.policy, duel.baseline)
        )
        headline += ", and fails in {} of episodes against {}".format(*rates)
    tolerances = duel.tolerances
    origin = ""
    if not math.isnan(tolerances.default_return):
        origin = f", which is {LEAD_SHARE:.0%} of the baseline's lead over {default_words}"
    headline += f", on {counted(own.episodes, 'pair')} of episodes."
    if duel.verdict == NO_WORSE and own.mean_return < other.mean_return:
        headline += f" Any loss is within the tolerance of {number_text(tolerances.returns)}."
    lines = [
        headline,
        f"Return: {duel.verdicts[RETURN]}. The difference is "
        f"{estimate_text(duel.gains.mean(), *duel.return_bounds)}, and the tolerance is "
        f"{number_text(tolerances.returns)}{origin}.",
    ]
    if duel.has_failures:
        added = duel.added_failures
        points = 100 * np.array([added.mean(), *duel.rate_bounds(added)])
        lines.append(
            f"Failure rate: {duel.verdicts[FAILED]}. The difference in percentage points is "
            f"{estimate_text(*points)}, and the tolerance is {100 * tolerances.failures:g}."
        )
    return [*lines, *[_what_would_settle(duel, steps)] * (duel.verdict == UNDECIDED)]


def _what_would_settle(duel: Duel, steps: int) -> str:
    """A bound's distance from its mean falls with the root of the number of pairs."""
    n = len(duel.policy)
    measures = {RETURN: (duel.gains.mean(), duel.return_bounds, duel.tolerances.returns)}
    if duel.has_failures:
        spared = -duel.added_failures
        measures[FAILED] = spared.mean(), duel.rate_bounds(spared), duel.tolerances.failures
    to_pass = [float(MIN_PAIRS_TO_PASS)]
    to_fail = []
    for mean, (low, high), tolerance in measures.values():
        if mean < -tolerance:
            to_fail.append(n * ((high - mean) / (mean + tolerance)) ** 2)
        else:
            to_pass.append(n * ((mean - low) / max(mean + tolerance, 1e-12)) ** 2)
    pairs = min(to_fail) if to_fail else max(to_pass)
    least = ""
    if n < MIN_PAIRS_TO_PASS and not to_fail:
        least = f"No policy passes on fewer than {MIN_PAIRS_TO_PASS} pairs. "
    if not pairs <= MAX_PAIRS:
        return f"{least}More episodes are unlikely to settle it, unless you widen the tolerance."
    pairs = max(pairs, 1.5 * n)
    return (
        f"{least}If the differences stay as they are, about {rough(pairs)} pairs would settle it "
        f"(--episodes), which take about {rough(1.3 * steps * pairs / n)} steps (--budget)."
    )


def loss_sentences(losses: Sequence[Loss], measure: str) -> list[str]:
    clear = [loss for loss in losses if loss.clear]
    if not clear:
        return [
            "An experiment that mixed the two policies found no single situation with a clear "
            "cost. The loss may be spread over many, or need a larger budget to show."
        ]
    lines = []
    for loss in clear[:MAX_LOSS_SENTENCES]:
        unit = 100 if measure == FAILED else 1
        cost = estimate_text(unit * loss.cost, unit * loss.ci_low, unit * loss.ci_high)
        effect = f"adds {cost} points to the failure rate" if measure == FAILED else f"costs {cost}"
        lines.append(
            f"{loss.words}: {loss.change}. This comes up in {percent(loss.met)} of episodes. In "
            f"those, it {effect}."
        )
    method = (
        "These costs come from further episodes in which a coin gave each situation to one policy "
        "or the other. They need not add up to the whole loss."
    )
    return [*lines, method]


def interval_sentence(level: float, has_baseline: bool) -> str:
    sentence = f"Ranges are {100 * level:g}% confidence intervals."
    if has_baseline:
        sentence += " Those of differences are wider, since they must hold whenever the test stops."
    return sentence
