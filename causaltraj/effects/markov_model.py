"""A sparse Markov model of a log: per state and arm, the next states and the mean reward.

The arms are kept apart. Pooling them by the action taken would be confounded wherever the
abstraction hides something that the policy sees. Rows are weighted by their inverse propensity,
since where that varies the arms meet different episodes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from causaltraj.core.types import Array
from causaltraj.logs.designs import first_visits
from causaltraj.logs.log import Log, column
from causaltraj.logs.rows import Rows
from causaltraj.models.markov import (
    ENDED,
    UNKNOWN,
    ArmRows,
    MarkovModel,
    Moves,
    Solver,
    next_states,
)

DEFAULT, POLICY = 0, 1
# Discounting by 1 - this / horizon leaves 5% of a reward at the horizon, so stalling costs.
DECAYS_PER_HORIZON = 3
# A loop that the model never leaves has no value at a discount of exactly 1.
ALMOST_ONE = 1 - 1e-6
MIN_HORIZON = 30
HORIZONS_PER_LONGEST_EPISODE = 3


class Transitions(NamedTuple):
    next_state: Array  # per row: the next state, ENDED, or UNKNOWN after a time-out
    discount: float
    notes: tuple[str, ...]


def transitions_of(log: Log, discount: float | None) -> Transitions:
    rows = log.rows
    terminated, notes = _terminations(log)
    next_state = next_states(rows.state, rows.last, terminated)
    if discount == 1:
        discount = ALMOST_ONE
    elif discount is None:
        longest = int(rows.step.max()) + 1
        # Without a time-out in the log, the limit lies somewhere beyond its longest episode.
        reach = 1 if (next_state == UNKNOWN).any() else HORIZONS_PER_LONGEST_EPISODE
        discount = round(1 - DECAYS_PER_HORIZON / max(reach * longest, MIN_HORIZON), 8)
    stated = f"The Markov model discounts by {discount:.6g} a step."
    return Transitions(next_state, discount, (stated, *notes))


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
class TwoArmModel(MarkovModel):
    """Its arms are the default action and the policy."""

    def system(self, kept: Array) -> tuple[sparse.csr_array, Array]:
        """I - discount * P and the rewards, when the policy acts in the `kept` share of a state."""
        return self.bellman_system(np.array([1.0 - kept, kept]))

    def on_policy(self) -> tuple[Solver, Array]:
        """The system of the unpruned policy, and its values."""
        system, rewards = self.system(np.ones(len(self.start)))
        solver = Solver(system)
        return solver, solver.solve(rewards)

    def carried(self, values: Array) -> Array:
        """The part of each state's effect that comes through the next state's `values`."""
        return self.discount * (self.moves[POLICY] @ values - self.moves[DEFAULT] @ values)

    def effects(self, values: Array) -> Array:
        return self.rewards[POLICY] - self.rewards[DEFAULT] + self.carried(values)


def row_weights(log: Log) -> Array:
    """Per row, its arm's overall probability over that of the coin which put it there.

    All are 1 if the propensity never varies. A row that no coin decided counts only in a state
    and arm that has no other.
    """
    rows = log.rows
    design = log.setup.experiment.design
    drawn = rows.propensity[rows.randomized]
    tossed = design.is_tossed(rows.episode, rows.state)
    if not drawn.size or (np.ptp(drawn) == 0 and rows.randomized[tossed].all()):
        return np.ones(len(tossed))
    propensity = np.where(
        tossed, rows.propensity, rows.propensity[first_visits(rows.episode, rows.state)]
    )
    by_coin = (propensity > 0) & (propensity < 1)
    mean = drawn.mean()
    ratio = np.where(rows.followed, mean, 1 - mean) / np.where(
        rows.followed, propensity, 1 - propensity
    )
    cell = 2 * rows.state + rows.followed
    return np.where(by_coin, ratio, np.bincount(cell, by_coin)[cell] == 0)


def fit_model(log: Log, transitions: Transitions, counts: Array | None = None) -> TwoArmModel:
    """Each arm from its own rows. `counts` weights the episodes."""
    rows = log.rows
    weight = row_weights(log)
    if counts is not None:
        weight = weight * counts[rows.episode]
    return weighted_model(rows, transitions, np.array([~rows.followed, rows.followed]), weight)


def weighted_model(
    rows: Rows, transitions: Transitions, shares: Array, weight: Array
) -> TwoArmModel:
    """`shares` is [arms, rows]: how much each row tells of each arm."""
    moves = Moves(rows.state, rows.reward, transitions.next_state, rows.first, rows.n_states)
    return _fit_arms(moves, rows.followed, shares, weight, transitions.discount)


def _fit_arms(
    moves: Moves, arm: Array, shares: Array, weight: Array, discount: float
) -> TwoArmModel:
    """An arm that has no row in a state borrows the other arm's."""

    def borrowing(weights: Array, own: int) -> Array:
        is_empty = np.bincount(moves.state, weights[own], moves.n_states) == 0
        return np.where(is_empty[moves.state], weights[1 - own], weights[own])

    weights = shares * weight
    linked = weights * (moves.next_state >= 0)
    arms = (
        ArmRows(slice(None), borrowing(weights, own), borrowing(linked, own))
        for own in (DEFAULT, POLICY)
    )
    sizes = np.bincount(arm * moves.n_states + moves.state, weight, 2 * moves.n_states)
    return replace(TwoArmModel.fit(moves, arms, discount), sizes=sizes.reshape(2, -1))


def move_sums(log: Log, discount: float) -> dict[str, Any]:
    """What a chunk of a large log adds to `summed_model`."""
    rows = log.rows
    n = rows.n_states
    cells = rows.state, transitions_of(log, discount).next_state - UNKNOWN
    weights = np.array([~rows.followed, rows.followed]) * row_weights(log)
    return {
        "moves": [sparse.csr_array((own, cells), (n, 2 + n)) for own in weights],
        "rewards": np.transpose([np.bincount(rows.state, own * rows.reward, n) for own in weights]),
        "starts": np.bincount(rows.state[rows.first], minlength=n),
    }


def summed_model(sums: Mapping[str, Any], discount: float) -> TwoArmModel:
    """Each kind of move is one row, with all its weight and its arm's mean reward there."""
    starts = sums["starts"]
    kinds = sparse.vstack(sums["moves"], format="coo")
    arm, state = np.divmod(kinds.row, len(starts))
    reward = sums["rewards"][state, arm] / np.maximum(kinds.sum(axis=1), 1e-300)[kinds.row]
    moves = Moves(state, reward, kinds.col + UNKNOWN, starts[state] > 0, len(starts))
    model = _fit_arms(moves, arm, np.array([1 - arm, arm]), kinds.data, discount)
    return replace(model, start=starts / starts.sum())


def one_step_targets(
    rows: Rows, transitions: Transitions, model: TwoArmModel, values: Array
) -> Array:
    """Per row, the reward and the next state's value. Their mean is the arm's action value."""
    next_state = transitions.next_state
    if_it_goes_on = [m @ values / np.maximum(m.sum(axis=1), 1e-300) for m in model.moves]
    expected = np.array(if_it_goes_on)[rows.followed * 1, rows.state]
    onward = np.where(next_state == ENDED, 0, values[np.maximum(next_state, 0)])
    return rows.reward + model.discount * np.where(next_state == UNKNOWN, expected, onward)
