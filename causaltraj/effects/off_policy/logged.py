"""A log's steps as arrays, and how much each counts for the policy acting alone."""

import numpy as np
import pandas as pd

from causaltraj.core.types import Array
from causaltraj.effects.weights import action_keys
from causaltraj.logs.designs import SAMPLED
from causaltraj.logs.log import Log, column, step_features
from causaltraj.logs.observations import feature_names
from causaltraj.logs.schema import ACTION_PROBABILITY, LOGGED_PROPENSITY
from causaltraj.logs.settings import Setup
from causaltraj.models.traces import Steps

MAX_LEARNING_ROWS = 400_000


def steps_of(log: Log) -> Steps:
    """With the features, or else the states."""
    rows = log.rows
    features = step_features(log)
    is_usable = features is not None and features.size
    return Steps(rows.last, rows.reward, features if is_usable else rows.state)  # type: ignore[arg-type]


def propensities(log: Log) -> Array:
    """As they were logged, also in episodes that have taught rules since."""
    is_kept = LOGGED_PROPENSITY in log.steps
    return column(log, LOGGED_PROPENSITY) if is_kept else log.rows.propensity


def policy_ratios(log: Log) -> Array:
    """Per row, the policy's chance of what was done over the logger's."""
    if log.design != SAMPLED:
        return log.rows.followed / np.where(log.rows.followed, propensities(log), 1)
    if "policy_action" not in log.steps:  # The logger is the policy.
        return np.ones(len(log.steps))
    agrees = action_keys(log) == action_keys(log, "policy_action")
    return agrees / column(log, ACTION_PROBABILITY)


def halves(log: Log, seed: int) -> tuple[Array, Array]:
    """Per row: is it in the first of two random halves, and does a model of its half learn it?

    The rows' own numbering of episodes follows their outcomes, which a split must not.
    """
    position = pd.factorize(log.steps["episode"])[0][log.rows.source]
    draw = (np.random.default_rng(seed).permutation(log.n_episodes) / log.n_episodes)[position]
    return draw < 0.5, draw % 0.5 < MAX_LEARNING_ROWS / len(position)


def logged_feature_names(setup: Setup) -> list[str]:
    """The user's, a known task's, or those that their layout gives."""
    names = feature_names(setup.provenance.step_feature_layout or ())
    system = setup.system
    given = system.feature_names if system else setup.provenance.feature_names
    if system and system.features == "observation":
        given = given or system.fitted_abstraction.get("bin_names")
    return list(given) if given and len(given) == len(names) else names
