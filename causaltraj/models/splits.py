"""Finding a condition: the best threshold on one feature, then turned toward further ones.

The turning is the coordinate search of CART-LC (Breiman et al., 1984), limited to a few terms.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from causaltraj.core.types import Array
from causaltraj.models.trees import Terms

MAX_SUMMED_FEATURES = 24
COARSE_STEPS = (-2.0, -0.7, -0.25, 0.25, 0.7, 2.0)  # in spreads of the sum so far
FINE_STEPS = (-0.4, -0.15, -0.05, 0.05, 0.15, 0.4)
REFINEMENTS = 2

# Takes the running sums [candidates, cuts, statistics] below each cut, and their totals.
Criterion = Callable[[Array, Array], Array]


class Wordiness(NamedTuple):
    """How much a tree may say."""

    max_terms: int = 3
    # A further term must raise the gain by this factor, or it only makes the rule harder to read.
    min_improvement: float = 1.03
    max_depth: float = np.inf

    def gain(self, cut: "Cut") -> float:
        return cut.gain / self.min_improvement ** (len(cut.terms) - 1)


class Cut(NamedTuple):
    gain: float
    terms: Terms
    threshold: float


def variance_reduction(min_weight: float) -> Criterion:
    """The statistics are a weight and the weighted targets. On one-hot targets this is Gini's."""

    def gain(below: Array, total: Array) -> Array:
        weight = below[..., 0]
        rest = total[0] - weight
        gaps = below[..., 1:] - weight[..., None] * (total[1:] / total[0])
        gains = np.einsum("...k,...k", gaps, gaps) * total[0] / np.maximum(weight * rest, 1e-12)
        return np.where((weight >= min_weight) & (rest >= min_weight), gains, -np.inf)

    return gain


def loss_saved(below: Array, total: Array) -> Array:
    """The statistic is a row's loss above less its loss below, and the gain is over one branch."""
    return below[..., 0] - max(total[0], 0)


def best_cut(
    values: Array,
    statistics: Array,
    criterion: Criterion,
    summable: Array,
    wordiness: Wordiness,
    start: Terms = (),
) -> Cut | None:
    """Of [rows, features] and [rows, statistics]. Only `summable` features may enter a sum."""
    spreads = values.std(axis=0)
    varying = np.flatnonzero(np.ptp(values, axis=0) > 0)
    if not len(varying):
        return None
    columns = (values[:, varying] / spreads[varying]).T.astype(np.float32)
    axes = np.eye(len(varying), dtype=np.float32)
    if criterion is loss_saved:  # Which side is above matters there.
        axes = np.vstack([axes, -axes])

    def scan(directions: Array) -> tuple[Array, Array]:
        return _scan(directions @ columns, statistics, criterion)

    def cut(direction: Array, gain: float, threshold: float) -> Cut:
        used = np.flatnonzero(direction)
        leader = np.abs(direction[used]).argmax()
        used = np.r_[used[leader], np.delete(used, leader)]
        weights = direction[used] / spreads[varying[used]]
        terms = zip(varying[used].tolist(), (weights / abs(weights[0])).tolist(), strict=True)
        return Cut(float(gain), tuple(terms), float(threshold / abs(weights[0])))

    gains, thresholds = scan(axes)
    best = cut(axes[gains.argmax()], gains.max(), thresholds[gains.argmax()])
    ranked = [n for n in np.argsort(-gains, kind="stable") if summable[varying[n % len(varying)]]]
    if wordiness.max_terms > 1 and ranked and np.isfinite(best.gain):
        allowed = list(dict.fromkeys(n % len(varying) for n in ranked))[:MAX_SUMMED_FEATURES]
        weights = dict(start)
        own = np.array([weights.get(f, 0) * spreads[f] for f in varying.tolist()], np.float32)
        for direction in [axes[ranked[0]], *[own] * bool(np.count_nonzero(own) > 1)]:
            found = cut(*_turned(direction, scan, allowed, wordiness))
            best = max(best, found, key=wordiness.gain)
    return best if np.isfinite(best.gain) else None


def _turned(
    direction: Array,
    scan: Callable[[Array], tuple[Array, Array]],
    allowed: list[int],
    wordiness: Wordiness,
) -> tuple[Array, float, float]:
    max_terms, min_improvement, _ = wordiness
    (gain,), (threshold,) = scan(direction[None])
    identity = np.eye(len(direction), dtype=np.float32)
    for is_adding in [True] * (max_terms - 1) + [False] * REFINEMENTS:
        used = np.flatnonzero(direction).tolist()
        features = [f for f in allowed if f not in used] if is_adding else used
        if not features or len(used) == (max_terms if is_adding else 1):
            continue
        steps = np.array(COARSE_STEPS if is_adding else FINE_STEPS, np.float32)
        steps *= np.linalg.norm(direction)
        trials = direction + np.kron(identity[features], steps[:, None])
        gains, thresholds = scan(trials)
        best = gains.argmax()
        if gains[best] > gain * (min_improvement if is_adding and gain > 0 else 1):
            direction = trials[best]
            gain = gains[best]
            threshold = thresholds[best]
    return direction, gain, threshold


def _scan(sums: Array, statistics: Array, criterion: Criterion) -> tuple[Array, Array]:
    """For each row of [candidates, rows], the best gain and its threshold."""
    order = np.argsort(sums, axis=1)
    ordered = np.take_along_axis(sums, order, axis=1)
    below = np.cumsum(statistics[order[:, :-1]], axis=1)
    gains = criterion(below, statistics.sum(axis=0))
    gains = np.where(ordered[:, 1:] > ordered[:, :-1], gains, -np.inf)
    best = gains.argmax(axis=1)
    each = np.arange(len(sums))
    return gains[each, best], (ordered[each, best].astype(float) + ordered[each, best + 1]) / 2
