"""A sparse Markov model: per state and arm, the next states and the mean reward."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from causaltraj.core.types import Array

ENDED, UNKNOWN = -1, -2


def next_states(state: Array, last: Array, terminated: Array) -> Array:
    """Per row: the next state, ENDED, or UNKNOWN after a time-out."""
    return np.where(last, np.where(terminated, ENDED, UNKNOWN), np.roll(state, -1))


class Moves(NamedTuple):
    """A row per step."""

    state: Array
    reward: Array
    next_state: Array
    first: Array  # of its episode
    n_states: int


class ArmRows(NamedTuple):
    """The rows that tell of one arm, with their weights.

    A time-out hides the next state, but shows that the episode did not terminate. So all rows tell
    how often the episode goes on, and those with a `link_weight` tell where to.
    """

    rows: Array | slice
    weight: Array
    link_weight: Array | None = None  # by default the weight, where the next state is known

    @classmethod
    def of(cls, rows: Array) -> Self:
        return cls(rows, np.ones(len(rows)))


@dataclass(frozen=True, eq=False)
class MarkovModel:
    moves: tuple[sparse.csr_array, ...]  # by arm, [states, states]; missing mass ends the episode
    rewards: Array  # [arms, states]
    start: Array  # [states]
    sizes: Array  # [arms, states] rows behind each estimate
    discount: float

    @classmethod
    def fit(cls, steps: Moves, arms: Iterable[ArmRows], discount: float) -> Self:
        moves, rewards, sizes = zip(*(_fit_arm(steps, arm) for arm in arms), strict=True)
        start = np.bincount(steps.state[steps.first], minlength=steps.n_states)
        return cls(moves, np.array(rewards), start / start.sum(), np.array(sizes), discount)

    def bellman_system(self, shares: Array) -> tuple[sparse.csr_array, Array]:
        """I - discount * P and the rewards, of the policy with these [arms, states] chances."""
        mixed = sum(
            sparse.diags_array(share * 1.0) @ moves
            for share, moves in zip(shares, self.moves, strict=True)
        )
        identity = sparse.eye_array(len(self.start), format="csr")
        return identity - self.discount * mixed, (shares * self.rewards).sum(axis=0)

    def onward(self, values: Array) -> Array:
        """[arms, states] The discounted value of the next state."""
        return self.discount * (self._stacked @ values).reshape(self.rewards.shape)

    @cached_property
    def _stacked(self) -> sparse.csr_array:
        return sparse.vstack(self.moves, format="csr")


def _fit_arm(steps: Moves, arm: ArmRows) -> tuple[sparse.csr_array, Array, Array]:
    n_states = steps.n_states
    state = steps.state[arm.rows]
    next_state = steps.next_state[arm.rows]

    def shares_of(weight: Array) -> Array:
        totals = np.bincount(state, weight, n_states)
        return weight / np.where(totals > 0, totals, 1)[state]

    share = shares_of(arm.weight)
    link_weight = arm.weight * (next_state >= 0) if arm.link_weight is None else arm.link_weight
    goes_on = np.bincount(state, share * (next_state != ENDED), n_states)
    chance = goes_on[state] * shares_of(link_weight)
    links = chance[chance > 0], (state[chance > 0], next_state[chance > 0])
    rewards = np.bincount(state, share * steps.reward[arm.rows], n_states)
    sizes = np.bincount(state, arm.weight, n_states)
    return sparse.csr_array(links, (n_states, n_states)), rewards, sizes
