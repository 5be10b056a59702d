"""The placebo: redraw the coins with the outcomes held fixed, so that no effect is real."""

import numpy as np
from scipy import stats

from causaltraj.core.types import Array
from causaltraj.effects.diagnostics.coin_check import FALSE_ALARM_RATE
from causaltraj.effects.fit import Diagnostic
from causaltraj.effects.inference.testing import randomization_p_values
from causaltraj.stats.multiplicity import DISCOVERY_LEVEL, q_values
from causaltraj.stats.randomization import Coins

NAME = "Placebo"
PLACEBOS = 19
MAX_COINS = 100_000


def placebo_check(coins: Coins, tested: str, seed: int) -> Diagnostic:
    """`tested` names the test that the coins belong to."""
    rng = np.random.default_rng(seed)
    coins = coins.where(np.arange(min(len(coins.group), MAX_COINS)))
    present = np.bincount(coins.group, minlength=coins.n_groups) > 0

    def evidence(heads: Array) -> tuple[float, bool]:
        p = randomization_p_values(coins._replace(heads=heads))[present]
        # Fisher's sum of log p-values, less the part that every null state would add.
        strength = np.maximum(-np.log(np.maximum(p, 1e-300) / DISCOVERY_LEVEL), 0).sum()
        return float(strength), bool((q_values(p) < DISCOVERY_LEVEL).any())

    fakes = [evidence(rng.random(len(coins.group)) < coins.chance) for _ in range(PLACEBOS)]
    alarms = sum(found for _, found in fakes)
    most = int(stats.binom.isf(FALSE_ALARM_RATE, PLACEBOS, DISCOVERY_LEVEL))
    count = (
        f"With the coins redrawn {PLACEBOS} times, {tested} made a discovery in {alarms} of them. "
        f"Chance gives about 1, and rarely more than {most}."
    )
    if alarms > most:
        return Diagnostic(NAME, False, f"{count} Do not trust this log's q-values.")
    if evidence(coins.heads)[0] <= max(strength for strength, _ in fakes):
        return Diagnostic(
            NAME,
            False,
            f"By {tested}, the real coins show no more effect than redrawn ones. Either the log is "
            "too small, the policy is no better than the default, or the flags are not the "
            "real coins.",
        )
    return Diagnostic(NAME, True, f"{count} The real coins show more than any redrawn ones.")
