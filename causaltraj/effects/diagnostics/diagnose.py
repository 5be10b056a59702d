"""All checks of a log and its effects, each with a verdict in plain words and a bounded cost."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from causaltraj.core.text import number
from causaltraj.core.types import Array
from causaltraj.effects.catalogue import estimator_named, fit_estimator
from causaltraj.effects.causal_model import decision_graph, estimate_by_state, identify, quiet_dowhy
from causaltraj.effects.decisions import Decisions, decisions_of
from causaltraj.effects.diagnostics.coin_check import FALSE_ALARM_RATE, coin_check
from causaltraj.effects.diagnostics.logged_return import LOGGED_RETURN, logged_return_check
from causaltraj.effects.diagnostics.markov_check import markov_check
from causaltraj.effects.diagnostics.sample_size import data_check, episodes_needed, round_count
from causaltraj.effects.fit import Diagnostic, Options
from causaltraj.effects.inference.testing import randomization_p_values
from causaltraj.effects.markov_model import transitions_of
from causaltraj.logs.designs import MUTATING, SAMPLED
from causaltraj.logs.log import Log
from causaltraj.stats.multiplicity import DISCOVERY_LEVEL, q_values
from causaltraj.stats.randomization import Coins

REFUTERS = {
    "data_subset_refuter": ("Subset refuter", "a fifth of the decisions is left out"),
    "random_common_cause": ("Random common cause refuter", "pure noise is adjusted for"),
}
TOP_STATES = 3
SIMULATIONS = 30
MAX_ROWS = 20_000
# DoWhy's p-value asks only if the refits centre on the estimate, and they nearly always do.
# An effect is fragile here if a tenth of the refits move it by this share of its size.
FRAGILE_CHANGE = 0.5
PLACEBO = "Placebo"
PLACEBOS = 19
MAX_COINS = 100_000


def diagnose(
    log: Log,
    table: pd.DataFrame,
    asked: Mapping[str, Any],
    coins: Coins | None,
    decisions: Decisions | None,
) -> tuple[Diagnostic, ...]:
    """`table` has the effects, and `asked` their options. The rest is what their fit kept."""
    if log.design == SAMPLED:
        return summed_checks(log, table)
    name = table["estimator"].iloc[0]
    discount = float(table["discount"].iloc[0])
    seed = asked.get("seed", 0)
    options = Options(discount, seed=seed)
    estimator = estimator_named(name)
    if coins is None and estimator.has_test:  # The effects were read from a file.
        covariates = tuple(asked.get("covariates", ()))
        fit = fit_estimator(log, name, replace(options, covariates=covariates))
        coins = fit.coins
        decisions = fit.details.get("decisions")
    tested = f"the randomization test of {name}"
    refitted = name
    if decisions is None and log.design in MUTATING:
        decisions = decisions_of(log, options)
        refitted = f"ipw (DoWhy cannot refit {name})"
        if coins is None:
            coins = decisions.coins()
            tested = f"the randomization test of ipw ({name} has none)"
    checks = list(summed_checks(log, table))
    if coins is not None:
        checks.append(placebo_check(coins, tested, seed))
    checks += refuter_checks(decisions, refitted, table, seed)
    if estimator.is_markov:
        checks.append(markov_check(log, transitions_of(log, discount), seed))
    return tuple(sorted(checks, key=lambda check: check.name == LOGGED_RETURN))


def summed_checks(log: Log, table: pd.DataFrame) -> tuple[Diagnostic, ...]:
    """Those that read a log of any size, part by part."""
    checks = coin_check(log), data_check(log, table), logged_return_check(log)
    return tuple(filter(None, checks))


def placebo_check(coins: Coins, tested: str, seed: int) -> Diagnostic:
    """Redraw the coins with the outcomes fixed, so no effect is real. `tested` names the test."""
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
        return Diagnostic(PLACEBO, False, f"{count} Do not trust this log's q-values.")
    if evidence(coins.heads)[0] <= max(strength for strength, _ in fakes):
        return Diagnostic(
            PLACEBO,
            False,
            f"By {tested}, the real coins show no more effect than redrawn ones. Either the log is "
            "too small, the policy is no better than the default, or the flags are not the "
            "real coins.",
        )
    return Diagnostic(PLACEBO, True, f"{count} The real coins show more than any redrawn ones.")


def refuter_checks(
    decisions: Decisions | None, refitted: str, effects: pd.DataFrame, seed: int
) -> list[Diagnostic]:
    both_arms = effects[["n_policy", "n_default"]].min(axis=1) > 0
    usable = effects[(effects["status"] == "ok") & both_arms & (effects["effect"] != 0)]
    top = usable.sort_values(["p_value", "effect"], ascending=[True, False])["state"][:TOP_STATES]
    if decisions is None or top.empty:
        reason = "A branch log has no arms to refit." if decisions is None else "No effect to test."
        return [Diagnostic(name, None, reason) for name, _ in REFUTERS.values()]
    changes = pd.DataFrame({key: _changes(decisions, key, seed) for key in top})
    checks = []
    for method, (name, how) in REFUTERS.items():
        worst = changes.loc[method].idxmax()
        change = changes.loc[method, worst]
        if change < FRAGILE_CHANGE:
            verdict = (
                f"the top {len(top)} effects by {refitted} move by at most {change:.0%} in 9 "
                "refits of 10."
            )
        else:
            own = (effects["state"] == worst).to_numpy()
            size = abs(effects["effect"][own].iloc[0])
            spread = decisions["outcome"].std()
            needed = episodes_needed(decisions.log, effects, size, spread)[own]
            verdict = (
                f"the effect of state {worst} by {refitted} often moves by more than half its "
                f"size. It rests on a few decisions: about {round_count(needed[0]):,} episodes "
                f"would resolve an effect of that size ({number(size, 2)}) there."
            )
        checks.append(Diagnostic(name, bool(change < FRAGILE_CHANGE), f"When {how}, {verdict}"))
    return checks


def _changes(decisions: Decisions, key: str, seed: int) -> dict[str, float]:
    """By refuter, the 90th percentile of the refits' relative change."""
    rows = decisions.frame[decisions.frame["state"] == key].head(MAX_ROWS)
    rows = rows.assign(state=rows["state"].cat.remove_unused_categories())
    refits: list[float] = []
    model, estimand = identify(rows, decision_graph())
    estimate = estimate_by_state(model, estimand, on_refit=lambda value: refits.append(value))
    changes = {}
    for method in REFUTERS:
        refits.clear()
        # A generator object, unlike a number, gives new subsets and spares the global one.
        generator = np.random.RandomState(np.random.MT19937(seed))
        with quiet_dowhy(), np.errstate(all="ignore"):
            model.refute_estimate(
                estimand, estimate, method, num_simulations=SIMULATIONS, random_state=generator
            )
            relative = np.nan_to_num(np.abs(np.array(refits) / estimate.value - 1), nan=1, posinf=1)
        changes[method] = float(np.quantile(relative, 0.9))
    return changes
