"""`paired`: each forked step's return, less the returns of its forks."""

import numpy as np

from causaltraj.core.types import Array
from causaltraj.effects.fit import Fit, Options
from causaltraj.effects.inference.bootstrap import (
    DRAWS_TO_TRUST_RANGE,
    Means,
    intervals,
    outcome_ends,
)
from causaltraj.effects.inference.testing import with_normal_test
from causaltraj.logs.log import Log, column
from causaltraj.stats.randomization import Coins


def paired(log: Log, options: Options) -> Fit:
    rows = log.rows
    discount = options.return_discount
    means, state, gain = fork_gains(log, discount)
    n_forked = np.diff(means.weights.indptr)
    visits = np.bincount(rows.state[rows.fork == 0], minlength=rows.n_states) / rows.n_episodes
    span = np.ptp(rows.returns_onward(discount))
    status = np.full(rows.n_states, "ok" if span else "constant_outcome", dtype=object)
    status[n_forked == 0] = "never_forked"
    status[visits == 0] = "off_policy"

    effect = means.mean()
    usable = status == "ok"
    uncertainty = {}
    if options.resamples and usable.any():
        # A short log has not yet shown how large a gain or a loss can be.
        reach = span * min(1, DRAWS_TO_TRUST_RANGE / rows.n_episodes)
        used = means.only(np.flatnonzero(usable))
        ends = outcome_ends(state, gain, n_forked, (-reach, reach))[usable]
        uncertainty = intervals(
            lambda counts, rng: used.draw(counts, ends, used.episode_weight, rng),
            effect,
            usable,
            rows.n_episodes,
            options,
        )
        uncertainty = with_normal_test(uncertainty, effect)
    forked = column(log, "forked")
    weight = 1 / column(log, "fork_probability")[forked]
    returns = rows.returns_onward(discount)
    on_policy = Means.of(
        state, rows.episode[forked], weight, returns[forked], means.weights.shape
    ).mean()
    return Fit(
        effect,
        status,
        n_forked,
        n_forked,
        log.setup.experiment.design.estimand,
        discount,
        means.mean,
        visits,
        means=(on_policy, on_policy - effect),
        coins=sign_coins(means),
        uncertainty=uncertainty,
    )


def fork_gains(log: Log, discount: float) -> tuple[Means, Array, Array]:
    """The states' weighted mean gains, and each forked visit's state and gain."""
    rows = log.rows
    returns = rows.returns_onward(discount)
    starts = np.flatnonzero(rows.first & (rows.fork > 0))
    parents = (
        np.flatnonzero(rows.first & (rows.fork == 0))[rows.episode[starts]] + rows.step[starts]
    )
    gains = column(log, "fork_weight")[starts] * (returns[parents] - returns[starts])
    forked = column(log, "forked")
    state = rows.state[forked]
    gain = np.bincount(parents, gains, len(returns))[forked]
    weight = 1 / column(log, "fork_probability")[forked]
    shape = (rows.n_states, rows.n_episodes)
    return Means.of(state, rows.episode[forked], weight, gain, shape), state, gain


def sign_coins(means: Means) -> Coins:
    """One fair coin per state and episode, for the sign of that episode's gain."""
    sums = means.totals.tocoo()
    return Coins(
        sums.row,
        np.abs(sums.data),
        np.full(sums.nnz, 0.5),
        sums.data > 0,
        sums.shape[0],
        has_arms=False,
    )
