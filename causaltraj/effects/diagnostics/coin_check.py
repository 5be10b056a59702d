"""Did the coins fall as the logged propensities say? Every estimate rests on that."""

import numpy as np
import pandas as pd
from scipy import special

from causaltraj.core.types import Array
from causaltraj.effects.fit import Diagnostic
from causaltraj.effects.weights import action_keys
from causaltraj.logs.designs import SAMPLED
from causaltraj.logs.log import Log, column
from causaltraj.logs.schema import ACTION_PROBABILITY
from causaltraj.stats.randomization import Coins, p_values

FALSE_ALARM_RATE = 0.001
ROUNDING = 0.02  # of probabilities that were saved with few digits
MAX_COINS = 300_000
USUAL_CAUSES = (
    "There are two usual causes. The column holds the probability of the chosen action, where it "
    "must hold that of following the policy. Or rows where no intervention was available kept "
    "their propensity, where they must have 1."
)
REVERSED = (
    "They would match the other way round. A flag that marks the random steps is named as "
    "mutated, not as followed_policy, and the propensity is the chance of following the policy."
)


def coin_check(log: Log) -> Diagnostic:
    """Compare coins with their logged chances: overall, by chance, by state and by step."""
    name = "Coins match propensities"
    rows = log.rows
    if log.design == SAMPLED:
        return _weights_check(log, name)
    heads, chance = (column(log, name) for name in log.setup.experiment.design.coin_columns)
    thrown = np.flatnonzero((chance > 0) & (chance < 1))[:MAX_COINS]
    if not thrown.size:
        return Diagnostic(name, None, "No coin was thrown: every step was forked.")
    heads = heads[thrown]
    chance = chance[thrown]
    groupings = {
        "overall": np.zeros(len(thrown), int),
        "at one level of the propensity": (chance * 10).astype(int),
        "in one state": rows.state[thrown],
        "in one stretch of the episodes": np.log2(rows.step[thrown] + 1).astype(int),
    }
    for where, group in groupings.items():
        p = p_values(Coins(group, np.ones(len(group)), chance, heads, int(group.max()) + 1))
        if p.min() * len(np.unique(group)) * len(groupings) < FALSE_ALARM_RATE:
            worst = group == p.argmin()
            is_reversed = where == "overall" and _match_when_reversed(heads, chance)
            return Diagnostic(
                name,
                False,
                f"The coins do not match the log: {where}, {heads[worst].mean():.1%} of "
                f"{worst.sum():,} fell one way where it says {chance[worst].mean():.1%}. The "
                "effects and p-values cannot be trusted until the propensities are right. "
                + (REVERSED if is_reversed else USUAL_CAUSES),
            )
    shares = f"{heads.mean():.1%} seen, {chance.mean():.1%} expected"
    return Diagnostic(name, True, f"{len(thrown):,} coins fell as the log says ({shares}).")


def _match_when_reversed(heads: Array, chance: Array) -> bool:
    one_group = np.zeros(len(heads), int)
    (p,) = p_values(Coins(one_group, np.ones(len(heads)), chance, ~heads, 1))
    return bool(p >= FALSE_ALARM_RATE)


def _weights_check(log: Log, name: str) -> Diagnostic:
    """If the probabilities are right, no action's inverse probabilities average more than 1."""
    inverse = 1 / column(log, ACTION_PROBABILITY)[:MAX_COINS]
    taken = pd.factorize(action_keys(log)[:MAX_COINS])[0]
    n = len(inverse)
    means = np.bincount(taken, inverse) / n
    errors = np.sqrt(np.maximum(np.bincount(taken, inverse**2) / n - means**2, 0) / n)
    limit = -special.ndtri(FALSE_ALARM_RATE / len(means))
    if (means - limit * errors > 1 + ROUNDING).any():
        return Diagnostic(
            name,
            False,
            f"The action probabilities do not match the log: one action was taken "
            f"{means.max():.2f} times as often as they imply. The effects and p-values cannot be "
            "trusted until the column holds the logger's chance of the action that it took.",
        )
    return Diagnostic(name, True, "No action was taken more often than its probabilities imply.")
