"""Confidence intervals for a mean, a rate, and the difference of two that are paired."""

import math

import numpy as np
from scipy import special

from causaltraj.core.types import Array
from causaltraj.stats.paired import t_quantile

MIN_EPISODES = 30  # Fewer often miss an end of the range, on which an interval rests.
NO_INTERVAL = math.nan, math.nan


def mean_interval(values: Array, level: float) -> tuple[float, float]:
    """Within the range of the values. There is none if they are few, or all alike."""
    if len(values) < MIN_EPISODES or not np.ptp(values):
        return NO_INTERVAL
    return _within(values, values.min(), values.max(), level)


def difference_interval(differences: Array, level: float) -> tuple[float, float]:
    """Of paired episodes. A difference that came up could come up the other way round."""
    if len(differences) < MIN_EPISODES or not differences.any():
        return NO_INTERVAL
    largest = np.abs(differences).max()
    return _within(differences, -largest, largest, level)


def unpaired_interval(before: Array, after: Array, level: float) -> tuple[float, float]:
    """For the difference of two means, from each one's distances to its bounds (Newcombe, 1998)."""
    both = np.r_[before, after]
    if min(len(before), len(after)) < MIN_EPISODES or not np.ptp(both):
        return NO_INTERVAL
    (down, up), (below, above) = (
        np.subtract(_within(side, both.min(), both.max(), level), side.mean())
        for side in (before, after)
    )
    gain = float(after.mean() - before.mean())
    return gain - math.hypot(below, up), gain + math.hypot(above, down)


def _within(values: Array, lowest: float, highest: float, level: float) -> tuple[float, float]:
    """At each end the most cautious of three intervals, but no further than the range."""
    low, high = bounded_interval(values, lowest, highest, level)
    skewed_low, skewed_high = skewed_interval(values, level)
    return float(max(min(low, skewed_low), lowest)), float(min(max(high, skewed_high), highest))


def bounded_interval(
    values: Array, lowest: float, highest: float, level: float
) -> tuple[float, float]:
    """Gaffke's interval for a mean in a known range. On 0 and 1 it is Clopper and Pearson's.

    Each bound is a quantile of the Bayesian bootstrap, with one more value at that end.
    """
    tail = (1 + level) / 2
    low = -_bootstrap_quantile(-np.r_[values, lowest], tail)
    return low, _bootstrap_quantile(np.r_[values, highest], tail)


def _bootstrap_quantile(values: Array, share: float) -> float:
    """Of a mean with Dirichlet weights, from the beta distribution that has its two moments."""
    lowest = float(values.min())
    if not (span := float(np.ptp(values))):
        return lowest
    scaled = (values - lowest) / span
    mean = scaled.mean()
    size = (len(values) + 1) * mean * (1 - mean) / scaled.var() - 1
    return lowest + span * float(special.betaincinv(size * mean, size * (1 - mean), share))


def skewed_interval(values: Array, level: float) -> tuple[float, float]:
    """At each end, the more cautious of Student's interval and Hall's for skewed data."""
    n = len(values)
    mean = float(values.mean())
    if not values.std():
        return mean, mean
    std_error = float(values.std(ddof=1)) / math.sqrt(n)
    skewness = float(np.mean(((values - mean) / values.std()) ** 3))
    quantile = t_quantile(level, n - 1)
    below = max(quantile, _hall_quantile(quantile, skewness, n))
    above = max(quantile, -_hall_quantile(-quantile, skewness, n))
    return mean - below * std_error, mean + above * std_error


def _hall_quantile(quantile: float, skewness: float, n: int) -> float:
    """The inverse of the cubic transformation in Hall (1992), which removes a t's skewness."""
    a = skewness / (3 * math.sqrt(n))
    if abs(a) < 1e-9:
        return quantile
    return (math.cbrt(1 + 3 * a * (quantile - a / 2)) - 1) / a


def rate_interval(count: int, n: int, level: float) -> tuple[float, float]:
    """Clopper and Pearson's exact interval."""
    tail = (1 - level) / 2
    low = special.betaincinv(count, n - count + 1, tail) if count else 0.0
    high = special.betaincinv(count + 1, n - count, 1 - tail) if count < n else 1.0
    return float(low), float(high)


def is_commoner(these: Array, those: Array, error_rate: float) -> bool:
    """Of two sets of flags, by Fisher's exact test."""
    total = these.sum() + those.sum()
    hits = np.arange(these.sum(), min(total, len(these)) + 1)
    ways = _log_choose(len(these), hits) + _log_choose(len(those), total - hits)
    return bool(np.exp(ways - _log_choose(len(these) + len(those), total)).sum() < error_rate)


def _log_choose(n: int, k: Array) -> Array:
    return np.asarray(-np.log(n + 1) - special.betaln(n - k + 1, k + 1))


def rise_score(differences: Array, rise: float) -> float:
    """Tango's z for a rate that rises by more than `rise`. The pairs differ by -1, 0 or 1."""
    n = len(differences)
    more = int((differences > 0).sum())
    fewer = int((differences < 0).sum())
    # The likeliest share of pairs with one fewer, if the rise is just that.
    b = (2 * n - more + fewer) * rise - more - fewer
    share = (math.sqrt(b**2 + 8 * n * fewer * rise * (1 - rise)) - b) / (4 * n) if n else 0.0
    variance = n * (2 * share + rise * (1 - rise))
    return (more - fewer - n * rise) / math.sqrt(variance) if variance > 0 else 0.0
