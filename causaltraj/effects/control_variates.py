"""Control variates: the part of a return that the luck of known random draws explains.

Each is a draw's value less its expectation under the draw's known distribution, so its mean is
zero whatever the model of values. An episode's model is fitted on the other folds alone.
"""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from causaltraj.core.types import Array
from causaltraj.effects.markov_model import (
    Transitions,
    one_step_targets,
    transitions_of,
    weighted_model,
)
from causaltraj.effects.weights import inverse_propensities
from causaltraj.logs.log import Log, column
from causaltraj.logs.rows import Rows
from causaltraj.states.catalogue import logged_abstraction
from causaltraj.states.rules import Rules

FOLDS = 5
MIN_EPISODES = 20
# A mean of this many rows is trusted halfway.
HALF_TRUST_ROWS, HALF_TRUST_COINS = 2.0, 10.0
MAX_ACTIONS = 64


Actions = tuple[Array, Array, int] | None  # per row those taken and chosen, and how many there are


class ControlVariates(NamedTuple):
    """By state, what the draws there are worth."""

    advantages: Array  # [states, actions], or [states, 2] for the policy's arm and the default's
    missed: Array  # of a coin's effect by the Markov model, such as its hold on later visits
    mean_step: Array

    @classmethod
    def fit(
        cls, rows: Rows, transitions: Transitions, train: Array, actions: Actions, discount: float
    ) -> Self:
        state = rows.state
        n_states = rows.n_states
        model = weighted_model(rows, transitions, np.array([train, train]), train * 1.0)
        values = model.on_policy()[1]
        advantage = one_step_targets(rows, transitions, model, values) - values[state]
        taken, _, width = actions or (~rows.followed, None, 2)
        table = _shrunk_means(
            state * width + taken, advantage, train, n_states * width, HALF_TRUST_ROWS
        )
        drawn = train & rows.randomized
        mean_step = _shrunk_means(state, rows.step, drawn, n_states, 0)
        first = cls(table.reshape(n_states, width), np.zeros(n_states), mean_step)
        draws, coins = first.later_luck(rows, actions, discount)
        rest = rows.returns_onward(discount) - draws - coins
        rest -= _shrunk_means(state, rest, drawn, n_states, 0)[state]
        return first._replace(missed=_arm_gaps(rows, rest, drawn, HALF_TRUST_COINS))

    def later_luck(self, rows: Rows, actions: Actions, discount: float) -> tuple[Array, Array]:
        """Per row, by how much the default actions and the later coins beat their expectations."""
        state = rows.state
        table = self.advantages
        treatment_residual = rows.followed - rows.propensity
        if actions is None:
            coin = treatment_residual * (table[:, 0] - table[:, 1])[state]
            return np.zeros(len(state)), rows.later_sums(coin, discount)
        taken, chosen, _ = actions
        default = table.mean(axis=1)[state]
        draw = ~rows.followed * (table[state, taken] - default)
        coin = treatment_residual * (table[state, chosen] - default)
        return rows.sums_onward(draw, discount), rows.later_sums(coin, discount)

    def terms(self, rows: Rows, actions: Actions, discount: float) -> Array:
        """[rows, 4] The luck of later draws and coins, and how early or late the decision came."""
        missed = (rows.followed - rows.propensity) * self.missed[rows.state]
        # The step is known before the coin, so this has the same mean in both arms.
        late = rows.step - self.mean_step[rows.state]
        luck = self.later_luck(rows, actions, discount)
        return np.column_stack([*luck, rows.later_sums(missed, discount), late])


class Adjustment(NamedTuple):
    """Control variates that one chunk of a large log has fitted, for use on the others."""

    keys: pd.Index
    variates: ControlVariates
    slopes: Array

    @classmethod
    def fit(cls, log: Log, discount: float) -> Self:
        rows = log.rows
        actions = uniform_default_actions(log)
        transitions = _transitions(log, discount)
        train = rows.episode % FOLDS > 0
        variates = ControlVariates.fit(rows, transitions, train, actions, discount)
        terms = variates.terms(rows, actions, discount)
        centred = _centred(rows, terms, rows.returns_onward(discount))
        return cls(pd.Index(rows.keys), variates, _slopes(centred[rows.randomized & ~train], terms))

    def luck(self, log: Log, discount: float) -> Array:
        places = self.keys.get_indexer(log.rows.keys)  # -1 for a new state, which gets zeros
        own = ControlVariates(*(np.concatenate([t, 0 * t[:1]])[places] for t in self.variates))
        return own.terms(log.rows, uniform_default_actions(log), discount) @ self.slopes


