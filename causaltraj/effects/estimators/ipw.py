"""`ipw`: the difference of the arms' inverse-probability-weighted mean returns."""

from causaltraj.core.types import Array
from causaltraj.effects.causal_model import decision_graph, estimate_by_state, identify
from causaltraj.effects.decisions import Decisions, decisions_of
from causaltraj.effects.fit import Fit, Options
from causaltraj.effects.sums.passes import summed_fit
from causaltraj.logs.designs import SAMPLED
from causaltraj.logs.log import Log


def ipw(log: Log, options: Options) -> Fit:
    if log.design == SAMPLED:
        return summed_fit(log, options)[1]
    decisions = decisions_of(log, options)
    return weighted_fit(decisions, decisions.status(), options)


def weighted_fit(decisions: Decisions, status: Array, options: Options) -> Fit:
    model, estimand = identify(decisions.frame, decision_graph())
    estimate = estimate_by_state(model, estimand)
    contrast = estimate.contrast
    return decisions.fit(
        effect=estimate.conditional_estimates.to_numpy(),
        status=status,
        means=contrast.means(),
        reweighted=contrast.effects,
        coins=decisions.coins(),
        uncertainty=contrast.intervals(status == "ok", options) if options.resamples else {},
        notes=contrast.notes,
        details={"model": model, "estimand": estimand, "decisions": decisions},
    )
