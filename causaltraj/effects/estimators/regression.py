"""`regression`: statsmodels' weighted regression on covariates, clustered by episode."""

import numpy as np
import statsmodels.api as sm
from scipy import stats

from causaltraj.core.types import Array
from causaltraj.effects.causal_model import decision_graph, identify, regressors_for, weights_for
from causaltraj.effects.decisions import decisions_of
from causaltraj.effects.fit import Fit, Options
from causaltraj.effects.inference.arms import adjusted_difference
from causaltraj.effects.inference.randomization import arm_coins, p_values
from causaltraj.logs.log import Log

# Cluster-robust errors are far too small with fewer episodes than this in an arm.
LEAST_EPISODES = 10


def regression(log: Log, options: Options) -> Fit:
    decisions = decisions_of(log, options, ("step", *options.covariates))
    frame, state, status = decisions.frame, decisions.state, decisions.status()
    covariates = list(frame.columns[frame.columns.get_loc("outcome") + 1 :])
    model, estimand = identify(frame, decision_graph(covariates))
    weights, regressors = weights_for(frame, estimand), regressors_for(frame, estimand).to_numpy()
    followed, outcome, episode = (decisions[n] for n in ("followed_policy", "outcome", "episode"))
    smaller_arm = np.minimum(decisions.n_policy, decisions.n_default)
    status[(status == "ok") & (smaller_arm < LEAST_EPISODES)] = "too_few_episodes"
    members = {s: own for s, own in frame.groupby(state).indices.items() if status[s] == "ok"}

    def reweighted(counts: Array) -> Array:
        effects, weight = np.full(len(status), np.nan), weights * counts[episode]
        for code, own in members.items():
            columns = followed[own], regressors[own], outcome[own], weight[own]
            effects[code] = adjusted_difference(*columns)
        return effects

    effect = reweighted(np.ones(log.rows.n_episodes))
    status[(status == "ok") & np.isnan(effect)] = "collinear"
    std_error, residual = np.full(len(status), np.nan), np.zeros(len(frame))
    unseen, span = np.zeros(len(status)), np.ptp(outcome)
    for code, own in members.items():
        if status[code] == "ok" and options.resamples:
            basis = _basis(regressors[own])
            design = np.column_stack([followed[own], basis])
            fitted = sm.WLS(outcome[own], design, weights[own]).fit(
                cov_type="cluster", cov_kwds={"groups": episode[own]}
            )
            std_error[code] = np.sqrt(max(fitted.cov_params()[0, 0], 0))
            # An arm of equal outcomes shows no variance, though a rare other one may be missing.
            for arm, n in (
                (followed[own], decisions.n_policy),
                (~followed[own], decisions.n_default),
            ):
                unseen[code] += (np.ptp(outcome[own][arm]) == 0) * (span / n[code]) ** 2
            residual[own] = outcome[own] - basis @ (basis.T @ outcome[own]) + outcome[own].mean()

    margin = stats.t.ppf((1 + options.level) / 2, np.maximum(smaller_arm - 1, 1))
    margin *= np.sqrt(std_error**2 + unseen)
    coins = arm_coins(state, followed, decisions["propensity"], residual, len(status))
    return decisions.fit(
        effect=effect,
        status=status,
        reweighted=reweighted,
        uncertainty={
            "std_error": std_error,
            "ci_low": effect - margin,
            "ci_high": effect + margin,
            "p_value": p_values(coins),
        },
        notes=(f"Adjusted for {', '.join(covariates)}.",),
        details={"model": model, "estimand": estimand},
    )


def _basis(regressors: Array) -> Array:
    """Orthonormal columns that span a constant and the regressors, none of them redundant."""
    centred = regressors - regressors.mean(axis=0)
    varying = centred[:, np.ptp(regressors, axis=0) > 0]
    scaled = np.column_stack([np.ones(len(centred)), varying / varying.std(axis=0)])
    directions, sizes, _ = np.linalg.svd(scaled, full_matrices=False)
    return directions[:, sizes > 1e-9 * sizes[0]]
