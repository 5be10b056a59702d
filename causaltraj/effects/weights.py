"""How much each row counts for the policy's arm and for the default's."""

import numpy as np

from causaltraj.core.reading import cells
from causaltraj.core.types import Array
from causaltraj.logs.designs import SAMPLED
from causaltraj.logs.log import Log, column
from causaltraj.logs.schema import ACTION_PROBABILITY, LEARNED_FROM


def is_held_out(log: Log) -> Array:
    """Per row. Episodes that taught the rules count toward no effect."""
    if LEARNED_FROM not in log.steps:
        return np.ones(len(log.steps), bool)
    return ~column(log, LEARNED_FROM)


def held_out_episodes(log: Log) -> Array:
    """The numbers of the episodes that count toward effects."""
    return np.unique(log.rows.episode[is_held_out(log) & log.rows.first])


def action_keys(log: Log, name: str = "action") -> Array:
    """As text, in the order of the log's rows, so that 1 and 1.0 are one action."""
    return cells.keys(log.steps[name]).str.removesuffix(".0").to_numpy()[log.rows.source]


def inverse_propensities(followed: Array, propensity: Array) -> Array:
    """One over the probability of the arm that was drawn, and 0 where no coin decided."""
    chance = np.where(followed, propensity, 1 - propensity)
    is_coin = (propensity > 0) & (propensity < 1)
    return np.divide(1, chance, out=np.zeros(len(chance)), where=is_coin)


def by_arm(followed: Array, weight: Array) -> Array:
    """[arms, rows] The policy's arm comes first."""
    return np.array([followed, ~followed]) * weight


def arm_weights(log: Log) -> Array:
    """[arms, rows] Inverse probabilities, or importance weights, with the mean 1 at a decision."""
    rows = log.rows
    if log.design != SAMPLED:
        return by_arm(rows.followed, inverse_propensities(rows.followed, rows.propensity))
    inverse = is_held_out(log) / column(log, ACTION_PROBABILITY)
    default = inverse / (log.setup.experiment.actions or 1)
    if "policy_action" not in log.steps:  # The logger is the policy.
        return np.array([inverse > 0, default])
    agrees = action_keys(log) == action_keys(log, "policy_action")
    return np.array([inverse * agrees, default])
