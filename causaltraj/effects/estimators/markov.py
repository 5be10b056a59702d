"""`markov`: the on-policy effect of one step, from a Markov model of an ordinary log."""

import numpy as np

from causaltraj.core.types import Array
from causaltraj.effects.diagnostics.markov_check import markov_check
from causaltraj.effects.fit import Diagnostic, Fit, Options, arm_status
from causaltraj.effects.inference.arms import Contrast
from causaltraj.effects.inference.bootstrap import intervals
from causaltraj.effects.inference.randomization import p_values, row_coins
from causaltraj.effects.markov_model import (
    ENDED,
    UNKNOWN,
    MarkovModel,
    Transitions,
    fit_model,
    transitions_of,
)
from causaltraj.logs.designs import BranchDesign
from causaltraj.logs.log import Log
from causaltraj.logs.rows import Rows


def markov(log: Log, options: Options) -> Fit:
    rows, transitions = log.rows, transitions_of(log, options.discount)
    model = fit_model(log, transitions)
    factors, values = model.on_policy()
    effect, arms = model.effects(values), (rows.followed, ~rows.followed)
    n_policy, n_default = (rows.episodes_per_state(arm & rows.randomized) for arm in arms)
    status = arm_status(n_policy, n_default, rows.returns_onward(model.discount))

    def reweighted(counts: Array) -> Array:
        refitted = fit_model(log, transitions, counts)
        return np.where(
            refitted.sizes.all(axis=0), refitted.effects(refitted.on_policy()[1]), np.nan
        )

    uncertainty: dict[str, Array] = {}
    checks: tuple[Diagnostic, ...] = ()
    if options.resamples:
        usable, target = status == "ok", _one_step_targets(rows, transitions, model, values)
        ones = np.ones(len(target))
        contrast = Contrast.of(rows.episode, rows.state, rows.followed, ones, target, rows.n_states)
        own, on_policy = contrast.only(np.flatnonzero(usable)), contrast.policy.mean()

        def draw(counts: Array, rng: np.random.Generator) -> Array:
            # One Newton step from the fitted model: all resamples share its factorization.
            shift = np.nan_to_num(contrast.policy.mean(counts) - on_policy[:, None])
            return own.draw(counts, rng) + model.carried(factors.solve(shift))[usable]

        uncertainty = intervals(draw, effect, usable, rows.n_episodes, options)
        uncertainty["p_value"] = p_values(row_coins(rows, target))
        checks = (markov_check(rows, transitions.following, options.seed),)
    return Fit(
        effect,
        status,
        n_policy,
        n_default,
        BranchDesign.estimand,
        model.discount,
        reweighted,
        visits=factors.solve(model.start, trans="T"),
        uncertainty=uncertainty,
        notes=transitions.notes,
        checks=checks,
    )


def _one_step_targets(
    rows: Rows, transitions: Transitions, model: MarkovModel, values: Array
) -> Array:
    """Per row, the reward and the next state's value. Their mean is the arm's action value."""
    following = transitions.following
    expected = np.array([moves @ values for moves in model.moves])[rows.followed * 1, rows.state]
    onward = np.where(following == ENDED, 0, values[np.maximum(following, 0)])
    return rows.reward + model.discount * np.where(following == UNKNOWN, expected, onward)
