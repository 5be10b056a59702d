"""Choosing the top states on episodes that the tests then leave out."""

import numpy as np
from scipy import special

from causaltraj.core.types import Array
from causaltraj.effects.interactions.factorial import MIN_EPISODES, Factorial, coin_slopes

CHOOSING_SHARE = 0.3
# A pair brings its two states in only if its z-score would be rare among so many pairs.
CHANCE_PAIRS = 2


def top_states(design: Factorial, top: int, seed: int) -> tuple[Array, Array]:
    """Their columns, and the episodes that played no part in choosing them."""
    n_episodes, n_states = design.met.shape
    if n_states <= top:
        return np.arange(n_states), np.arange(n_episodes)
    order = np.random.default_rng(seed).permutation(n_episodes)
    cut = CHOOSING_SHARE * n_episodes
    alone, together = evidence(design.select(order[: int(cut)]))
    first, second = np.triu_indices(n_states, 1)
    scores = together[first, second]
    best = np.argsort(-scores, kind="stable")[: max(1, top // 4)]
    least = -special.ndtri(CHANCE_PAIRS / 2 / max(int(np.count_nonzero(scores)), CHANCE_PAIRS))
    paired = [
        state for pair in best if scores[pair] > least for state in (first[pair], second[pair])
    ]
    chosen = list(dict.fromkeys([*paired, *np.argsort(-alone, kind="stable")]))
    return np.array(chosen[:top]), np.sort(order[int(cut) :])


def evidence(design: Factorial) -> tuple[Array, Array]:
    """Rough z-scores, without sign: [states] of each coin, [states, states] of each product."""
    coins = design.centred
    returns = design.returns - design.returns.mean()
    rest = returns - coins @ coin_slopes(design)
    squares = coins**2
    met = 1.0 * design.met
    alone = _ratio(coins.T @ returns, squares.sum(axis=0) * returns.var())
    # Either variance alone is too small in places: the first where noise differs between states,
    # the second where the two were seldom mutated together.
    plain = squares.T @ squares * rest.var()
    robust = squares.T @ (squares * rest[:, None] ** 2)
    together = _ratio(coins.T @ (coins * rest[:, None]), np.maximum(plain, robust))
    np.fill_diagonal(together, 0)
    return alone, together * (met.T @ met >= CHOOSING_SHARE * MIN_EPISODES)


def _ratio(total: Array, variance: Array) -> Array:
    return np.abs(total) / np.sqrt(np.where(variance > 0, variance, np.inf))
