"""Rankings by estimated effect."""

import numpy as np

from causaltraj.effects.estimate import check_estimator, default_estimator, fit_estimator
from causaltraj.effects.fit import Fit, Options
from causaltraj.logs.log import Log
from causaltraj.logs.schema import Array
from causaltraj.ranking.elimination import elimination, markov_impact
from causaltraj.ranking.scores import Request, Scores


def auto(log: Log, request: Request) -> Scores:
    chosen = impact(log, request) if log.design == "branch" else elimination(log, request)
    return chosen._replace(notes=(f"auto chose {chosen.method}.", *chosen.notes))


def effect(log: Log, request: Request) -> Scores:
    estimator = request.variant or default_estimator(log)
    fit = _fit(log, estimator, request)
    return _scores(fit, fit.effect, f"effect:{estimator}")


def impact(log: Log, request: Request) -> Scores:
    """The effect times how often an episode has it."""
    estimator = request.variant or ("paired" if log.design == "branch" else "markov")
    if estimator == "markov":
        return markov_impact(log, request)
    fit = _fit(log, estimator, request)
    return _scores(fit, fit.effect * fit.visits, f"impact:{estimator}")


def _fit(log: Log, estimator: str, request: Request) -> Fit:
    options = Options(discount=request.discount, seed=request.seed)
    check_estimator(estimator, options)
    return fit_estimator(log, estimator, options)


def _scores(fit: Fit, values: Array, method: str) -> Scores:
    """A state with no estimate scores 0: behind what helps, and ahead of what harms."""
    values = np.where(fit.status == "ok", values, 0.0)
    off_policy = fit.status == "off_policy"
    values[off_policy] = values.min() - np.abs(values).max() - 1e-9
    return Scores(values, method, (f"The estimand is {fit.estimand}.", *fit.notes))