def _transitions(log: Log, discount: float) -> Transitions:
    transitions = transitions_of(log, None)
    return transitions._replace(discount=min(discount, transitions.discount))


def control_variates(log: Log, discount: float, seed: int) -> Array:
    """Per row, what to subtract from the return of a decision there."""
    rows = log.rows
    actions = uniform_default_actions(log)
    fold = (np.random.default_rng(seed).permutation(rows.n_episodes) % FOLDS)[rows.episode]
    if rows.n_episodes < MIN_EPISODES:
        return np.zeros(len(fold))
    returns = rows.returns_onward(discount)
    transitions = _transitions(log, discount)
    terms = np.zeros((len(fold), 4))
    for train in (fold != number for number in range(FOLDS)):
        variates = ControlVariates.fit(rows, transitions, train, actions, discount)
        terms[~train] = variates.terms(rows, actions, discount)[~train]
    if isinstance(logged_abstraction(log), Rules):
        terms = np.column_stack([terms, _earlier_coins(rows, returns, fold)])
    # The terms are weighed by least squares on the other folds, so a poor model does no harm.
    centred = _centred(rows, terms, returns)
    slopes = [_slopes(centred[rows.randomized & (fold != own)], terms) for own in range(FOLDS)]
    return np.choose(fold, [terms @ own for own in slopes])


def _earlier_coins(rows: Rows, returns: Array, fold: Array) -> Array:
    """Per row, what the episode's coins so far are worth. They are known before its own.

    Rules come up again and again, so a coin that fell long ago still shapes the return.
    """
    worth = np.zeros(len(fold))
    treatment_residual = rows.followed - rows.propensity
    for train in (fold != number for number in range(FOLDS)):
        drawn = train & rows.randomized
        counts = np.bincount(rows.state[drawn & ~rows.followed], minlength=rows.n_states)
        gap = _arm_gaps(rows, returns, drawn, 0) * counts / (counts + HALF_TRUST_COINS)
        worth[~train] = (treatment_residual * gap[rows.state])[~train]
    return np.bincount(rows.episode, worth)[rows.episode] - rows.sums_onward(worth, 1.0)


def _shrunk_means(group: Array, values: Array, used: Array, n_groups: int, prior: float) -> Array:
    sizes = np.bincount(group[used], minlength=n_groups) + prior
    return np.bincount(group[used], values[used], n_groups) / np.maximum(sizes, 1)


def _arm_gaps(rows: Rows, values: Array, used: Array, prior: float) -> Array:
    """[states] The mean in the policy's arm, less that in the default's."""
    means = _shrunk_means(2 * rows.state + rows.followed, values, used, 2 * rows.n_states, prior)
    return means[1::2] - means[::2]


def _centred(rows: Rows, terms: Array, returns: Array) -> Array:
    """The terms and the returns, less their means by state and arm, and weighted."""
    drawn = rows.randomized
    cell = 2 * rows.state + rows.followed
    columns = np.column_stack([terms, returns])
    means = np.transpose([_shrunk_means(cell, c, drawn, 2 * rows.n_states, 0) for c in columns.T])
    return (columns - means[cell]) * inverse_propensities(rows.followed, rows.propensity)[:, None]


def _slopes(centred: Array, terms: Array) -> Array:
    scale = np.linalg.norm(centred[:, :-1], axis=0)
    scale[scale <= 1e-9 * np.linalg.norm(terms, axis=0)] = np.inf  # rounding, not variation
    return np.linalg.lstsq(centred[:, :-1] / scale, centred[:, -1], rcond=1e-3)[0] / scale


def uniform_default_actions(log: Log) -> Actions:
    """The actions taken and chosen, from 0, if the log's settings say that defaults are uniform."""
    system = log.setup.system
    if system is None or system.default_action != "random" or system.action_mask:
        return None
    space = system.action_space
    if space["kind"] != "Discrete" or space["high"][0] - space["low"][0] >= MAX_ACTIONS:
        return None
    taken, chosen = (column(log, name) - space["low"][0] for name in ("action", "policy_action"))
    return taken, chosen, space["high"][0] - space["low"][0] + 1
