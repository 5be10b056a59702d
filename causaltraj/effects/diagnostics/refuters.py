"""DoWhy's refuters on the top states. They are sanity checks: passing them proves nothing."""

import numpy as np
import pandas as pd

from causaltraj.core.text import number
from causaltraj.effects.causal_model import decision_graph, estimate_by_state, identify, quiet_dowhy
from causaltraj.effects.decisions import Decisions
from causaltraj.effects.diagnostics.sample_size import episodes_needed, round_count
from causaltraj.effects.fit import Diagnostic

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
