"""The one rule finder: coordinate ascent over each feature's range, as in PRIM, with round bounds.

What makes a rule good is the caller's business. Its score is in units of a log likelihood.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from causaltraj.core.types import Array
from causaltraj.models.rules import Condition, Rule

# Takes some rows, the bin of each, and the first and the end bin of each candidate range.
Objective = Callable[[Array, Array, Array, Array], Array]

# Quantiles are even in the middle, and reach far into the tails, where failures are.
TAILS = np.geomspace(0.0005, 0.02, 6)
QUANTILES = np.r_[TAILS, np.linspace(0.04, 0.96, 24), 1 - TAILS[::-1]]
FINER = np.linspace(-0.03, 0.03, 7)  # around a bound that the rule has already
MAX_LISTED, MAX_WHOLE = 48, 1000  # values of a whole feature: for all ranges, and for each alone
FEATURE_COST, BOUND_COST, DIGIT_COST = 1.0, 1.0, 0.3
SWEEPS_PER_CONDITION = 3
# A gain's score is its logarithm times this, so that a further feature must add some 4%.
GAIN_SCALE = 100
FIRST_LOSS_WEIGHT = 0.05


def best_rule(
    values: Array, objective: Objective, max_features: int, start: Rule | None = None
) -> Rule:
    """`values` is [rows, features]. The rule is empty if no condition was worth its cost."""
    rule = start or Rule()
    columns = np.ascontiguousarray(values.T, np.float32)
    feature_cost = FEATURE_COST + math.log(max(len(columns), 1))

    def cost(of: Rule) -> float:
        return sum(feature_cost + _bound_costs(np.array(own[1:])).sum() for own in of.conditions)

    def score(of: Rule) -> float:
        rows = np.flatnonzero(of.holds_in(values))
        return float(objective(rows, 0 * rows, np.zeros(1, int), np.ones(1, int))[0] - cost(of))

    best = score(rule)
    for _ in range(SWEEPS_PER_CONDITION * max_features):
        used = {own.feature: own for own in rule.conditions}
        inside = np.flatnonzero(rule.holds_in(values))
        moves = [(score(rule.without(feature)), rule.without(feature)) for feature in used]
        for feature in used if len(used) == max_features else range(len(columns)):
            others = rule.without(feature)
            rows = np.flatnonzero(others.holds_in(values)) if feature in used else inside
            if found := _best_range(columns[feature], rows, objective, used.get(feature)):
                narrowed = others.narrowed(Condition(feature, *found[1:]))
                moves.append((found[0] - cost(others) - feature_cost, narrowed))
        top, moved = max(moves, key=lambda move: move[0], default=(best, rule))
        if not top > best + 1e-9:
            break
        best, rule = top, Rule(tuple(sorted(moved.conditions)))
    return rule


def _best_range(
    column: Array, rows: Array, objective: Objective, present: Condition | None
) -> tuple[float, float, float] | None:
    """Its score less the cost of its bounds, and those."""
    rows = rows[np.isfinite(column[rows])]
    cuts = _cuts(np.sort(column[rows]), present)
    if not len(cuts):
        return None
    first, end = np.triu_indices(len(cuts) + 2, 1)
    is_open = (first == 0) * 1 + (end == len(cuts) + 1)
    is_tried = (is_open == 1) | (
        (is_open == 0) & ((end == first + 1) | (len(cuts) <= 2 * MAX_LISTED))
    )
    first, end = first[is_tried], end[is_tried]
    bounds = np.r_[-np.inf, cuts, np.inf]
    costs = _bound_costs(bounds)
    bins = cuts.astype(np.float32).searchsorted(column[rows])
    scores = objective(rows, bins, first, end) - costs[first] - costs[end]
    top = scores.argmax()
    return float(scores[top]), float(bounds[first[top]]), float(bounds[end[top]])


def _cuts(ordered: Array, present: Condition | None) -> Array:
    """Rising thresholds, each the roundest number that is nearer its quantile than the next."""
    distinct = ordered[np.diff(ordered, prepend=-np.inf) > 0].astype(float)
    if len(distinct) <= MAX_WHOLE and (distinct == distinct.round()).all():
        return distinct[:-1]
    if len(distinct) <= MAX_LISTED:
        return roundest(distinct[:-1], distinct[1:])
    own = np.array([bound for bound in (present or (0,))[1:] if math.isfinite(bound)])
    near = (ordered.searchsorted(own) / len(ordered))[:, None] + FINER
    shares = np.unique(np.r_[QUANTILES, near[(near > 0) & (near < 1)]])
    halfway = np.r_[shares[0] / 2, (shares[1:] + shares[:-1]) / 2, (1 + shares[-1]) / 2]
    ends = np.unique(ordered[(halfway * len(ordered)).astype(int)]).astype(float)
    cuts = np.unique(np.r_[roundest(ends[:-1], ends[1:]), own])
    return cuts[(cuts >= distinct[0]) & (cuts < distinct[-1])]


def roundest(lows: Array, highs: Array) -> Array:
    """From each low up to below its high, the number with the fewest digits."""
    found = []
    for low, high in zip(lows.tolist(), highs.tolist(), strict=True):
        coarsest = -math.floor(math.log10(max(abs(low), abs(high)))) - 1
        middles = (round((low + high) / 2, digits) for digits in range(coarsest, coarsest + 12))
        fits = (own for own in middles if low <= np.float32(own) < high)
        found.append(next(fits, low) + 0.0)
    return np.array(found)


def _bound_costs(bounds: Array) -> Array:
    """An open side is free. Whole numbers are as round as can be."""
    digits = [
        1 if own % 1 == 0 else len(f"{abs(own):.9e}".partition("e")[0].replace(".", "").rstrip("0"))
        for own in np.nan_to_num(bounds, posinf=0, neginf=0).tolist()
    ]
    return np.where(np.isfinite(bounds), BOUND_COST + DIGIT_COST * (np.array(digits) - 1), 0)


def range_sums(terms: Array, bins: Array, first: Array, end: Array) -> Array:
    totals = np.r_[0, np.bincount(bins, terms, end.max()).cumsum()]
    return totals[end] - totals[first]


def gainful_rules(
    values: Array, gains: Array, max_features: int, stages: Sequence[tuple[float, float]]
) -> Iterator[Rule]:
    """A rule with a large sum of predicted gains at each stage, found from the last one's.

    A stage has the weight of losses, and the power of the rule's size that divides the sum. A first
    one, in which losses count for little, finds also a small region of gains.
    """
    rule = Rule()
    for number, (weight, thrift) in enumerate([(FIRST_LOSS_WEIGHT, stages[0][1]), *stages]):
        terms = np.where(gains > 0, gains, weight * gains)
        rule = best_rule(values, _log_total(terms, thrift), max_features, rule)
        yield from [rule] * bool(number)


def _log_total(terms: Array, thrift: float) -> Objective:
    def objective(rows: Array, bins: Array, first: Array, end: Array) -> Array:
        totals = range_sums(terms[rows], bins, first, end)
        totals /= np.maximum(range_sums(np.ones(len(rows)), bins, first, end), 1) ** thrift
        return np.where(totals > 0, GAIN_SCALE * np.log(np.maximum(totals, 1e-300)), -np.inf)

    return objective
