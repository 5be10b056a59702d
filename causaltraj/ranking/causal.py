"""Rankings by estimated effect."""

from dataclasses import replace

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.effects.catalogue import estimators_for, fit_estimator
from causaltraj.effects.fit import Fit
from causaltraj.logs.designs import FORKING, MUTATING
from causaltraj.logs.log import Log
from causaltraj.ranking.elimination import elimination, markov_impact
from causaltraj.ranking.scores import RankOptions, Scores
from causaltraj.states.catalogue import logged_abstraction
from causaltraj.states.rules import Rules

RESAMPLES = 200
NEED = "need"


def auto(log: Log, options: RankOptions) -> Scores:
    method = elimination
    if isinstance(rules := logged_abstraction(log), Rules):
        method = need if rules.needs else shrunk
    if log.design not in MUTATING and (method is not need or log.design in FORKING):
        method = impact
    chosen = method(log, options)
    return chosen._replace(notes=(f"auto chose {chosen.method}.", *chosen.notes))


def effect(log: Log, options: RankOptions) -> Scores:
    estimator = options.variant or estimators_for(log.design)[0]
    fit = fit_estimator(log, estimator, options)
    return _effect_scores(fit, fit.effect, f"effect:{estimator}")


def impact(log: Log, options: RankOptions) -> Scores:
    """The effect times the expected number of such decisions in an episode."""
    # The Markov model has the least noise.
    default = "markov" if log.design in MUTATING else estimators_for(log.design)[0]
    estimator = options.variant or default
    if estimator == "markov":
        return markov_impact(log, options)
    fit = fit_estimator(log, estimator, options)
    return _effect_scores(fit, fit.effect * fit.visits, f"impact:{estimator}")


def need(log: Log, options: RankOptions) -> Scores:
    """A broad rule earns much just by being broad, so rules go by their need per step."""
    rules = logged_abstraction(log)
    if not isinstance(rules, Rules) or not rules.needs:
        raise InputError(
            "The method 'need' takes a log whose states are rules that a gate was learned for. "
            "Use auto."
        )
    needs = np.array([rules.needs.get(key, 0.0) for key in log.rows.keys])
    if not need_reads_log(log):
        return Scores(
            log.rows.keys, needs, NEED, ("A score is a rule's need per step, as it was learned.",)
        )
    # The gate tells what one step needs, and the log what it costs to give up the whole rule.
    fit = fit_estimator(log, "aipw", replace(options, resamples=RESAMPLES))
    per_step = np.fmax(fit.effect, fit.uncertainty["std_error"]) / _steps_per_visiting_episode(
        log
    ).clip(1)
    is_known = fit.status == "ok"
    typical = np.median(per_step[is_known]) if is_known.any() else 1.0
    note = (
        "A score is the geometric mean of the gate's need for the policy at a rule's steps and "
        "the rule's effect per step."
    )
    return Scores(fit.keys, np.sqrt(needs * np.where(is_known, per_step, typical)), NEED, (note,))


def need_reads_log(log: Log) -> bool:
    return log.design == "state"


def _steps_per_visiting_episode(log: Log) -> Array:
    """Mutated episodes linger, so only those with the policy say how many steps a state takes."""
    rows = log.rows
    return np.bincount(rows.state, rows.followed) / rows.episodes_per_state(rows.followed).clip(1)


def shrunk(log: Log, options: RankOptions) -> Scores:
    """For a few broad states, which are far from Markov and have hundreds of episodes each.

    A state's impact is drawn toward its even share by steps, as far as it is uncertain. It is then
    weighted by the share of episodes that meet the state: one that only some episodes stray into
    earns little until those that lead there have the policy too.
    """
    rows = log.rows
    fit = fit_estimator(log, "aipw", replace(options, resamples=RESAMPLES))
    is_known = fit.status == "ok"
    met = rows.episodes_per_state(rows.fork == 0) / rows.n_episodes
    own = np.where(is_known, fit.effect * fit.visits, 0)
    variance = np.where(is_known, fit.uncertainty["std_error"] * fit.visits, np.inf) ** 2
    steps = met * _steps_per_visiting_episode(log)
    even = steps * (np.abs(own).sum() or 1) / (steps.sum() or 1)
    trust = even**2 / np.maximum(even**2 + variance, 1e-300)
    return Scores(fit.keys, met * (trust * own + (1 - trust) * even), "shrunk", fit.notes)


def _effect_scores(fit: Fit, values: Array, method: str) -> Scores:
    """A state with no estimate scores 0: behind what helps, and ahead of what harms."""
    values = np.where(fit.status == "ok", values, 0.0)
    off_policy = fit.status == "off_policy"
    values[off_policy] = values.min() - np.abs(values).max() - 1e-9
    return Scores(fit.keys, values, method, (f"The estimand is {fit.estimand}.", *fit.notes))
