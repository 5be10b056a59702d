"""`paired`: each forked step's return, less the returns of its forks."""

import numpy as np

from causaltraj.core.types import Array
from causaltraj.effects.fit import Fit, Options
from causaltraj.effects.inference.bootstrap import (
    DRAWS_TO_TRUST_RANGE,
    Means,
    intervals,
    outcome_ends,
    own_ranges,
)
from causaltraj.effects.inference.testing import with_normal_test
from causaltraj.logs.log import Log, column
from causaltraj.stats.randomization import sign_coins


def paired(log: Log, options: Options) -> Fit:
    rows = log.rows
    discount = options.return_discount
    returns = rows.returns_onward(discount)
    forked, weight, gain = fork_gains(log, returns)
    state = rows.state[forked]
    means, on_policy = (
        Means.of(state, rows.episode[forked], weight, values, (rows.n_states, rows.n_episodes))
        for values in (gain, returns[forked])
    )
    n_forked = means.episodes
    visits = np.bincount(rows.state[rows.fork == 0], minlength=rows.n_states) / rows.n_episodes
    span = np.ptp(returns)
    status = np.full(rows.n_states, "ok" if span else "constant_outcome", dtype=object)
    status[n_forked == 0] = "never_forked"
    status[visits == 0] = "off_policy"

    effect = means.mean()
    usable = status == "ok"
    uncertainty = {}
    if options.resamples and usable.any():
        # A short log has not yet shown how large a gain or a loss can be.
        reach = span * min(1, DRAWS_TO_TRUST_RANGE / rows.n_episodes)
        possible = np.array([gain.min(initial=-reach), gain.max(initial=reach)])
        ends = outcome_ends(own_ranges(state, gain, rows.n_states), possible, n_forked)
        columns = intervals(means.sampler(usable, ends), effect, usable, rows.n_episodes, options)
        uncertainty = with_normal_test(columns, effect)
    by_episode = means.totals.tocoo()
    return Fit(
        rows.keys,
        effect,
        status,
        n_forked,
        n_forked,
        log.setup.experiment.design.estimand,
        discount,
        means.mean,
        visits,
        means=np.array([on_policy.mean(), on_policy.mean() - effect]),
        coins=sign_coins(by_episode.row, by_episode.data, rows.n_states),
        uncertainty=uncertainty,
    )


def fork_gains(log: Log, returns: Array) -> tuple[Array, Array, Array]:
    """Which rows were forked, and for each of those its inverse probability and its gain."""
    rows = log.rows
    starts = np.flatnonzero(rows.first & (rows.fork > 0))
    episode_starts = np.flatnonzero(rows.first & (rows.fork == 0))
    parents = episode_starts[rows.episode[starts]] + rows.step[starts]
    gains = column(log, "fork_weight")[starts] * (returns[parents] - returns[starts])
    forked = column(log, "forked")
    weight = 1 / column(log, "fork_probability")[forked]
    return forked, weight, np.bincount(parents, gains, len(returns))[forked]
