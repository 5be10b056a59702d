"""A steps table as arrays, in an order that does not depend on anything's name.

Episodes and states are numbered by a hash of what happened in them. Seeded draws (resampling
weights, folds, tie-breaks) attach to those numbers, so renaming changes no result.
"""

from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

import numpy as np
import pandas as pd

from causaltraj.core.limits import MAX_STATES, check_size
from causaltraj.core.types import Array


@dataclass(frozen=True, eq=False)
class Rows:
    """All arrays but `keys` have one entry per step. A trajectory's steps are adjacent."""

    keys: Array  # [states] the key of each state number
    episode: Array
    state: Array
    step: Array
    fork: Array  # 0 outside forks
    followed: Array
    propensity: Array
    reward: Array
    source: Array  # position in the steps table

    @property
    def n_states(self) -> int:
        return len(self.keys)

    @property
    def n_episodes(self) -> int:
        return int(self.episode[-1]) + 1

    @cached_property
    def first(self) -> Array:
        """Does the row start a trajectory (an episode or a fork)?"""
        return np.r_[True, (np.diff(self.episode) != 0) | (np.diff(self.fork) != 0)]

    @cached_property
    def last(self) -> Array:
        return np.r_[self.first[1:], True]

    @cached_property
    def randomized(self) -> Array:
        return (self.propensity > 0) & (self.propensity < 1)

    @cached_property
    def digest(self) -> str:
        """Identifies the log's content."""
        parts = (self.episode, self.state, self.followed, self.reward)
        return sha256(b"".join(sha256(part.tobytes()).digest() for part in parts)).hexdigest()[:10]

    def returns_onward(self, discount: float) -> Array:
        """Per row, the discounted return from that step to its trajectory's end."""
        return self.sums_onward(self.reward, discount)

    def sums_onward(self, values: Array, discount: float) -> Array:
        returns = values.copy()
        front = np.flatnonzero(self.last)
        while (front := front[~self.first[front]] - 1).size:
            returns[front] += discount * returns[front + 1]
        return returns

    def later_sums(self, values: Array, discount: float) -> Array:
        """Per row, the discounted sum of the `values` of the steps after it."""
        return self.sums_onward(values, discount) - values

    def episode_returns(self) -> Array:
        return np.bincount(self.episode, np.where(self.fork == 0, self.reward, 0.0))

    def episodes_per_state(self, selected: Array) -> Array:
        """[states] How many episodes have a selected row in the state."""
        pairs = pd.unique(self.episode[selected] * self.n_states + self.state[selected])
        return np.bincount(pairs % self.n_states, minlength=self.n_states)

    def episodes_per_arm(self) -> Array:
        """[arms, states] How many episodes had a coin there fall to the policy, and against it."""
        arms = self.followed, ~self.followed
        return np.array([self.episodes_per_state(self.randomized & arm) for arm in arms])


def rows_of(steps: pd.DataFrame, by_content: bool = True) -> Rows:
    """Index a steps table that is sorted by episode, fork and step."""
    episode = pd.factorize(steps["episode"])[0]
    state, keys = pd.factorize(steps["state"])
    check_size(len(keys), MAX_STATES, "states", "Use a coarser abstraction.")
    step = steps["step"].to_numpy(np.int64)
    fork = steps["fork"].to_numpy(np.int32) if "fork" in steps else np.zeros(len(steps), np.int32)
    followed = steps["followed_policy"].to_numpy(bool)
    propensity = steps["propensity"].to_numpy(float)
    reward = steps["reward"].to_numpy(float)

    if not by_content:  # for sums, to which no seeded draw attaches
        columns = (episode, state, step, fork, followed, propensity, reward)
        return Rows(np.asarray(keys, dtype=object), *columns, np.arange(len(step)))

    # Ranks stand in for rewards so that rescaling them keeps the order too.
    reward_rank = pd.factorize(reward, sort=True)[0]
    content = _mix(step, fork, followed, np.rint(propensity * 1e6), reward_rank)
    episode_order, state_order = _orders_by_content(content, episode, state)
    episode = np.argsort(episode_order)[episode]
    state = np.argsort(state_order)[state]
    source = np.argsort(episode, kind="stable")
    columns = (episode, state, step, fork, followed, propensity, reward)
    ordered = [*(column[source] for column in columns), source]
    return Rows(np.asarray(keys, dtype=object)[state_order], *ordered)


def _orders_by_content(content: Array, episode: Array, state: Array) -> tuple[Array, Array]:
    """Hash episodes by their states and states by their episodes, in turn."""
    episode_hash = _sum_by(episode, content)
    for _ in range(2):
        state_hash = _sum_by(state, _mix(content, episode_hash[episode]))
        episode_hash = _sum_by(episode, _mix(content, state_hash[state]))
    episode_order = np.argsort(episode_hash, kind="stable")
    state_hash = _sum_by(state, _mix(content, np.argsort(episode_order)[episode]))
    return episode_order, np.argsort(state_hash, kind="stable")


def _mix(*columns: Array) -> Array:
    mixed = np.ones(len(columns[0]), np.uint64)
    for column in columns:
        mixed = pd.util.hash_array(mixed + column.astype(np.uint64))
    return mixed


def _sum_by(group: Array, hashes: Array) -> Array:
    sums = np.zeros(int(group.max()) + 1, np.uint64)
    np.add.at(sums, group, hashes)
    return sums
