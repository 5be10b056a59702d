"""What a page shows of the episodes themselves: their spread, and a few to look at."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from causaltraj.core.text import number
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.verbs.evaluate.evaluation import Example, Histogram, LostEpisode, RiskyStarts
from causaltraj.verbs.evaluate.sample import Sample, ending_labels
from causaltraj.verbs.evaluate.sentences import MAX_SEEDS

BINS = 30
MAX_ENDINGS, MAX_FILMS = 6, 4
OTHERS = "other endings"


def histogram_of(sides: Mapping[str, Outcomes]) -> Histogram:
    every = Outcomes.joined(sides.values())
    if np.ptp(every.returns) <= 1e-9 * np.abs(every.returns).max():
        return Histogram()
    edges = np.histogram_bin_edges(every.returns, BINS)
    labels = ending_labels(*sides.values())[:MAX_ENDINGS]

    def counts(own: Outcomes) -> dict[str, Sequence[int]]:
        shown = np.where(np.isin(own.labels, labels), own.labels, OTHERS)
        names = [*labels, *[OTHERS] * (OTHERS in shown)]
        return {n: np.histogram(own.returns[shown == n], edges)[0].tolist() for n in names}

    failed = set(every.failures)
    failures = [label for label in labels if label in failed]
    return Histogram(edges.tolist(), failures, {side: counts(own) for side, own in sides.items()})


def examples_of(
    sample: Sample, risky: RiskyStarts | None = None, lost: Sequence[LostEpisode] = ()
) -> list[Example]:
    """None where seeds do not repeat episodes."""
    examples: dict[int, Example] = {}
    for example in _candidates(sample, risky, lost) if sample.seeds else ():
        examples.setdefault(example.seed, example)
    return list(examples.values())


def _candidates(
    sample: Sample, risky: RiskyStarts | None, lost: Sequence[LostEpisode]
) -> Iterator[Example]:
    returns, labels = sample.outcomes.returns, sample.outcomes.labels
    failures = sample.failure_endings

    def typical(label: str) -> Example:
        rows = np.flatnonzero(labels == label)
        row = rows[returns[rows].argsort()[len(rows) // 2]]
        words = f"A typical episode that ends as “{label}” returns {number(returns[row])}"
        return Example(sample.seeds[row], words, label in failures[:MAX_FILMS])

    yield from map(typical, failures[:MAX_ENDINGS])
    for place, own in enumerate(lost):
        words = (
            f"One of its largest losses: the policy ends as “{own.policy_ending}” with "
            f"{number(own.policy_return)}, where the "
            f"baseline ends as “{own.baseline_ending}” with {number(own.baseline_return)}"
        )
        yield Example(own.seed, words, not (place or failures))
    for place, seed in enumerate(risky.seeds[:MAX_SEEDS] if risky else ()):
        yield Example(seed, "A failure from a picked start", not (place or failures))
    if not lost:
        row = int(returns.argmin())
        words = f"The worst episode ends as “{labels[row]}” with {number(returns[row])}"
        yield Example(sample.seeds[row], words, not failures)
        yield from (
            typical(n) for n in ending_labels(sample.outcomes)[:MAX_ENDINGS] if n not in failures
        )
