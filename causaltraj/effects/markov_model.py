"""A sparse Markov model of a log: per state and arm, the next states and the mean reward.

The arms are kept apart. Pooling them by the action taken would be confounded wherever the
abstraction hides something that the policy sees.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import SuperLU, splu

from causaltraj.core.types import Array
from causaltraj.logs.log import Log, column
from causaltraj.logs.rows import Rows

DEFAULT, POLICY = 0, 1
ENDED, UNKNOWN = -1, -2
# Discounting by 1 - this / horizon leaves 5% of a reward at the horizon, so stalling costs.
DECAYS_PER_HORIZON = 3
# A loop that the model never leaves has no value at a discount of exactly 1.
ALMOST_ONE = 1 - 1e-6
LEAST_HORIZON = 30
HORIZONS_PER_LONGEST_EPISODE = 3


class Transitions(NamedTuple):
    following: Array  # per row: the next state, ENDED, or UNKNOWN after a time-out
    discount: float
    notes: tuple[str, ...]


def transitions_of(log: Log, discount: float | None) -> Transitions:
    rows = log.rows
    terminated, notes = _terminations(log)
    following = np.where(rows.last, np.where(terminated, ENDED, UNKNOWN), np.roll(rows.state, -1))
    if discount == 1:
        discount = ALMOST_ONE
    elif discount is None:
        longest = int(rows.step.max()) + 1
        # Without a time-out in the log, the limit lies somewhere beyond its longest episode.
        reach = 1 if (following == UNKNOWN).any() else HORIZONS_PER_LONGEST_EPISODE
        discount = round(1 - DECAYS_PER_HORIZON / max(reach * longest, LEAST_HORIZON), 8)
    stated = f"The Markov model discounts by {discount:.6g} a step."
    return Transitions(following, discount, (stated, *notes))


def _terminations(log: Log) -> tuple[Array, tuple[str, ...]]:
    if "terminated" in log.steps:
        return column(log, "terminated"), ()
    if "truncated" in log.steps:
        return ~column(log, "truncated"), ()
    step = log.rows.step
    at_longest = step == step.max()
    assumed = "The table does not say how episodes ended, so"
    if at_longest.sum() == 1:
        return np.ones(len(step), bool), (f"{assumed} all are taken to have terminated.",)
    return ~at_longest, (
        f"{assumed} the {at_longest.sum():,} that share the greatest length ({step.max() + 1:,} "
        "steps) are taken to have timed out, and all others to have terminated.",
    )


@dataclass(frozen=True, eq=False)
class MarkovModel:
    moves: tuple[sparse.csr_array, ...]  # by arm, [states, states]; missing mass ends the episode
    rewards: Array  # [arms, states]
    start: Array  # [states]
    sizes: Array  # [arms, states] rows behind each estimate
    discount: float

    def system(self, kept: Array) -> tuple[sparse.csr_array, Array]:
        """I - discount * P and the rewards, when the policy acts in the `kept` share of a state."""
        mixed = sparse.diags_array(kept * 1.0) @ self.moves[POLICY]
        mixed += sparse.diags_array(1.0 - kept) @ self.moves[DEFAULT]
        rewards = kept * self.rewards[POLICY] + (1.0 - kept) * self.rewards[DEFAULT]
        return sparse.eye_array(len(kept), format="csr") - self.discount * mixed, rewards

    def on_policy(self) -> tuple[SuperLU, Array]:
        """The factorized system of the unpruned policy, and its values."""
        system, rewards = self.system(np.ones(len(self.start)))
        factors = factorize(system)
        return factors, factors.solve(rewards)

    def carried(self, values: Array) -> Array:
        """The part of each state's effect that comes through the next state's `values`."""
        return self.discount * (self.moves[POLICY] @ values - self.moves[DEFAULT] @ values)

    def effects(self, values: Array) -> Array:
        return self.rewards[POLICY] - self.rewards[DEFAULT] + self.carried(values)


def factorize(system: sparse.csr_array) -> SuperLU:
    # The system is diagonally dominant, so it needs no pivoting.
    options = {"SymmetricMode": True}
    return splu(system.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options=options)


def fit_model(log: Log, transitions: Transitions, counts: Array | None = None) -> MarkovModel:
    """Each arm from its own rows. `counts` weights the episodes."""
    rows = log.rows
    weight = np.ones(len(rows.step)) if counts is None else counts[rows.episode]
    return weighted_model(rows, transitions, np.array([~rows.followed, rows.followed]), weight)


def weighted_model(
    rows: Rows, transitions: Transitions, shares: Array, weight: Array
) -> MarkovModel:
    """`shares` is [arms, rows]: how much each row tells of each arm.

    An arm that has no row in a state borrows the other arm's.
    """
    n_states, state, following = rows.n_states, rows.state, transitions.following

    def averaging(weights: Array) -> Iterator[Array]:
        for arm in (DEFAULT, POLICY):
            is_empty = np.bincount(state, weights[arm], n_states) == 0
            used = np.where(is_empty[state], weights[1 - arm], weights[arm])
            totals = np.bincount(state, used, n_states)
            yield used / np.where(totals > 0, totals, 1)[state]

    rewards = [np.bincount(state, w * rows.reward, n_states) for w in averaging(shares * weight)]
    moves = []
    # A time-out hides the next state, so its row informs the reward alone.
    for chance in averaging(shares * (weight * (following != UNKNOWN))):
        linked = (following >= 0) & (chance > 0)
        links = (chance[linked], (state[linked], following[linked]))
        moves.append(sparse.csr_array(links, (n_states, n_states)))
    start = np.bincount(state[rows.first], weight[rows.first], n_states)
    sizes = np.bincount(rows.followed * n_states + state, weight, 2 * n_states).reshape(2, -1)
    discount = transitions.discount
    return MarkovModel(tuple(moves), np.array(rewards), start / start.sum(), sizes, discount)
