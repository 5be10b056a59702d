"""Tests of "no worse than a tolerance" that stay valid though they are looked at repeatedly."""

import math
from collections.abc import Iterator

import numpy as np

from causaltraj.core.types import Array
from causaltraj.stats.intervals import MIN_EPISODES, skewed_interval

BETTER, NO_WORSE, WORSE, UNDECIDED = "better", "no worse", "worse", "undecided"
FIRST_LOOK = 32
MAX_LOOKS = 10
MAX_PAIRS = 16_384  # by default
# Rare disasters have mostly not shown before this, and a sample without them looks too good.
MIN_PAIRS_TO_PASS = 256
RETURN_TAIL = 0.004  # at each of at most MAX_LOOKS
RATE_TAIL = 0.025  # at all looks together
# An outcome with the chance UNSEEN / n is missing from n episodes one time in forty.
UNSEEN = 3.7
BETS = np.array([0.99, 0.9, 0.7, 0.5, 0.3, 0.15, 0.08, 0.04])  # shares of the wealth


def looks(max_pairs: int, first: int = FIRST_LOOK) -> Iterator[int]:
    """The numbers of pairs at which the tests are made."""
    count = first
    while count < max_pairs:
        yield count
        count *= 2
    yield max_pairs


def return_bounds(differences: Array, span: float) -> tuple[float, float]:
    """Bounds on the mean difference. `span` is the range of the returns that are known to occur.

    They are wide enough for an outcome anywhere in that range that has not come up yet.
    """
    if len(differences) < MIN_EPISODES:
        return -math.inf, math.inf
    low, high = skewed_interval(differences, 1 - 2 * RETURN_TAIL)
    mean = float(differences.mean())
    margin = UNSEEN * span / len(differences)
    return max(min(low, mean - margin), -span), min(max(high, mean + margin), span)


def rate_bounds(differences: Array, n_rates: int = 1) -> tuple[float, float]:
    """A confidence sequence for the mean of differences that are -1, 0 or 1.

    It holds at all sample sizes at once (testing by betting: Waudby-Smith and Ramdas, 2024). Any
    of `n_rates` can show a rise, so they share the lower tail. To rule one out, all must.
    """
    counts = np.array([(differences == value).sum() for value in (-1, 0, 1)])
    return _betting_bound(counts, RATE_TAIL / n_rates), -_betting_bound(counts[::-1], RATE_TAIL)


def _betting_bound(counts: Array, tail: float) -> float:
    """The largest mean that a gambler refutes by betting that the differences are higher."""
    low = -1.0
    high = 1.0
    for _ in range(40):
        mean = (low + high) / 2
        payoffs = (np.array([-1, 0, 1]) - mean) / (1 + mean)
        log_wealth = np.log1p(BETS[:, None] * payoffs) @ counts
        if np.logaddexp.reduce(log_wealth) - math.log(len(BETS)) >= -math.log(tail):
            low = mean
        else:
            high = mean
    return low


def verdict_of(low: float, high: float, tolerance: float, pairs: int) -> str:
    """From bounds on a gain. A change within the tolerance counts as none, either way."""
    if high < -tolerance:
        return WORSE
    if pairs < MIN_PAIRS_TO_PASS or low < -tolerance:
        return UNDECIDED
    return BETTER if low > tolerance else NO_WORSE


def joint_verdict(*verdicts: str) -> str:
    """One measure can make it worse, and all must be clear for it to pass."""
    return next(verdict for verdict in (WORSE, UNDECIDED, BETTER, NO_WORSE) if verdict in verdicts)
