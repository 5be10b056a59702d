"""Is the log large enough, and if not, how large would it have to be?"""

import math

import numpy as np
import pandas as pd
from scipy import stats

from causaltraj.core.types import Array
from causaltraj.effects.fit import Diagnostic
from causaltraj.effects.result import DISCOVERY_LEVEL
from causaltraj.logs.log import Log

ENOUGH_EPISODES = 10
POWER = 0.8
# The effect to plan for, as a share of the spread of the episodes' returns.
PLANNED_EFFECT = 0.25


def data_check(log: Log, effects: pd.DataFrame) -> Diagnostic:
    rows = log.rows
    steps = pd.Series(np.bincount(rows.state[rows.fork == 0], minlength=rows.n_states), rows.keys)
    share = effects["state"].map(steps / steps.sum()).to_numpy()
    enough = (effects[["n_policy", "n_default"]].min(axis=1) >= ENOUGH_EPISODES).to_numpy()
    covered = float(share[enough].sum())
    verdict = (
        f"{enough.sum():,} of {len(effects):,} states have at least {ENOUGH_EPISODES} episodes in "
        f"each arm. They account for {covered:.0%} of the steps."
    )
    outcome = rows.returns_onward(float(effects["discount"].iloc[0]))
    if size := float(f"{PLANNED_EFFECT * outcome.std():.1g}"):
        needed = episodes_needed(log, effects, size, outcome.std())
        order = np.argsort(needed)
        count = needed[order][np.searchsorted(np.cumsum(share[order]), share.sum() / 2)]
        if np.isfinite(count):
            verdict += (
                f" About {round_count(count):,} episodes would resolve an effect of {size:g} in "
                f"the states that carry half of the steps; the log has {rows.n_episodes:,}."
            )
    advice = "" if covered >= 0.5 else " Collect more episodes, or use a coarser abstraction."
    return Diagnostic("Enough data", not advice, verdict + advice)


def episodes_needed(log: Log, effects: pd.DataFrame, size: float, spread: float) -> Array:
    """Per state, the episodes with which an effect of `size` is found four times in five.

    The test is taken to be corrected for all states. Where the arms are too thin for a standard
    error to be trusted, it comes from `spread`, that of the log's outcomes.
    """
    arms = effects[["n_policy", "n_default"]].to_numpy()
    rows = log.rows
    rate = 0.5 if not rows.randomized.any() else rows.propensity[rows.randomized].mean()
    with np.errstate(divide="ignore"):
        planned = spread / np.sqrt(arms.sum(axis=1) * rate * (1 - rate))
    is_measured = (arms.min(axis=1) >= ENOUGH_EPISODES) & effects["std_error"].notna()
    error = np.where(is_measured, effects["std_error"], planned)
    z = stats.norm.isf(DISCOVERY_LEVEL / 2 / len(effects)) + stats.norm.ppf(POWER)
    return rows.n_episodes * (z * error / size) ** 2


def round_count(count: float) -> int:
    return math.ceil(float(f"{count:.2g}"))
