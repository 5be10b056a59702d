"""Did the coins fall as the logged propensities say? Every estimate rests on that."""

import numpy as np

from causaltraj.effects.fit import Diagnostic
from causaltraj.logs.log import Log, column
from causaltraj.stats.randomization import Coins, p_values

FALSE_ALARM_RATE = 0.001
MAX_COINS = 300_000
USUAL_CAUSES = (
    "There are two usual causes. The column holds the probability of the chosen action, where it "
    "must hold that of following the policy. Or rows where no intervention was available kept "
    "their propensity, where they must have 1."
)


def coin_check(log: Log) -> Diagnostic:
    """Compare coins with their logged chances: overall, by chance, by state and by step."""
    name = "Coins match propensities"
    rows = log.rows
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
            return Diagnostic(
                name,
                False,
                f"The coins do not match the log: {where}, {heads[worst].mean():.1%} of "
                f"{worst.sum():,} fell one way where it says {chance[worst].mean():.1%}. The "
                "effects and p-values cannot be trusted until the propensities are right. "
                + USUAL_CAUSES,
            )
    shares = f"{heads.mean():.1%} seen, {chance.mean():.1%} expected"
    return Diagnostic(name, True, f"{len(thrown):,} coins fell as the log says ({shares}).")
