"""Sharpening the Markov model with the logged actions, where the default is uniformly random.

A default action that happens to be the policy's own choice is as good as a policy step, and the
reverse. Pooling only those is safe even when the state hides what the policy sees. The other
default actions are weighted to their known shares, which removes the luck of the draw.
"""

import numpy as np
import pandas as pd

from causaltraj.core.types import Array
from causaltraj.effects.markov_model import (
    Transitions,
    TwoArmModel,
    fit_model,
    row_weights,
    weighted_model,
)
from causaltraj.logs.log import Log, column
from causaltraj.stats.randomization import uniformity_p_value

MAX_ACTIONS = 32
SIGNIFICANCE = 1e-4


def pooled_model(log: Log, transitions: Transitions) -> TwoArmModel:
    """The pooled model where the log allows it, and the plain one elsewhere."""
    rows = log.rows
    actions = _uniform_actions(log)
    if actions is None:
        return fit_model(log, transitions)
    taken, chosen, n_actions = actions
    agrees = taken == chosen
    cell = rows.state * n_actions + taken
    n_cells = rows.n_states * n_actions

    weight = row_weights(log)

    def per_row(counted: Array, index: Array, size: int, at: Array) -> Array:
        return np.bincount(index[counted], weight[counted], size)[at]

    everywhere = np.ones(len(taken), bool)
    visits = per_row(everywhere, rows.state, rows.n_states, rows.state)
    agreeing = per_row(agrees, rows.state, rows.n_states, rows.state)
    as_choice = per_row(everywhere, rows.state * n_actions + chosen, n_cells, cell)
    as_deviation = per_row(~agrees, cell, n_cells, cell)
    # The default agrees with the policy once in n_actions, and takes each other action as often.
    with np.errstate(invalid="ignore", divide="ignore"):
        default_weight = np.where(agrees, 1 / agreeing, (1 - as_choice / visits) / as_deviation)
    default_weight[weight == 0] = 0
    return weighted_model(rows, transitions, np.array([default_weight, agrees]), weight)


def _uniform_actions(log: Log) -> tuple[Array, Array, int] | None:
    """The actions taken and chosen, as codes, if the default ones are uniform on a few values."""
    if not all(
        pd.api.types.is_integer_dtype(log.steps.get(n)) for n in ("action", "policy_action")
    ):
        return None
    both = np.r_[column(log, "action"), column(log, "policy_action")]
    codes, values = pd.factorize(both, sort=True, use_na_sentinel=False)
    (taken, chosen) = np.split(codes, 2)
    n = len(values)
    mutated = ~log.rows.followed
    if not 1 < n <= MAX_ACTIONS or not mutated.any() or (taken != chosen)[~mutated].any():
        return None
    # A fixed, repeated or masked default shows as a pattern given the choice or the last action.
    for given in (chosen, np.roll(taken, 1)):
        table = np.bincount((given * n + taken)[mutated], minlength=n * n).reshape(n, n)
        if uniformity_p_value(table[table.any(axis=1)]) < SIGNIFICANCE:
            return None
    return taken, chosen, n
