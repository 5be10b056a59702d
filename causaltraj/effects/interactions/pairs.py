"""The interaction of two states' coins, from the four ways that they can fall."""

import math
from dataclasses import replace
from itertools import combinations, product
from typing import Any

import numpy as np
from scipy import special

from causaltraj.effects.interactions.factorial import MIN_EPISODES, Factorial, coin_slopes
from causaltraj.stats.multiplicity import DISCOVERY_LEVEL, q_values
from causaltraj.stats.paired import t_quantile

# By whether the policy is followed in the first state and in the second.
CELLS = {
    (True, True): "mean_both",
    (True, False): "mean_state_only",
    (False, True): "mean_other_only",
    (False, False): "mean_neither",
}
MIN_IN_CELL = 2


def pair_rows(design: Factorial, level: float) -> list[dict[str, Any]]:
    """A row for each pair that enough episodes met together, the clearest first."""
    slopes = coin_slopes(design)
    rows = []
    rest = design.returns - design.centred @ slopes
    for pair in map(list, combinations(range(len(design.keys)), 2)):
        both = design.select(states=pair)
        # The other states' coins have mean 0 in every cell, so taking them out only removes noise.
        both = replace(both, returns=rest + both.centred @ slopes[pair])
        if found := _interaction(both, level):
            rows.append({"state": both.keys[0], "other": both.keys[1], **found})
    for row, q_value in zip(rows, q_values(np.array([r["p_value"] for r in rows])), strict=True):
        kind = "substitutes" if row["interaction"] < 0 else "complements"
        is_clear = q_value < DISCOVERY_LEVEL and row["ci_low"] * row["ci_high"] > 0
        row |= {"q_value": q_value, "kind": kind if is_clear else ""}
    return sorted(rows, key=lambda row: (row["p_value"], -abs(row["interaction"])))


def _interaction(pair: Factorial, level: float) -> dict[str, Any] | None:
    """An episode that never met a state stands in both of its arms, since that coin did nothing.

    Whether an episode meets at least one of the two depends on neither coin, so the others are left
    out, and count as a share with no interaction. Choosing those that met both would bias it.
    """
    n_both = int(pair.met.all(axis=1).sum())
    is_touched = pair.met.any(axis=1)
    if n_both < MIN_EPISODES:
        return None
    share = is_touched.mean()
    n_episodes = len(pair.returns)
    pair = pair.select(is_touched)
    returns = pair.returns
    ends = np.array([pair.returns.min(), pair.returns.max()])
    means = {}
    sizes = []
    influence = np.zeros(len(returns))
    unseen = 0.0
    for arms in product((True, False), repeat=2):
        inverse = 1 / np.where(arms, pair.propensity, 1 - pair.propensity)
        weight = np.where(pair.met, (pair.followed == arms) * inverse, 1.0).prod(axis=1)
        if np.count_nonzero(weight) < MIN_IN_CELL:
            return None
        mean = np.average(returns, weights=weight)
        total = weight.sum()
        influence += (1 if arms[0] == arms[1] else -1) * weight * (returns - mean) / total
        # Half an episode at each end of the range: a few equal returns prove little.
        unseen += np.sum((inverse.prod(axis=1).mean() * (ends - mean) / total) ** 2) / 2
        means[CELLS[arms[0], arms[1]]] = mean
        sizes.append(total**2 / np.sum(weight**2))
    within = np.dot(list(means.values()), [1, -1, -1, 1])
    within *= abs(within) > 1e-11 * np.abs(ends).max()
    variance = share**2 * (np.sum(influence**2) + unseen)
    error = math.sqrt(variance + within**2 * share * (1 - share) / n_episodes)
    estimate = share * within
    degrees = max(min(sizes) - 1, 1)
    margin = t_quantile(level, degrees) * error
    return {
        "interaction": estimate,
        "ci_low": estimate - margin,
        "ci_high": estimate + margin,
        "p_value": 2 * special.stdtr(degrees, -abs(estimate) / error) if error else 1.0,
        "episodes": n_both,
        **means,
    }
