"""`ipw`: the difference of the arms' inverse-probability-weighted mean returns."""

from causaltraj.effects.causal_model import decision_graph, estimate_by_state, identify
from causaltraj.effects.decisions import Decisions, decisions_of
from causaltraj.effects.fit import Fit, Options
from causaltraj.effects.inference.randomization import Coins, arm_coins, p_values
from causaltraj.logs.log import Log


def ipw(log: Log, options: Options) -> Fit:
    decisions = decisions_of(log, options)
    model, estimand = identify(decisions.frame, decision_graph())
    estimate, status = estimate_by_state(model, estimand), decisions.status()
    uncertainty = {}
    if options.resamples:
        uncertainty = estimate.contrast.intervals(status == "ok", options)
        uncertainty["p_value"] = p_values(decision_coins(decisions))
    return decisions.fit(
        effect=estimate.conditional_estimates.to_numpy(),
        status=status,
        reweighted=estimate.contrast.effects,
        uncertainty=uncertainty,
        details={"model": model, "estimand": estimand},
    )


def decision_coins(decisions: Decisions) -> Coins:
    columns = decisions["followed_policy"], decisions["propensity"], decisions["outcome"]
    return arm_coins(decisions.state, *columns, len(decisions.n_policy))
