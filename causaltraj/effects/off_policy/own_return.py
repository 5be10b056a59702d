"""What the policy returns when it acts alone, by a doubly robust estimator with fading weights.

Importance weights multiply over the steps, and soon rest on a few episodes. So at each step they
are drawn a little toward the mean of the episodes that go on. What that forgets is left to a model
of values, and counts only as far as the model is wrong.
"""

import math
from typing import NamedTuple

import numpy as np

from causaltraj.core.text import number
from causaltraj.core.types import Array
from causaltraj.effects.off_policy.logged import halves, policy_ratios, steps_of
from causaltraj.logs.designs import FORKING, SAMPLED
from causaltraj.logs.log import Log, mean_return
from causaltraj.models.traces import Steps, Values
from causaltraj.stats.intervals import MIN_EPISODES
from causaltraj.stats.paired import t_quantile
from causaltraj.stats.performance import Performance

MEMORIES = (math.inf, 256, 128, 64, 32, 16, 8, 4)  # in steps
ENOUGH_EPISODES = 100  # effective ones, or a share of a larger log's
ENOUGH_SHARE = 0.02
MODEL_DOUBT = 0.1  # of the correction to the log's mean, as a further margin
UNSUPPORTED = (
    "Too few of them go as the policy would to tell what it returns alone: that takes more "
    "episodes, or fewer random actions."
)


class Weights(NamedTuple):
    """Of each row before its action, so that the rows stand for the policy's own visits."""

    before: Array
    effective_episodes: float


def fading_weights(steps: Steps, ratios: Array, memory: float) -> Weights:
    """A step's weights keep their sum through its actions, so the ends alone lower it."""
    before = np.ones(len(ratios))
    largest = np.zeros(len(steps.starts))
    for rows in steps.by_step:
        after = before[rows] * ratios[rows]
        if (total := before[rows].sum()) and not after.any():  # Nobody shows what the policy does.
            largest[steps.episode[rows[0]]] = total
        after *= total / (after.sum() or 1)
        largest[steps.episode[rows]] = np.maximum(largest[steps.episode[rows]], after)
        if len(going := after[~steps.last[rows]]):
            before[rows[~steps.last[rows]] + 1] = going + (going.mean() - going) / memory
    return Weights(before, len(largest) ** 2 / (largest**2).sum())


def longest_memory(steps: Steps, ratios: Array, enough: float) -> float:
    """With which so many episodes count. The shortest, if none will do."""
    fitting = (m for m in MEMORIES if fading_weights(steps, ratios, m).effective_episodes >= enough)
    return next(fitting, MEMORIES[-1])


def return_scores(steps: Steps, ratios: Array, values: Array, memory: float) -> Array:
    """Per episode. Their mean is the estimate, and their spread gives its standard error."""
    weights = fading_weights(steps, ratios, memory).before
    totals = (np.bincount(steps.step, own) for own in (weights, weights * ratios))
    weights *= ratios * (next(totals) / np.maximum(next(totals), 1e-300))[steps.step]
    values = values + steps.step_means(steps.errors(values), weights)[steps.step]
    return values[steps.starts] + steps.by_episode(weights * steps.errors(values))


def estimated_return(steps: Steps, ratios: Array, values: Array, level: float) -> Performance:
    """The values must not have been fitted on the rows that they are used for."""
    count = len(steps.starts)
    memory = longest_memory(steps, ratios, max(ENOUGH_EPISODES, ENOUGH_SHARE * count))
    effective = fading_weights(steps, ratios, memory).effective_episodes
    scores = return_scores(steps, ratios, values, memory)
    margin = t_quantile(level, max(effective - 1, 1)) * scores.std(ddof=1) / math.sqrt(count)
    means = [float(scores.mean())]
    if math.isfinite(memory):  # What the weights forget is not known, only how much the model adds.
        means.append(float(return_scores(steps, ratios, 0 * values, memory).mean()))
        margin += MODEL_DOUBT * float(np.ptp([*means, steps.reward.sum() / count]))
    return Performance(means[0], min(means) - margin, max(means) + margin, episodes=count)


class Halves(NamedTuple):
    steps: Steps
    is_first: Array
    learns: Array  # the rows of the first half that its model has seen
    model: Values
    values: Array  # by that model
    held_out_values: Array  # each row's, by the model of the other half


def fitted_halves(log: Log, seed: int) -> Halves:
    """Once for each log, so that all who show the policy's return have one figure."""
    known = vars(log).setdefault("_halves", {})
    if seed not in known:
        steps, is_own = steps_of(log), policy_ratios(log) > 0
        is_first, is_learned = halves(log, seed)
        model, other = (Values(steps, is_learned & own, seed) for own in (is_first, ~is_first))
        values = model.fit(is_own)
        held_out = np.where(is_first, other.fit(is_own), values)
        known[seed] = Halves(steps, is_first, is_first & is_learned, model, values, held_out)
    return known[seed]


def own_return(log: Log, level: float = 0.95, seed: int = 0) -> Performance:
    """Its figures are NaN if the log cannot support one."""
    log = log.sample
    if log.design in FORKING or (ratios := policy_ratios(log)).min() == 1:
        returns = log.rows.episode_returns()
        return Performance.of(returns, np.full(len(returns), np.nan), level)
    steps = steps_of(log)
    if fading_weights(steps, ratios, MEMORIES[-1]).effective_episodes < MIN_EPISODES:
        return Performance()
    return estimated_return(steps, ratios, fitted_halves(log, seed).held_out_values, level)


def is_the_policys_own(log: Log) -> bool:
    """A policy that samples is its own logger."""
    return log.design == SAMPLED and "policy_action" not in log.pilot.steps


def own_return_sentence(log: Log, own: Performance) -> str:
    if is_the_policys_own(log):
        return f"The logged episodes are the policy's own, and return {own.return_text}."
    logged = mean_return(log.whole or log)
    shown = f"The logged episodes, with their random actions, return {number(logged)}."
    if math.isnan(own.mean_return):
        return f"{shown} {UNSUPPORTED}"
    return f"{shown} Acting alone, the policy is estimated to return {own.return_text}."
