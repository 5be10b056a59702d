"""A log with one coin per state and episode, laid out as a factorial experiment."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import special

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.logs.designs import FORKING, SAMPLED, first_visits
from causaltraj.logs.log import Log
from causaltraj.logs.schema import LEARNED_FROM

MAX_STATES = 300
MAX_CELLS = 20_000_000
MIN_EPISODES = 10
CHOOSING_SHARE = 0.3
# A pair brings its two states in only if its z-score would be rare among so many pairs.
CHANCE_PAIRS = 2


@dataclass(frozen=True, eq=False)
class Factorial:
    """The matrices are [episodes, states]. A state that an episode never met had no coin there."""

    keys: Array
    met: Array
    followed: Array
    propensity: Array  # where the state was not met, its mean
    returns: Array  # [episodes]

    @cached_property
    def centred(self) -> Array:
        """Each coin less its chance. It has mean 0 whatever came before it."""
        return np.where(self.met, self.followed - self.propensity, 0.0)

    def select(self, episodes: Any = slice(None), states: Any = slice(None)) -> Self:
        met, followed, propensity = (
            matrix[episodes][:, states] for matrix in (self.met, self.followed, self.propensity)
        )
        return type(self)(self.keys[states], met, followed, propensity, self.returns[episodes])


def why_not_factorial(log: Log) -> str | None:
    rows = log.rows
    if log.design in FORKING:
        return (
            "A branch log changes one step at a time, so it says nothing of two decisions "
            "together. Collect with --design state."
        )
    if log.design == SAMPLED or LEARNED_FROM in log.steps:
        return "Interactions need one coin for each state and episode. Collect with --design state."
    is_repeat = first_visits(rows.episode, rows.state) != np.arange(len(rows.state))
    if (is_repeat & rows.randomized).any():
        return (
            "In this step log a state gets a new coin at each visit, so an episode neither follows "
            "the policy there nor is mutated there, as an interaction needs. Collect with "
            "--design state."
        )
    return None


def factorial_of(log: Log, least_states: int) -> Factorial:
    """Of the states that most episodes meet. The returns play no part in that choice."""
    if obstacle := why_not_factorial(log):
        raise InputError(obstacle)
    rows = log.rows
    counts = np.bincount(rows.state[rows.randomized], minlength=rows.n_states)
    most = max(least_states, min(MAX_STATES, MAX_CELLS // rows.n_episodes))
    states = np.argsort(-counts, kind="stable")[:most]
    states = states[counts[states] >= MIN_EPISODES]
    place = np.full(rows.n_states, -1)
    place[states] = np.arange(len(states))
    used = rows.randomized & (place[rows.state] >= 0)
    cells = (rows.episode[used], place[rows.state[used]])
    shape = (rows.n_episodes, len(states))
    met = np.zeros(shape, bool)
    followed = np.zeros(shape, bool)
    means = np.bincount(cells[1], rows.propensity[used], len(states)) / counts[states]
    propensity = np.tile(means, (rows.n_episodes, 1))
    met[cells] = True
    followed[cells] = rows.followed[used]
    propensity[cells] = rows.propensity[used]
    return Factorial(rows.keys[states], met, followed, propensity, rows.episode_returns())


def coin_slopes(design: Factorial) -> Array:
    """[states] The return's slope on each coin, shrunk where it is mostly noise."""
    coins = design.centred
    returns = design.returns - design.returns.mean()
    gram = coins.T @ coins + np.eye(coins.shape[1])
    slopes = np.linalg.solve(gram, coins.T @ returns)
    noise = np.var(returns - coins @ slopes) / np.diag(gram)
    return slopes * np.clip(1 - 2 * noise / np.maximum(slopes**2, 1e-300), 0, 1)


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
