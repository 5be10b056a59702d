"""All that inference needs of a log, as a few sums for each state."""

from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from causaltraj.core.limits import MAX_STATES, check_size
from causaltraj.core.types import Array
from causaltraj.effects.inference.bootstrap import own_ranges
from causaltraj.effects.markov_model import Transitions, TwoArmModel, row_weights
from causaltraj.effects.sums.weights import action_keys, is_held_out, row_arm_weights
from causaltraj.logs.designs import SAMPLED
from causaltraj.logs.log import Log
from causaltraj.models.markov import ENDED

PAIRS = list(combinations_with_replacement(range(4), 2))


@dataclass(frozen=True, eq=False)
class StateSums:
    """Each array's first axis is the states'. An axis of arms has the policy first."""

    keys: pd.Index
    sums: dict[str, Array]
    ranges: Array  # [states, 2] of the outcome
    tries: pd.Series  # by state and action, in a sampled log
    moves: tuple[sparse.csr_array, ...]  # by arm, [states, states], if they were asked for

    @classmethod
    def of(cls, log: Log, outcome: Array, transitions: Transitions | None = None) -> Self:
        rows = log.rows
        n_states = rows.n_states
        weights = row_arm_weights(log)
        used = np.flatnonzero(np.add(*weights))
        state = rows.state[used]
        outcome = outcome[used]
        visit, pairs = pd.factorize(rows.episode[used] * n_states + state)

        def by_state(*columns: Array, group: Array = state) -> Array:
            return np.column_stack([np.bincount(group, own, n_states) for own in columns])

        policy, default = (weight[used] for weight in weights)
        # An episode's weight and weighted outcome in each arm, whose products give the variance.
        totals = [
            np.bincount(visit, c) for c in (policy, default, policy * outcome, default * outcome)
        ]
        visited = pairs % n_states
        sums = {
            "totals": by_state(*totals, group=visited),
            "products": by_state(*(totals[a] * totals[b] for a, b in PAIRS), group=visited),
            "episodes": by_state(totals[0] > 0, totals[1] > 0, group=visited),
            "rows": by_state(policy > 0, default > 0),
            "squared_weights": by_state(policy**2, default**2),
            "moments": by_state(np.ones(len(used)), outcome, outcome**2),
            "steps": np.bincount(rows.state, minlength=n_states),
            "held_out_starts": np.bincount(rows.state, rows.first & is_held_out(log), n_states),
        }
        is_all = len(used) == len(rows.state)
        sums["met"] = (
            np.bincount(visited, minlength=n_states)
            if is_all
            else rows.episodes_per_state(rows.fork == 0)
        )
        ranges = np.tile([np.inf, -np.inf], (n_states, 1))
        if len(used):
            ranges = np.where(
                sums["moments"][:, :1] > 0, own_ranges(state, outcome, n_states), ranges
            )
        tries = pd.Series(dtype=int)
        if log.design == SAMPLED:
            taken = {"state": rows.keys[state], "action": action_keys(log).to_numpy()[used]}
            tries = pd.DataFrame(taken).value_counts(sort=False)
        moves = () if transitions is None else _add_moves(log, transitions, sums)
        return cls(pd.Index(rows.keys), sums, ranges, tries, moves)

    def __add__(self, other: "StateSums") -> "StateSums":
        keys = self.keys.append(other.keys[~other.keys.isin(self.keys)])
        check_size(len(keys), MAX_STATES, "states", "Use a coarser abstraction.")
        theirs = keys.get_indexer(other.keys)
        added = len(keys) - len(self.keys)
        sums = {}
        for name, own in self.sums.items():
            sums[name] = np.concatenate([own, np.zeros((added, *own.shape[1:]))])
            sums[name][theirs] += other.sums[name]
        ranges = np.vstack([self.ranges, np.tile([np.inf, -np.inf], (added, 1))])
        ranges[theirs, 0] = np.minimum(ranges[theirs, 0], other.ranges[:, 0])
        ranges[theirs, 1] = np.maximum(ranges[theirs, 1], other.ranges[:, 1])
        moves = []
        for own, new in zip(self.moves, map(sparse.coo_array, other.moves), strict=True):
            own.resize((len(keys), len(keys)))
            moves.append(
                own + sparse.csr_array((new.data, (theirs[new.row], theirs[new.col])), own.shape)
            )
        tries = self.tries.add(other.tries, fill_value=0) if len(self.tries) else other.tries
        return StateSums(keys, sums, ranges, tries, tuple(moves))

    def covariance(self, first: int, second: int) -> Array:
        """[states] Of two arms' means, clustered by episode."""
        totals = self.sums["totals"]
        means = np.nan_to_num(self.means())

        def product(a: int, b: int) -> Array:
            return self.sums["products"][:, PAIRS.index((min(a, b), max(a, b)))]

        residuals = (
            product(2 + first, 2 + second)
            - means[:, first] * product(first, 2 + second)
            - means[:, second] * product(second, 2 + first)
            + means[:, first] * means[:, second] * product(first, second)
        )
        return residuals / np.maximum(totals[:, first] * totals[:, second], 1e-300)

    def means(self) -> Array:
        """[states, arms]"""
        with np.errstate(invalid="ignore"):
            return self.sums["totals"][:, 2:] / self.sums["totals"][:, :2]

    def effective_episodes(self) -> Array:
        """[states, arms] Kish's number of equally weighted episodes."""
        squares = self.sums["products"][:, [PAIRS.index((0, 0)), PAIRS.index((1, 1))]]
        return self.sums["totals"][:, :2] ** 2 / np.maximum(squares, 1e-300)


def _add_moves(
    log: Log, transitions: Transitions, sums: dict[str, Array]
) -> tuple[sparse.csr_array, ...]:
    """What a Markov model is fitted from."""
    rows = log.rows
    n_states = rows.n_states
    weight = row_weights(log)
    next_state = transitions.next_state
    cell = 2 * rows.state + ~rows.followed
    columns = {
        "weight": weight,
        "reward": weight * rows.reward,
        "goes_on": weight * (next_state != ENDED),
    }
    for name, values in columns.items():
        sums[name] = np.bincount(cell, values, 2 * n_states).reshape(n_states, 2)
    sums["starts"] = np.bincount(rows.state[rows.first], minlength=n_states)
    links = (np.flatnonzero(arm & (next_state >= 0)) for arm in (rows.followed, ~rows.followed))
    shape = n_states, n_states
    return tuple(
        sparse.csr_array((weight[own], (rows.state[own], next_state[own])), shape) for own in links
    )


def model_from_sums(found: StateSums, discount: float) -> TwoArmModel:
    """A large log's Markov model. An arm that has no row in a state borrows the other arm's."""
    sums = found.sums
    weight = sums["weight"]

    def mean(name: str) -> Array:
        own = sums[name] / np.maximum(weight, 1e-300)
        return np.where(weight > 0, own, own[:, ::-1])

    goes_on = mean("goes_on")
    moves = []
    for arm in (1, 0):  # The model has the default first.
        links = found.moves[arm]
        links = links + sparse.diags_array(1.0 * (links.sum(axis=1) == 0)) @ found.moves[1 - arm]
        scale = goes_on[:, arm] / np.maximum(links.sum(axis=1), 1e-300)
        moves.append(sparse.csr_array(sparse.diags_array(scale) @ links))
    start = sums["starts"] / sums["starts"].sum()
    return TwoArmModel(tuple(moves), mean("reward").T[::-1], start, weight.T[::-1], discount)
