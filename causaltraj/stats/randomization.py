"""Randomization tests: how often would redrawn coins line up with the outcomes this well?

The statistic of a group is the sum of score * (coin - chance). Its tail comes from a saddlepoint
approximation, so a p-value is not limited by a number of resamples.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from causaltraj.core.types import Array

NEWTON_STEPS = 60
TOLERANCE = 1e-8


class Coins(NamedTuple):
    """Independent coins, each with a score that does not depend on how any of them fell."""

    group: Array
    score: Array
    chance: Array
    heads: Array
    n_groups: int
    has_arms: bool = True  # if not, the coins are the signs of paired differences

    def where(self, selected: Array) -> "Coins":
        group, score, chance, heads = (values[selected] for values in self[:4])
        return Coins(group, score, chance, heads, *self[4:])

    def sum(self, values: Array) -> Array:
        return np.bincount(self.group, values, self.n_groups)


def arm_coins(
    state: Array, followed: Array, propensity: Array, outcome: Array, n_states: int
) -> Coins:
    """Coins whose statistic is the weighted contrast of each state's centred outcomes."""
    sizes = np.maximum(np.bincount(state, minlength=n_states), 1)
    centred = outcome - (np.bincount(state, outcome, n_states) / sizes)[state]
    centred[np.abs(centred) <= 1e-11 * np.abs(outcome).max(initial=0)] = 0  # rounding, not signal
    return Coins(state, centred / (propensity * (1 - propensity)), propensity, followed, n_states)


def sign_coins(group: Array, differences: Array, n_groups: int) -> Coins:
    """A fair coin for the sign of each paired difference."""
    fair = np.full(len(group), 0.5)
    return Coins(group, np.abs(differences), fair, differences > 0, n_groups, has_arms=False)


def p_values(coins: Coins) -> Array:
    """[groups] Twice the smaller tail; 1 for a group without coins."""
    coins = coins.where(coins.score != 0)
    group, score, chance, heads = coins[:4]
    spread = np.sqrt(coins.sum(score**2 * chance * (1 - chance)))
    signed = coins.sum(score * (heads - chance)) / np.where(spread > 0, spread, 1)
    # Scale each group to variance 1, and turn it so that its upper tail is the one wanted.
    score = score * np.where(signed < 0, -1, 1)[group] / spread[group]
    coins = coins._replace(score=score)
    observed = np.abs(signed)

    extreme = np.exp(coins.sum(np.log(np.where(score > 0, chance, 1 - chance))))
    at_edge = coins.sum(np.abs(score) * (heads != (score > 0))) < TOLERANCE
    inside = ~at_edge & (observed > 1e-3)
    tail = np.where(inside, _upper_tail(coins.where(inside[group]), observed, inside), 0.5)
    return np.minimum(1, 2 * np.where(at_edge, extreme, np.maximum(tail, extreme)))


def _upper_tail(coins: Coins, observed: Array, wanted: Array) -> Array:
    tilt = _saddlepoint(coins, observed, wanted)
    _, variance = _tilted_moments(coins, tilt)
    exponent = tilt[coins.group] * coins.score
    chance = coins.chance
    terms = np.logaddexp(np.log1p(-chance), np.log(chance) + exponent) - chance * exponent
    with np.errstate(all="ignore"):
        root = np.sqrt(2 * (tilt * observed - coins.sum(terms)))
        # Barndorff-Nielsen's r*, held under Chernoff's bound, which is tighter near the edge.
        approximate = special.ndtr(-(root + np.log(tilt * np.sqrt(variance) / root) / root))
        return np.fmin(np.fmin(approximate, np.exp(-(root**2) / 2)), 0.5)


def _tilted_moments(coins: Coins, tilt: Array) -> tuple[Array, Array]:
    tilted = special.expit(special.logit(coins.chance) + tilt[coins.group] * coins.score)
    mean = coins.sum(coins.score * (tilted - coins.chance))
    return mean, coins.sum(coins.score**2 * tilted * (1 - tilted))


def _saddlepoint(coins: Coins, observed: Array, searching: Array) -> Array:
    """The tilt that makes the observed value the mean: Newton's method inside a bracket."""
    tilt = observed.copy()
    low = np.zeros_like(observed)
    high = np.full_like(observed, np.inf)
    for _ in range(NEWTON_STEPS):
        mean, variance = _tilted_moments(coins, tilt)
        searching = searching & (np.abs(mean - observed) > TOLERANCE * observed)
        if not searching.any():
            break
        low = np.where(mean < observed, tilt, low)
        high = np.where(mean < observed, high, tilt)
        with np.errstate(all="ignore"):
            newton = np.minimum(tilt + (observed - mean) / variance, 4 * tilt)
        bracketed = np.where((low < newton) & (newton < high), newton, (low + high) / 2)
        tilt = np.where(searching, bracketed, tilt)
        coins = coins.where(searching[coins.group])
    return tilt


def normal_p_values(effect: Array, std_error: Array) -> Array:
    with np.errstate(invalid="ignore", divide="ignore"):
        return 2 * special.ndtr(-np.abs(effect) / std_error)


def uniformity_p_value(counts: Array) -> float:
    """Pearson's test that, in each row of [groups, choices] counts, all are equally likely."""
    expected = counts.mean(axis=1, keepdims=True)
    chi_squared = ((counts - expected) ** 2 / expected).sum()
    return float(special.chdtrc(len(counts) * (counts.shape[1] - 1), chi_squared))
