"""`aipw`: `ipw` on returns from which control variates have taken the luck of later draws."""

from causaltraj.effects.control_variates import control_variates
from causaltraj.effects.decisions import decisions_of
from causaltraj.effects.estimators.ipw import weighted_fit
from causaltraj.effects.fit import Fit, Options
from causaltraj.logs.log import Log


def aipw(log: Log, options: Options) -> Fit:
    decisions = decisions_of(log, options)
    luck = control_variates(log, decisions.discount, options.seed)[log.rows.randomized]
    adjusted = decisions.with_outcome(decisions["outcome"] - luck)
    return weighted_fit(adjusted, decisions.status(), options)
