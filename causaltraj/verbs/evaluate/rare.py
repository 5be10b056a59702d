"""Rare failures: playing on until their rate is known, and the starts from which they come."""

import sys
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from scipy import special

from causaltraj.core.errors import InputError
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.first_step import names_of_features
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.rollout.service import Groups, Rollouts
from causaltraj.stats.intervals import is_commoner
from causaltraj.trials.starts import Screener, leads_in, risky_rule
from causaltraj.verbs.evaluate import sentences
from causaltraj.verbs.evaluate.evaluation import RiskyStarts

LEAST_EPISODES = 100
FEW_FAILURES = 0.02
MAX_SCREENED_AGAIN = 20_000  # of the sample's own episodes, on each side of the split
MAX_INSIDE = 400
HUNTING_SHARE = 0.55
ERROR_RATE = 0.05


def failures_needed(factor: float, level: float) -> int:
    """With so many, the interval is within the factor on each side, however low the rate is."""
    tail = (1 - level) / 2

    def is_enough(count: int) -> bool:
        low, high = special.gammaincinv([count, count + 1], [tail, 1 - tail])
        return bool(max(count / low, high / count) <= factor)

    return bisect_left(range(2**40), True, lo=1, key=is_enough)


@dataclass(frozen=True)
class InverseSampling:
    """Stop at a set number of failures. Clopper and Pearson's interval holds under that rule."""

    factor: float
    level: float
    announces: bool
    most: int | None = None  # episodes, if the user set that

    @property
    def needed(self) -> int:
        return failures_needed(self.factor, self.level)

    def foretell(self, first: Outcomes, steps_left: int) -> None:
        if np.isnan(first.failed).any():
            raise InputError(
                f"--precision is of the failure rate. {sentences.unnamed_sentences(first)[0]}"
            )
        if self.announces and len(first) and first.failed.sum() < self.needed:
            cost = sentences.cost_sentence(self, float(first.steps.mean()), steps_left)
            print(cost, file=sys.stderr, flush=True)

    def play(
        self, so_far: Outcomes, most: int, least: int, play: Callable[[int, int], Groups]
    ) -> Groups:
        """`play` takes the numbers of the first episode and of the one after the last.

        Its results each begin with their outcomes. `least` episodes take no longer than one.
        """
        results = []
        done, failures = len(so_far), int(so_far.failed.sum())
        while done < most and (failures < self.needed or done < LEAST_EPISODES):
            expected = (self.needed - failures) * done / (failures + 1)
            count = min(int(max(min(expected / 2, done), LEAST_EPISODES, least)), most - done)
            found, unfinished = play(done, done + count)
            results += found
            played = Outcomes.joined(own[0] for own in found)
            done, failures = done + len(played), failures + int((played.failed == 1).sum())
            if unfinished is not None or len(played) < count:
                return Groups(results, unfinished)
        return Groups(results)

    def stopped(self, outcomes: Outcomes) -> Outcomes:
        """Without the episodes that were under way beyond the last failure."""
        last = np.flatnonzero(outcomes.failed == 1)[self.needed - 1 : self.needed]
        return outcomes.first(max(int(last[0]) + 1, LEAST_EPISODES)) if len(last) else outcomes


def are_few(outcomes: Outcomes) -> bool:
    return bool(outcomes.failed.mean() <= FEW_FAILURES)


def risky_starts(rollouts: Rollouts, first: EpisodeSeed, sample: Outcomes) -> RiskyStarts | None:
    """The sample's first failures are the leads, and its later episodes give the rate outside.

    None if the starts do not differ.
    """
    features = rollouts.system.readable_features
    if features is None or rollouts.budget.left < LEAST_EPISODES:
        return None
    names = names_of_features(rollouts, first.replayable(0), features)
    screener = Screener(rollouts, features, len(names))
    if not np.ptp(
        screener.starts(islice(first.replayables(), LEAST_EPISODES - 1)).values, axis=0
    ).any():
        return None
    steps = rollouts.budget.left
    failed = sample.failed == 1
    split = leads_in(failed)
    most = min(MAX_SCREENED_AGAIN, steps // 10)
    start, stop = max(0, split - most), min(len(sample), split + most)
    known = screener.starts(islice(first.replayables(start), split - start))
    later = screener.starts(islice(first.replayables(split), stop - split))
    hunted = screener.hunt(
        known._replace(failed=failed[start:split]),
        first.stream(Purpose.SEARCH).replayables(),
        HUNTING_SHARE * rollouts.budget.left,
        sample.steps[:split][failed[:split]],
    )
    examples = hunted.failing[int(failed[start:split].sum()) :]
    tried = len(hunted.seeds) - len(known.seeds)
    found = RiskyStarts(tried, [seed.reset_seed() for seed in examples])
    if (rule := risky_rule(hunted)) is None:
        return found
    pool = screener.pool(first.stream(Purpose.TUNING).replayables(), 2 * rollouts.budget.left)
    rows = np.flatnonzero(rule.holds_in(pool.values))
    inside = screener.played(pool.take(rows[:MAX_INSIDE]), rollouts.budget.left)
    is_inside = rule.holds_in(later.values)
    counts = np.r_[inside.failed, failed[split:stop][is_inside]], failed[split:stop][~is_inside]
    found = RiskyStarts(
        tried + len(inside.seeds), [s.reset_seed() for s in examples + inside.failing]
    )
    if not is_commoner(*counts, ERROR_RATE):
        return found
    return replace(
        found,
        rule=rollouts.system.vocabulary(features, names, pool.values).words(rule),
        share=len(rows) / len(pool.seeds),
        inside=len(counts[0]),
        inside_failures=int(counts[0].sum()),
        outside=len(counts[1]),
        outside_failures=int(counts[1].sum()),
    )
