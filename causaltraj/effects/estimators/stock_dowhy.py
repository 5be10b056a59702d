"""`dowhy:METHOD`: a stock DoWhy backdoor estimator on a few states, as a cross-check."""

from pkgutil import iter_modules
from typing import Any

import numpy as np
import pandas as pd
import statsmodels.api as sm
from dowhy import causal_estimators
from dowhy.causal_estimator import estimate_effect

from causaltraj.core.checks import check_choice
from causaltraj.core.progress import late_progress_bar
from causaltraj.core.types import Array
from causaltraj.effects.causal_model import (
    OUTCOME,
    TREATMENT,
    decision_graph,
    identify,
    quiet_dowhy,
)
from causaltraj.effects.decisions import decisions_of
from causaltraj.effects.estimators.regression import MIN_EPISODES
from causaltraj.effects.fit import Fit, Options
from causaltraj.logs.log import Log
from causaltraj.stats.paired import t_test
from causaltraj.stats.permutation import permutation_p_values

TOP_STATES = 10
MAX_RESAMPLES = 50
FEW_PROPENSITIES = 10
ROWS_PER_STRATUM = 100
# Base classes, and estimators of other estimands than the backdoor's.
NOT_BACKDOOR = {
    *("propensity_score", "regression"),
    *("instrumental_variable", "regression_discontinuity", "two_stage_regression"),
}
PARAMETERS: dict[str, dict[str, Any]] = {
    "generalized_linear_model": {"glm_family": sm.families.Gaussian()},
    # DoWhy's default clips at 0.05, which would bias known propensities beyond it.
    "propensity_score_weighting": {
        "weighting_scheme": "ips_normalized_weight",
        "min_ps_score": 0,
        "max_ps_score": 1,
    },
}


def check_variant(variant: str) -> None:
    modules = (module.name for module in iter_modules(causal_estimators.__path__))
    names = {name.removesuffix("_estimator") for name in modules if name.endswith("_estimator")}
    check_choice("DoWhy method", variant.removeprefix("backdoor."), sorted(names - NOT_BACKDOOR))


def stock_dowhy(log: Log, options: Options) -> Fit:
    method = options.variant.removeprefix("backdoor.")
    decisions = decisions_of(log, options, options.covariates)
    status = decisions.status()
    keys = log.rows.keys
    state = decisions.state
    smaller_arm = np.minimum(decisions.n_policy, decisions.n_default)
    chosen = np.isin(keys, options.states)
    if not options.states:
        evidence = np.where(status == "ok", permutation_p_values(decisions.coins()), np.inf)
        chosen[np.argsort(evidence, kind="stable")[:TOP_STATES]] = True
    status[(status == "ok") & ~chosen] = "not_selected"

    frame = _prepared(decisions.frame, method, options.seed)
    frames = {code: frame[state == code] for code in np.flatnonzero(status == "ok")}
    covariates = list(decisions.frame.columns[frame.columns.get_loc("outcome") + 1 :])
    model, estimand = identify(decisions.frame, decision_graph(covariates))
    failures: list[str] = []

    def reweighted(counts: Array) -> Array:
        effects = np.full(len(keys), np.nan)
        for code, own in frames.items():
            repeated = own.iloc[np.repeat(np.arange(len(own)), counts[own["episode"]].astype(int))]
            effects[code] = _estimate(method, repeated, estimand, failures)
        return effects

    effect = reweighted(np.ones(log.rows.n_episodes))
    status[(status == "ok") & ~np.isfinite(effect)] = "estimator_failed"
    notes = [f"DoWhy's {method} failed on some states: {failures[0]}"] if failures else []
    frames = {c: f for c, f in frames.items() if smaller_arm[c] >= MIN_EPISODES}
    uncertainty = {}
    resamples = min(options.resamples, MAX_RESAMPLES)
    if options.resamples:
        # DoWhy's own bootstrap resamples rows, from the global generator.
        rng = np.random.default_rng(options.seed)
        n = log.rows.n_episodes
        draws = []
        with late_progress_bar("Resampling episodes", resamples, show=options.progress) as advance:
            for _ in range(resamples):
                draws.append(reweighted(rng.multinomial(n, np.full(n, 1 / n))))
                advance(1)
        std_error = pd.DataFrame(draws).std().replace(0, np.nan).to_numpy()
        degrees = np.clip(smaller_arm, 2, resamples) - 1
        uncertainty = t_test(effect, std_error, degrees, options.level)
        notes.append(
            f"Intervals rest on {resamples} episode resamples, and need {MIN_EPISODES} episodes "
            "in each arm."
        )
        if not options.states:
            del uncertainty["p_value"]
            notes.append("These states were picked for their evidence, so they get no p-value.")
    return decisions.fit(
        effect=effect,
        status=status,
        reweighted=reweighted,
        resamples=resamples,
        uncertainty=uncertainty,
        notes=tuple(notes),
        details={"model": model, "estimand": estimand},
    )


def _prepared(frame: pd.DataFrame, method: str, seed: int) -> pd.DataFrame:
    """The state becomes a constant, and DoWhy gets the known propensities."""
    frame = frame.assign(state=0.0)
    if method.endswith("matching"):
        # All rows of a state tie, and DoWhy would match every one of them to the same row.
        frame["propensity"] += 1e-6 * np.random.default_rng(seed).random(len(frame))
    # The doubly robust estimator insists on fitting its own propensity model.
    return (
        frame if method == "doubly_robust" else frame.assign(propensity_score=frame["propensity"])
    )


def _parameters(method: str, rows: pd.DataFrame) -> dict[str, Any]:
    if method != "propensity_score_stratification":
        return PARAMETERS.get(method, {})
    # DoWhy's own search wants many strata filled, which a few known propensities never do.
    is_few = rows["propensity"].nunique() <= FEW_PROPENSITIES
    count = len(rows) if is_few else int(np.clip(len(rows) // ROWS_PER_STRATUM, 2, 50))
    return {"num_strata": count, "clipping_threshold": 0}


def _estimate(method: str, rows: pd.DataFrame, estimand: Any, failures: list[str]) -> float:
    if rows[TREATMENT].nunique() < 2:
        return np.nan
    if rows["propensity"].nunique() == 1:
        # Beside the intercept, rounding would decide whether a regression sees it as redundant.
        rows = rows.assign(propensity=0.0)
    kind = causal_estimators.get_class_object(f"{method}_estimator")
    try:
        with quiet_dowhy():
            estimator = kind(estimand, **_parameters(method, rows))
            rows = rows.reset_index(drop=True)
            found = estimate_effect(
                rows, TREATMENT, OUTCOME, "backdoor", estimator, method_params={}
            )
        return float(found.value)
    except Exception as error:  # DoWhy raises bare Exceptions where a method does not suit.
        failures.append(" ".join(str(error).split()))
        return np.nan
