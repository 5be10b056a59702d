"""Rankings from the Markov model: `impact:markov` and `elimination`."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from causaltraj.core.types import Array
from causaltraj.effects.inference.randomization import row_coins
from causaltraj.effects.markov_model import MarkovModel, factorize, transitions_of
from causaltraj.logs.log import Log
from causaltraj.logs.rows import Rows
from causaltraj.ranking.pooling import pooled_model
from causaltraj.ranking.scores import RankOptions, Scores

DROPPED_PER_ROUND = 0.06
# A state with this many rows in its smaller arm is trusted halfway. Without shrinking, a state
# whose default was never drawn would look harmless to prune.
HALF_TRUST_ROWS = 5
# Beyond this, factorizing every round fills in too much, and sweeps take over.
MOST_STATES_TO_FACTORIZE = 5000
FIRST_SWEEPS, SWEEPS_PER_ROUND = 1500, 100
LEAST_DROPPED_WHEN_SWEEPING = 0.002


class Solution(NamedTuple):
    values: Array
    visits: Array  # expected and discounted


def markov_impact(log: Log, options: RankOptions) -> Scores:
    model, may_harm, notes = _model(log, options)
    everything = np.ones(len(model.start), bool)
    solution = solve(model, everything)
    return Scores(
        impacts(model, solution, everything, may_harm), "impact:markov", notes, is_markov=True
    )


def elimination(log: Log, options: RankOptions) -> Scores:
    """Prune the least important states, solve the model again, and repeat.

    A decision that only matters together with another loses its impact when that one goes. A
    state's score is the share of all states that went before it.
    """
    model, may_harm, notes = _model(log, options)
    n_states = len(model.start)
    kept, scores = np.ones(n_states, bool), np.zeros(n_states)
    tie_break = np.random.default_rng(options.seed).permutation(n_states)
    is_large, solution = n_states > MOST_STATES_TO_FACTORIZE, None
    least = max(1, int(is_large * LEAST_DROPPED_WHEN_SWEEPING * n_states))
    while (left := np.flatnonzero(kept)).size:
        solution = solve(model, kept, solution)
        impact = impacts(model, solution, kept, may_harm)[left]
        impact = np.round(impact / (np.abs(impact).max() or 1), 9)
        count = min(len(left), max(least, int(DROPPED_PER_ROUND * len(left))))
        dropped = left[np.lexsort((tie_break[left], impact))[:count]]
        scores[dropped] = (n_states - len(left) + np.arange(count)) / n_states
        kept[dropped] = False
    return Scores(scores, "elimination", notes, is_markov=True)


def impacts(model: MarkovModel, solution: Solution, kept: Array, may_harm: Array) -> Array:
    """Shrunken effect times expected visits, when the policy acts only in the `kept` states."""
    values, visits = solution
    effects = model.effects(values)
    typical = (visits * np.abs(effects))[kept].sum() / (visits[kept].sum() or 1)
    effects = np.where(may_harm, effects, np.maximum(effects, 0))
    trust = 1 - HALF_TRUST_ROWS / (HALF_TRUST_ROWS + model.sizes.min(axis=0))
    return visits * (trust * effects + (1 - trust) * typical)


def solve(model: MarkovModel, kept: Array, guess: Solution | None = None) -> Solution:
    system, rewards = model.system(kept)
    if len(kept) <= MOST_STATES_TO_FACTORIZE:
        factors = factorize(system)
        return Solution(factors.solve(rewards), factors.solve(model.start, trans="T"))
    # Each round changes the model a little, so a few sweeps from the last solution keep up.
    sweeps = FIRST_SWEEPS if guess is None else SWEEPS_PER_ROUND
    values, visits = guess or Solution(rewards, model.start)
    return Solution(
        _sweep(system, rewards, values, sweeps),
        _sweep(system.T.tocsr(), model.start, visits, sweeps),
    )


def _sweep(system: sparse.csr_array, side: Array, guess: Array, sweeps: int) -> Array:
    """Jacobi's iteration, which a diagonally dominant system cannot make diverge."""
    diagonal = system.diagonal()
    others = sparse.eye_array(len(side), format="csr") - sparse.diags_array(1 / diagonal) @ system
    constant = side / diagonal
    for _ in range(sweeps):
        guess = constant + others @ guess
    return guess


def _model(log: Log, options: RankOptions) -> tuple[MarkovModel, Array, tuple[str, ...]]:
    transitions = transitions_of(log, options.discount)
    may_harm = _default_did_better(log.rows, transitions.discount)
    return pooled_model(log, transitions), may_harm, transitions.notes


def _default_did_better(rows: Rows, discount: float) -> Array:
    """[states] Do the coins themselves, with no model, favour the default?

    Where the state is not Markov, the model can call a vital decision harmful and prune it
    first. So it is believed about harm only where the experiment agrees.
    """
    coins = row_coins(rows, rows.returns_onward(discount))
    return coins.sum(coins.score * (coins.heads - coins.chance)) < 0
