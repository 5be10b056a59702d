"""The randomization test, given how many coins fell each way.

Among all throws with the observed arm sizes, how many line up with the outcomes this well? With
one propensity that is a permutation test. The tail is Skovgaard's double saddlepoint
approximation, so a p-value is not limited by a number of resamples.
"""

import numpy as np
from scipy import special

from causaltraj.core.types import Array
from causaltraj.stats.randomization import Coins

NEWTON_STEPS = 50
HALVINGS = 20
LONGEST_STEP = 5.0
TOLERANCE = 1e-9


def permutation_p_values(coins: Coins) -> Array:
    """[groups] Twice the smaller tail; 1 for a group that lacks an arm or any spread."""
    size = coins.sum(np.ones(len(coins.group)))
    n_heads = coins.sum(coins.heads)
    has_both = (n_heads > 0) & (n_heads < size)
    coins = _standardized(_given_arm_sizes(coins.where(has_both[coins.group])))
    observed = coins.sum(coins.score * (coins.heads - coins.chance))
    largest, least_gap, floor = _extremes(coins, size, n_heads)
    at_edge = (observed > largest - 1e-7) & (observed > 0)
    # Half a step back corrects for continuity, where the outcomes take few values.
    target = observed - least_gap / 2
    inside = ~at_edge & (target > 0.02)
    tail = np.where(inside, _upper_tail(coins.where(inside[coins.group]), target, inside), 0.5)
    tail = np.where(at_edge, floor, np.maximum(tail, floor))
    return np.where(has_both, np.minimum(1, 2 * tail), 1)


def _given_arm_sizes(coins: Coins) -> Coins:
    """Shift each group's log odds until the observed count is the mean. The test stays the same."""
    n_heads = coins.sum(coins.heads)
    logit = special.logit(coins.chance)
    for _ in range(NEWTON_STEPS):
        chance = special.expit(logit)
        gap = n_heads - coins.sum(chance)
        if np.abs(gap).max(initial=0) < TOLERANCE:
            break
        step = gap / np.maximum(coins.sum(chance * (1 - chance)), 1e-300)
        logit = logit + np.clip(step, -1, 1)[coins.group]
    return coins._replace(chance=special.expit(logit))


def _standardized(coins: Coins) -> Coins:
    """Scores whose sum over heads has mean 0 and variance 1, turned so that it is positive."""
    group = coins.group
    variance = coins.chance * (1 - coins.chance)
    centre = coins.sum(variance * coins.score) / np.maximum(coins.sum(variance), 1e-300)
    score = coins.score - centre[group]
    spread = np.sqrt(coins.sum(variance * score**2))
    is_constant = spread <= 1e-9 * np.abs(centre)
    signs = np.sign(coins.sum(score * (coins.heads - coins.chance)))
    return coins._replace(
        score=score * np.where(is_constant, 0, signs / np.where(is_constant, 1, spread))[group]
    )


def _extremes(coins: Coins, size: Array, n_heads: Array) -> tuple[Array, Array, Array]:
    """The largest possible statistic, the least gap between scores, and the largest's chance."""
    coins = coins.where(np.lexsort((-coins.score, coins.group)))
    group, score, chance = coins[:3]
    starts = np.searchsorted(group, np.arange(coins.n_groups))
    is_top = np.arange(len(group)) - starts[group] < n_heads[group]
    gaps = -np.diff(score)
    least_gap = np.full(coins.n_groups, np.inf)
    counted = (np.diff(group) == 0) & (gaps > 1e-9)
    np.minimum.at(least_gap, group[1:][counted], gaps[counted])

    tied = np.abs(score - score[starts[group] + n_heads[group].astype(int) - 1]) <= 1e-9
    log_untied = coins.sum(~tied * np.log(np.where(is_top, chance, 1 - chance)))
    n_tied = coins.sum(tied)
    top_tied = coins.sum(tied & is_top)
    log_tied = _binomial_log_chance(
        top_tied, n_tied, coins.sum(tied * chance) / np.maximum(n_tied, 1)
    )
    # Unequal chances make the count likelier than this, so the floor errs upward.
    log_count = _binomial_log_chance(n_heads, size, n_heads / np.maximum(size, 1))
    floor = np.exp(np.minimum(log_untied + log_tied - log_count, 0))
    return coins.sum(score * (is_top - chance)), np.nan_to_num(least_gap, posinf=0), floor


def _binomial_log_chance(heads: Array, coins: Array, chance: Array) -> Array:
    """As `scipy.stats.binom.logpmf`, whose import would double the time of a quick verb."""
    ways = -np.log1p(coins) - special.betaln(coins - heads + 1, heads + 1)
    return ways + special.xlogy(heads, chance) + special.xlog1py(coins - heads, -chance)


def _upper_tail(coins: Coins, target: Array, wanted: Array) -> Array:
    tilts = _saddlepoint(coins, target, wanted)
    _, (both_scores, mixed, both_counts) = _derivatives(coins, tilts, target)
    with np.errstate(all="ignore"):
        root = np.sqrt(-2 * _objective(coins, tilts, target))
        information = (both_scores * both_counts - mixed**2) / coins.sum(
            coins.chance * (1 - coins.chance)
        )
        # Barndorff-Nielsen's r*.
        tail = special.ndtr(-(root + np.log(tilts[0] * np.sqrt(information) / root) / root))
    return np.fmin(tail, 0.5)


def _objective(coins: Coins, tilts: Array, target: Array) -> Array:
    """The centred cumulant function less the tilt times the target. `tilts` is [2, groups]."""
    exponent = tilts[0][coins.group] * coins.score + tilts[1][coins.group]
    chance = coins.chance
    terms = np.logaddexp(np.log1p(-chance), np.log(chance) + exponent) - chance * exponent
    return coins.sum(terms) - tilts[0] * target


def _derivatives(coins: Coins, tilts: Array, target: Array) -> tuple[Array, Array]:
    group, score, chance = coins[:3]
    tilted = special.expit(special.logit(chance) + tilts[0][group] * score + tilts[1][group])
    shift = tilted - chance
    variance = tilted * (1 - tilted)
    gradient = np.array([coins.sum(score * shift) - target, coins.sum(shift)])
    return gradient, np.array([coins.sum(variance * score**power) for power in (2, 1, 0)])


def _saddlepoint(coins: Coins, target: Array, searching: Array) -> Array:
    """Minimize the convex objective by Newton's method, halving each step until it descends."""
    tilts = np.zeros((2, coins.n_groups))
    value = np.zeros(coins.n_groups)
    for _ in range(NEWTON_STEPS):
        gradient, (a, b, c) = _derivatives(coins, tilts, target)
        with np.errstate(all="ignore"):
            step = -np.array(
                [c * gradient[0] - b * gradient[1], a * gradient[1] - b * gradient[0]]
            ) / (a * c - b**2)
            searching = (
                searching
                & (-(step * gradient).sum(axis=0) > TOLERANCE)
                & np.isfinite(step).all(axis=0)
            )
        if not searching.any():
            break
        coins = coins.where(searching[coins.group])
        step = np.where(searching, step, 0)
        step /= np.maximum(1, np.abs(step[0]) / (LONGEST_STEP + np.abs(tilts[0])))
        trying = searching
        for _ in range(HALVINGS):
            reached = _objective(coins.where(trying[coins.group]), tilts + step, target)
            descends = trying & (reached <= value)
            tilts = tilts + step * descends
            value = np.where(descends, reached, value)
            trying = trying & ~descends
            step = step / 2
            if not trying.any():
                break
        searching = searching & ~trying
    return tilts
