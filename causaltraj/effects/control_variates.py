"""Control variates: the part of a return that the luck of known random draws explains.

Each is a draw's value less its expectation under the draw's known distribution, so its mean is
zero whatever the model of values. An episode's model is fitted on the other folds alone.
"""

from typing import NamedTuple

import numpy as np

from causaltraj.core.types import Array
from causaltraj.effects.inference.arms import arm_weights
from causaltraj.effects.markov_model import one_step_targets, transitions_of, weighted_model
from causaltraj.logs.log import Log, column
from causaltraj.logs.rows import Rows
from causaltraj.states.catalogue import logged_abstraction
from causaltraj.states.rules import Rules

FOLDS = 5
MIN_EPISODES = 20
# A mean of this many rows is trusted halfway.
HALF_TRUST_ROWS, HALF_TRUST_COINS = 2.0, 10.0
MAX_ACTIONS = 64


class ControlVariates(NamedTuple):
    """Per row, by how much the coin and the default action's draw beat their expectations."""

    coin: Array
    draw: Array


def control_variates(log: Log, discount: float, seed: int) -> Array:
    """Per row, what to subtract from the return of a decision there."""
    rows = log.rows
    actions = _uniform_default_actions(log)
    fold = (np.random.default_rng(seed).permutation(rows.n_episodes) % FOLDS)[rows.episode]
    if rows.n_episodes < MIN_EPISODES:
        return np.zeros(len(fold))
    returns = rows.returns_onward(discount)
    transitions = transitions_of(log, None)
    transitions = transitions._replace(discount=min(discount, transitions.discount))
    terms = np.zeros((len(fold), 4))
    for train in (fold != number for number in range(FOLDS)):
        model = weighted_model(rows, transitions, np.array([train, train]), train * 1.0)
        values = model.on_policy()[1]
        advantage = one_step_targets(rows, transitions, model, values) - values[rows.state]
        variates = _variates(rows, advantage, train, actions)
        terms[~train] = _terms(rows, variates, returns, train, discount)[~train]
    if isinstance(logged_abstraction(log), Rules):
        terms = np.column_stack([terms, _earlier_coins(rows, returns, fold)])
    return _combined(rows, terms, returns, fold)


def _earlier_coins(rows: Rows, returns: Array, fold: Array) -> Array:
    """Per row, what the episode's coins so far are worth. They are known before its own.

    Rules come up again and again, so a coin that fell long ago still shapes the return.
    """
    worth = np.zeros(len(fold))
    treatment_residual = rows.followed - rows.propensity
    for train in (fold != number for number in range(FOLDS)):
        policy, default = (
            _shrunk_means(rows.state, returns, train & rows.randomized & arm, rows.n_states, 0)
            for arm in (rows.followed, ~rows.followed)
        )
        counts = np.bincount(
            rows.state[train & rows.randomized & ~rows.followed], None, rows.n_states
        )
        gap = (policy - default) * counts / (counts + HALF_TRUST_COINS)
        worth[~train] = (treatment_residual * gap[rows.state])[~train]
    return np.bincount(rows.episode, worth)[rows.episode] - rows.sums_onward(worth, 1.0)


def _terms(
    rows: Rows, variates: ControlVariates, returns: Array, train: Array, discount: float
) -> Array:
    """[rows, 4] The luck of later draws and coins, and how early or late the decision came."""
    drawn = train & rows.randomized

    def state_means(of: Array, used: Array = drawn, prior: float = 0) -> Array:
        return _shrunk_means(rows.state, of, used, rows.n_states, prior)[rows.state]

    draws = rows.sums_onward(variates.draw, discount)
    coins = rows.later_sums(variates.coin, discount)
    # What the Markov model misses of a coin's effect, such as its hold on later visits.
    rest = returns - draws - coins
    rest -= state_means(rest)
    policy, default = (
        state_means(rest, drawn & arm, HALF_TRUST_COINS) for arm in (rows.followed, ~rows.followed)
    )
    missed = rows.later_sums((rows.followed - rows.propensity) * (policy - default), discount)
    # The step is known before the coin, so this has the same mean in both arms.
    late = rows.step - state_means(rows.step)
    return np.column_stack([draws, coins, missed, late])


def _variates(
    rows: Rows, advantage: Array, train: Array, actions: tuple[Array, Array, int] | None
) -> ControlVariates:
    state = rows.state
    n_states = rows.n_states
    treatment_residual = rows.followed - rows.propensity
    if actions is None:
        policy, default = (
            _shrunk_means(state, advantage, train & arm, n_states, HALF_TRUST_ROWS)
            for arm in (rows.followed, ~rows.followed)
        )
        return ControlVariates(treatment_residual * (policy - default)[state], np.zeros(len(state)))
    taken, chosen, n_actions = actions
    cell = state * n_actions + taken
    table = _shrunk_means(cell, advantage, train, n_states * n_actions, HALF_TRUST_ROWS)
    table = table.reshape(n_states, n_actions)
    default = table.mean(axis=1)[state]
    return ControlVariates(
        treatment_residual * (table[state, chosen] - default),
        ~rows.followed * (table[state, taken] - default),
    )


def _shrunk_means(group: Array, values: Array, used: Array, n_groups: int, prior: float) -> Array:
    sizes = np.bincount(group[used], minlength=n_groups) + prior
    return np.bincount(group[used], values[used], n_groups) / np.maximum(sizes, 1)


def _combined(rows: Rows, terms: Array, returns: Array, fold: Array) -> Array:
    """Weigh the terms by least squares on the other folds, so that a poor model does no harm."""
    drawn = rows.randomized
    cell = 2 * rows.state + rows.followed
    columns = np.column_stack([terms, returns])
    means = np.transpose([_shrunk_means(cell, c, drawn, 2 * rows.n_states, 0) for c in columns.T])
    weight = np.zeros(len(cell))
    weight[drawn] = arm_weights(rows.followed[drawn], rows.propensity[drawn])
    centred = (columns - means[cell]) * weight[:, None]
    combined = np.zeros(len(cell))
    for number in np.unique(fold):
        others = centred[drawn & (fold != number)]
        scale = np.linalg.norm(others[:, :-1], axis=0)
        scale[scale <= 1e-9 * np.linalg.norm(terms, axis=0)] = np.inf  # rounding, not variation
        slopes = np.linalg.lstsq(others[:, :-1] / scale, others[:, -1], rcond=1e-3)[0] / scale
        combined[fold == number] = terms[fold == number] @ slopes
    return combined


def _uniform_default_actions(log: Log) -> tuple[Array, Array, int] | None:
    """The actions taken and chosen, from 0, if the log's settings say that defaults are uniform."""
    system = log.setup.system
    if system is None or system.default_action != "random" or system.action_mask:
        return None
    space = system.action_space
    if space["kind"] != "Discrete" or space["high"][0] - space["low"][0] >= MAX_ACTIONS:
        return None
    taken, chosen = (column(log, name) - space["low"][0] for name in ("action", "policy_action"))
    return taken, chosen, space["high"][0] - space["low"][0] + 1
