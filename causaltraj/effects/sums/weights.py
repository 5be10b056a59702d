"""How much each row counts for the policy's arm and for the default's."""

import numpy as np
import pandas as pd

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


def action_keys(log: Log, name: str = "action") -> pd.Series:
    """As text, in the order of the log's rows, so that 1 and 1.0 are one action."""
    return cells.keys(log.steps[name]).str.removesuffix(".0").iloc[log.rows.source]


def row_arm_weights(log: Log) -> tuple[Array, Array]:
    """Inverse probabilities, or importance weights. Each has the mean 1 at a decision."""
    rows = log.rows
    if log.design != SAMPLED:
        chance = np.where(rows.followed, rows.propensity, 1 - rows.propensity)
        weight = np.divide(1, chance, out=np.zeros(len(chance)), where=rows.randomized)
        return weight * rows.followed, weight * ~rows.followed
    inverse = is_held_out(log) / column(log, ACTION_PROBABILITY)
    default = inverse / (log.setup.experiment.actions or 1)
    if "policy_action" not in log.steps:  # The logger is the policy.
        return 1.0 * (inverse > 0), default
    agrees = action_keys(log).to_numpy() == action_keys(log, "policy_action").to_numpy()
    return inverse * agrees, default
