"""Confidence intervals for a mean and for a rate."""

import math

import numpy as np
from scipy import special

from causaltraj.core.types import Array
from causaltraj.stats.paired import t_quantile


def mean_interval(values: Array, level: float) -> tuple[float, float]:
    """At each end, the more cautious of Student's interval and Hall's for skewed data."""
    n = len(values)
    if n < 2:
        return math.nan, math.nan
    mean = float(values.mean())
    if not np.ptp(values):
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
