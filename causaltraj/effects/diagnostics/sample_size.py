"""Is the log large enough, and if not, how large would it have to be?"""

import math
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from causaltraj.core.text import number
from causaltraj.core.types import Array
from causaltraj.effects.estimators.summed import POOR_OVERLAP
from causaltraj.effects.fit import Diagnostic, Options
from causaltraj.effects.state_sums import sum_log
from causaltraj.logs.log import Log
from causaltraj.stats.multiplicity import DISCOVERY_LEVEL

ENOUGH_EPISODES = 10
POWER = 0.8
# As shares of the spread of the returns: the effect to plan for, and one that any log must find.
PLANNED_EFFECT = 0.25
LARGE_EFFECT = 0.8
NAME = "Enough data"
MORE = "Collect more episodes, or use a coarser abstraction."


def data_check(log: Log, effects: pd.DataFrame) -> Diagnostic:
    found = sum_log(log, partial(_moments, float(effects["discount"].iloc[0])), Options(None))
    steps = pd.Series(found.sums["steps"], found.keys)
    share = effects["state"].map(steps / steps.sum()).to_numpy()
    enough = (effects[["n_policy", "n_default"]].min(axis=1) >= ENOUGH_EPISODES).to_numpy()
    is_poor = (effects["status"] == POOR_OVERLAP).to_numpy()
    enough = enough & ~is_poor
    covered = float(share[enough].sum())
    overlap = ", with every action tried" if is_poor.any() else ""
    verdict = (
        f"{enough.sum():,} of {len(effects):,} states have at least {ENOUGH_EPISODES} episodes in "
        f"each arm{overlap}. They account for {covered:.0%} of the steps."
    )
    is_enough = covered >= 0.5
    counts, means, variances = found.sums["returns"].to_numpy().T
    between = (means - np.average(means, weights=counts)) ** 2
    spread = math.sqrt(np.average(variances + between, weights=counts))
    size = float(f"{PLANNED_EFFECT * spread:.1g}")
    count = math.nan
    if size:
        needed = episodes_needed(log, effects, size, spread)
        order = np.argsort(needed)
        count = needed[order][np.searchsorted(np.cumsum(share[order]), share.sum() / 2)]
    if math.isfinite(count):
        findable = size * math.sqrt(count / log.n_episodes)
        is_enough &= bool(findable <= LARGE_EFFECT * spread)
        verdict += " In the states that carry half of the steps, "
        if is_enough:
            verdict += _what_is_found(findable)
        else:
            verdict += (
                f"it would take about {round_count(count):,} episodes to resolve an effect of "
                f"{number(size)}. The log has {log.n_episodes:,}."
            )
    return Diagnostic(NAME, is_enough, verdict if is_enough else f"{verdict} {MORE}")


def _moments(discount: float, log: Log) -> dict[str, Any]:
    """The returns have a row for each chunk, named by its first episode."""
    rows = log.rows
    returns = rows.returns_onward(discount)
    moments = [[len(returns), returns.mean(), returns.var()]]
    return {
        "steps": np.bincount(rows.state[rows.fork == 0], minlength=rows.n_states),
        "returns": pd.DataFrame(moments, log.steps["episode"].iloc[:1]),
    }


def episodes_needed(log: Log, effects: pd.DataFrame, size: float, spread: float) -> Array:
    """Per state, the episodes with which an effect of `size` is found four times in five.

    The test is taken to be corrected for all states. Where the arms are too thin for a standard
    error to be trusted, it comes from `spread`, that of the log's outcomes.
    """
    arms = effects[["n_policy", "n_default"]].to_numpy()
    rows = log.pilot.rows
    rate = 0.5 if not rows.randomized.any() else rows.propensity[rows.randomized].mean()
    with np.errstate(divide="ignore"):
        planned = spread / np.sqrt(arms.sum(axis=1) * rate * (1 - rate))
    is_measured = (arms.min(axis=1) >= ENOUGH_EPISODES) & effects["std_error"].notna()
    error = np.where(is_measured, effects["std_error"], planned)
    z = stats.norm.isf(DISCOVERY_LEVEL / 2 / len(effects)) + stats.norm.ppf(POWER)
    return log.n_episodes * (z * error / size) ** 2


def round_count(count: float) -> int:
    return math.ceil(float(f"{count:.2g}"))


def _what_is_found(size: float) -> str:
    if not size:
        return "the effects are measured without noise."
    return f"an effect of {number(size, 2)} would be found four times in five."
