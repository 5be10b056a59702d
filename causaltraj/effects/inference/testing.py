"""One p-value that answers the same question as the interval.

The randomization test holds in thin states, but tests that the coin changes nothing at all, and
is too small where the coin changes only the spread. The bootstrap's test is about the mean. An
effect's p-value is the largest of them.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from causaltraj.core.types import Array
from causaltraj.logs.rows import Rows
from causaltraj.stats.multiplicity import DISCOVERY_LEVEL
from causaltraj.stats.permutation import permutation_p_values
from causaltraj.stats.randomization import Coins, arm_coins, normal_p_values, p_values


def randomization_p_values(coins: Coins) -> Array:
    return permutation_p_values(coins) if coins.has_arms else p_values(coins)


def with_normal_test(
    columns: Mapping[str, Array], effect: Array, null_error: Array | None = None
) -> dict[str, Array]:
    """Resamples cannot reach far into the tail, so the normal curve stands in there."""
    normal = normal_p_values(effect, columns["std_error"] if null_error is None else null_error)
    return {**columns, "p_value": np.fmax(columns["p_value"], normal)}


def is_supported(effects: pd.DataFrame) -> pd.Series:
    """Do both the test and the interval say that the effect is not zero?"""
    excludes_zero = (effects["ci_low"] > 0) | (effects["ci_high"] < 0)
    return (effects["q_value"] < DISCOVERY_LEVEL) & excludes_zero


def is_clear(effects: pd.DataFrame) -> pd.Series:
    return effects["clear"] if "clear" in effects else is_supported(effects)


def row_coins(rows: Rows, outcome: Array) -> Coins:
    """The coins of a log's randomized rows, given an outcome for every row."""
    columns = rows.state, rows.followed, rows.propensity, outcome
    state, followed, propensity, drawn = (column[rows.randomized] for column in columns)
    return arm_coins(state, followed, propensity, drawn, rows.n_states)
