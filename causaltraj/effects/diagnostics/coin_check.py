"""Did the coins fall as the logged propensities say? Every estimate rests on that."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from causaltraj.core.types import Array
from causaltraj.effects.fit import Diagnostic, Options
from causaltraj.effects.state_sums import sum_log
from causaltraj.effects.weights import action_keys
from causaltraj.logs.designs import SAMPLED
from causaltraj.logs.log import Log, column
from causaltraj.logs.schema import ACTION_PROBABILITY

FALSE_ALARM_RATE = 0.001
ROUNDING = 0.02  # of probabilities that were saved with few digits
NAME = "Coins match propensities"
STRETCHES = 8  # of a log, or of each chunk of a large one
IN_STATE, IN_TIME = "in one state", "in one stretch of the log"
USUAL_CAUSES = (
    "There are two usual causes. The column holds the probability of the chosen action, where it "
    "must hold that of following the policy. Or rows where no intervention was available kept "
    "their propensity, where they must have 1."
)
DRIFTED = (
    "If the rate changed during the run, each row needs the propensity that held then. If the "
    "episodes were sorted by how they went, put them back in their order."
)
REVERSED = (
    "They would match the other way round. A flag that marks the random steps is named as "
    "mutated, not as followed_policy, and the propensity is the chance of following the policy."
)


def coin_check(log: Log) -> Diagnostic:
    """Compare all coins with their logged chances: overall, by chance, state, step and time."""
    return coin_verdict(sum_log(log, coin_sums, Options(None)).sums)


def coin_sums(log: Log) -> dict[str, Any]:
    """By group: the coins, their heads, and the mean and variance that their chances imply."""
    rows = log.rows
    if log.design == SAMPLED:
        inverse = 1 / column(log, ACTION_PROBABILITY)
        weights = pd.DataFrame({"count": 1.0, "sum": inverse, "squares": inverse**2})
        return {"inverses": weights.groupby(action_keys(log)).sum()}
    heads, chance = (column(log, name) for name in log.setup.experiment.design.coin_columns)
    (thrown,) = ((chance > 0) & (chance < 1)).nonzero()
    chance = chance[thrown]
    terms = np.ones(len(thrown)), heads[thrown], chance, chance * (1 - chance)

    def summed(group: Array, count: int = 0) -> Array:
        return np.column_stack([np.bincount(group, own, count) for own in terms]).astype(float)

    groupings = {
        "overall": np.zeros(len(thrown), int),
        "at one level of the propensity": (chance * 10).astype(int),
        "in one stretch of the episodes": np.log2(rows.step[thrown] + 1).astype(int),
    }
    sums: dict[str, Any] = {where: pd.DataFrame(summed(own)) for where, own in groupings.items()}
    sums[IN_STATE] = summed(rows.state[thrown], rows.n_states)
    stretches = summed(rows.source[thrown].astype(int) * STRETCHES // len(rows.source))
    first = log.steps["episode"].iloc[0]  # It tells this chunk from the others.
    sums[IN_TIME] = pd.DataFrame(stretches, [f"{first} {n}" for n in range(len(stretches))])
    return {f"coins {where}": own for where, own in sums.items()}


def coin_verdict(sums: dict[str, Any]) -> Diagnostic:
    """From the `coin_sums` of a whole log, which may stand among others."""
    if "inverses" in sums:
        return _weights_verdict(sums["inverses"])
    groupings = {
        name.removeprefix("coins "): np.asarray(own)[np.asarray(own)[:, 0] > 0]
        for name, own in sums.items()
        if name.startswith("coins ")
    }
    if not len(overall := groupings["overall"]):
        return Diagnostic(NAME, None, "No coin was thrown: every step was forked.")
    for where, groups in groupings.items():
        count, heads, mean, variance = groups.T
        if where == IN_TIME and np.count_nonzero(heads % count) <= 1:
            continue  # A table that lists one arm after the other shows nothing of time.
        p = _p_values(count, heads, mean, variance)
        if p.min() * len(p) * len(groupings) < FALSE_ALARM_RATE:
            worst = p.argmin()
            cause = DRIFTED if where == IN_TIME else USUAL_CAUSES
            if (
                where == "overall"
                and _p_values(count, count - heads, mean, variance)[0] >= FALSE_ALARM_RATE
            ):
                cause = REVERSED
            return Diagnostic(
                NAME,
                False,
                f"The coins do not match the log: {where}, {heads[worst] / count[worst]:.1%} of "
                f"{count[worst]:,.0f} fell one way where it says {mean[worst] / count[worst]:.1%}. "
                "The effects and p-values cannot be trusted until the propensities are right. "
                + cause,
            )
    count, heads, mean, _ = overall[0]
    shares = f"{heads / count:.1%} seen, {mean / count:.1%} expected"
    return Diagnostic(NAME, True, f"{count:,.0f} coins fell as the log says ({shares}).")


def _p_values(count: Array, heads: Array, mean: Array, variance: Array) -> Array:
    """The binomial's, which is exact for equal chances and an upper bound for others (Hoeffding).

    Bennett's bound is the tighter one where the chances differ much.
    """
    chance = mean / count
    upper = np.where(heads > 0, special.betainc(heads, count - heads + 1, chance), 1)
    lower = np.where(heads < count, special.betainc(count - heads, heads + 1, 1 - chance), 1)
    gap = np.abs(heads - mean)
    bennett = np.exp(gap - (variance + gap) * np.log1p(gap / variance))
    return np.minimum(1, 2 * np.min([upper, lower, bennett], axis=0))


def _weights_verdict(inverses: pd.DataFrame) -> Diagnostic:
    """If the probabilities are right, no action's inverse probabilities average more than 1."""
    n = inverses["count"].sum()
    means = inverses["sum"] / n
    errors = np.sqrt(np.maximum(inverses["squares"] / n - means**2, 0) / n)
    limit = -special.ndtri(FALSE_ALARM_RATE / len(means))
    if (means - limit * errors > 1 + ROUNDING).any():
        return Diagnostic(
            NAME,
            False,
            f"The action probabilities do not match the log: one action was taken "
            f"{means.max():.2f} times as often as they imply. The effects and p-values cannot be "
            "trusted until the column holds the logger's chance of the action that it took.",
        )
    return Diagnostic(NAME, True, "No action was taken more often than its probabilities imply.")
