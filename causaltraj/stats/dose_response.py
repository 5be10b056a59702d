"""Where a rising dose-response curve crosses zero. Nothing is assumed but that it rises."""

import math

import numpy as np
from scipy import special

from causaltraj.core.types import Array


def fitted_curve(doses: Array, values: Array, at_zero: float) -> tuple[Array, Array]:
    """The points of a centred isotonic regression (Oron and Flournoy, 2017), from the dose 0 on."""
    from scipy.optimize import isotonic_regression

    distinct, place, counts = np.unique(doses, return_inverse=True, return_counts=True)
    fit = isotonic_regression(np.bincount(place, values) / counts, weights=counts)
    starts = fit.blocks[:-1]
    centres = np.exp(np.add.reduceat(counts * np.log(distinct), starts) / fit.weights)
    # Equal means are no violation of the order, and keep their own doses.
    means = np.bincount(place, values) / counts
    is_flat = np.maximum.reduceat(means, starts) - np.minimum.reduceat(means, starts) < 1e-9
    firsts = np.where(is_flat, distinct[starts], centres)
    lasts = np.where(is_flat, distinct[fit.blocks[1:] - 1], centres)
    points = np.column_stack([firsts, lasts]).ravel()
    return np.r_[0, points], np.r_[at_zero, np.maximum(fit.x[starts].repeat(2), at_zero)]


def crossing(doses: Array, values: Array, at_zero: float) -> float:
    """The dose at which the fitted curve reaches 0. Infinite if it stays below."""
    points, heights = fitted_curve(doses, values, at_zero)
    if heights[-1] < 0:
        return math.inf
    after = int((heights >= 0).argmax())
    return float(np.interp(0, heights[after - 1 : after + 1], points[after - 1 : after + 1]))


def shown_below(doses: Array, values: Array, highest: float, tail: float) -> Array:
    """The doses whose mean value is shown to be negative, with that error rate for each test.

    The mean at a dose is at most that over any stretch of doses from it upward. Each stretch gets
    Gaffke's test, which allows for one more value: its own highest, or `highest` if that is more.
    """
    order = np.argsort(doses, kind="stable")
    distinct, starts = np.unique(doses[order], return_index=True)
    values = values[order]
    is_stretch = np.triu(np.ones((len(distinct),) * 2, bool))  # by its first and its last dose

    def over_stretches(join: np.ufunc, terms: Array, blank: float) -> Array:
        return join.accumulate(np.where(is_stretch, join.reduceat(terms, starts), blank), axis=1)

    top = np.maximum(over_stretches(np.maximum, values, -np.inf), highest)
    bottom = over_stretches(np.minimum, values, np.inf)
    count, total, squares = (over_stretches(np.add, values**n, 0) + top**n for n in range(3))
    with np.errstate(all="ignore"):
        span = top - bottom
        mean = (total / count - bottom) / span
        variance = (squares / count - (total / count) ** 2) / span**2
        size = (count + 1) * mean * (1 - mean) / variance - 1
        chance = special.betainc(size * mean, size * (1 - mean), (-bottom / span).clip(0, 1))
    return distinct[(is_stretch & (chance > 1 - tail)).any(axis=1)]


def shown_above(doses: Array, values: Array, lowest: float, tail: float) -> Array:
    return -shown_below(-doses, -values, -lowest, tail)
