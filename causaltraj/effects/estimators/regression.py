"""`regression`: statsmodels' weighted regression on covariates, clustered by episode."""

import numpy as np
import statsmodels.api as sm

from causaltraj.core.progress import late_progress_bar
from causaltraj.core.types import Array
from causaltraj.effects.causal_model import (
    adjusted_difference,
    decision_graph,
    identify,
    regressors_for,
    weights_for,
)
from causaltraj.effects.decisions import decisions_of
from causaltraj.effects.fit import Fit, Options
from causaltraj.logs.log import Log
from causaltraj.stats.paired import t_test

# Cluster-robust errors are far too small with fewer episodes than this in an arm.
MIN_EPISODES = 10


def regression(log: Log, options: Options) -> Fit:
    decisions = decisions_of(log, options, ("step", *options.covariates))
    frame = decisions.frame
    state = decisions.state
    status = decisions.status()
    covariates = list(frame.columns[frame.columns.get_loc("outcome") + 1 :])
    model, estimand = identify(frame, decision_graph(covariates))
    weights = weights_for(frame, estimand)
    regressors = regressors_for(frame, estimand).to_numpy()
    followed, outcome, episode = (decisions[n] for n in ("followed_policy", "outcome", "episode"))
    smaller_arm = np.minimum(decisions.n_policy, decisions.n_default)
    status[(status == "ok") & (smaller_arm < MIN_EPISODES)] = "too_few_episodes"
    members = {s: own for s, own in frame.groupby(state).indices.items() if status[s] == "ok"}

    def reweighted(counts: Array) -> Array:
        effects = np.full(len(status), np.nan)
        weight = weights * counts[episode]
        for code, own in members.items():
            columns = followed[own], regressors[own], outcome[own], weight[own]
            effects[code] = adjusted_difference(*columns)
        return effects

    effect = reweighted(np.ones(log.rows.n_episodes))
    status[(status == "ok") & np.isnan(effect)] = "collinear"
    for code, own in members.items():
        # With no row to spare, the regressors explain the outcome whatever the effect.
        if status[code] == "ok" and _basis(regressors[own]).shape[1] + 1 >= len(own):
            status[code] = "too_few_episodes"
    std_error = np.full(len(status), np.nan)
    adjusted = outcome.copy()
    residual = outcome.copy()
    with late_progress_bar("Fitting states", len(members), show=options.progress) as advance:
        for code, own in members.items():
            if status[code] == "ok":
                basis = _basis(regressors[own])
                # The test may not use the coins to fit anything; the interval needs them.
                residual[own] -= basis @ (basis.T @ outcome[own]) - outcome[own].mean()
                if options.resamples:
                    design = np.column_stack([followed[own], basis])
                    fitted = sm.WLS(outcome[own], design, weights[own]).fit(
                        cov_type="cluster", cov_kwds={"groups": episode[own]}
                    )
                    std_error[code] = np.sqrt(max(fitted.cov_params()[0, 0], 0))
                    explained = basis @ fitted.params[1:]
                    adjusted[own] -= explained - explained.mean()
            advance(1)

    uncertainty = {}
    contrast = decisions.with_outcome(adjusted).contrast()
    if options.resamples:
        bootstrap = contrast.intervals(status == "ok", options)
        # Student's interval allows for the fitted slopes, and the bootstrap's for rare outcomes.
        uncertainty = t_test(effect, std_error, np.maximum(smaller_arm - 1, 1), options.level)
        for name, wider in ("ci_low", np.minimum), ("ci_high", np.maximum), ("p_value", np.fmax):
            uncertainty[name] = wider(uncertainty[name], bootstrap[name])
    tested = decisions.with_outcome(residual)
    return decisions.fit(
        effect=effect,
        status=status,
        reweighted=reweighted,
        coins=tested.coins(),
        uncertainty=uncertainty,
        notes=(f"Adjusted for {', '.join(covariates)}.", *contrast.notes),
        details={"model": model, "estimand": estimand, "decisions": tested},
    )


def _basis(regressors: Array) -> Array:
    """Orthonormal columns that span a constant and the regressors, none of them redundant."""
    centred = regressors - regressors.mean(axis=0)
    varying = centred[:, np.ptp(regressors, axis=0) > 0]
    scaled = np.column_stack([np.ones(len(centred)), varying / varying.std(axis=0)])
    directions, sizes, _ = np.linalg.svd(scaled, full_matrices=False)
    return directions[:, sizes > 1e-9 * sizes[0]]
