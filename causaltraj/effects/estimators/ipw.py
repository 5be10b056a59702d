"""`ipw`: the difference of the arms' inverse-probability-weighted mean returns.

`aipw` is the same on returns from which control variates have taken the luck of later draws.
"""

from causaltraj.effects.causal_model import decision_graph, estimate_by_state, identify
from causaltraj.effects.control_variates import control_variates
from causaltraj.effects.decisions import decisions_of
from causaltraj.effects.fit import Fit, Options
from causaltraj.logs.log import Log


def ipw(log: Log, options: Options, is_adjusted: bool) -> Fit:
    decisions = decisions_of(log, options)
    status = decisions.status()
    if is_adjusted:
        luck = control_variates(log, decisions.discount, options.seed)[log.rows.randomized]
        decisions = decisions.with_outcome(decisions["outcome"] - luck)
    model, estimand = identify(decisions.frame, decision_graph())
    estimate = estimate_by_state(model, estimand)
    contrast = estimate.contrast
    return decisions.fit(
        effect=estimate.conditional_estimates.to_numpy(),
        status=status,
        means=contrast.means(),
        reweighted=contrast.reweighted,
        coins=decisions.coins(),
        uncertainty=contrast.intervals(status == "ok", options) if options.resamples else {},
        notes=contrast.notes,
        details={"model": model, "estimand": estimand, "decisions": decisions},
    )
