"""`markov`: the on-policy effect of one step, from a Markov model of an ordinary log."""

import numpy as np

from causaltraj.core.types import Array
from causaltraj.effects.diagnostics.markov_check import markov_check
from causaltraj.effects.fit import Diagnostic, Fit, Options, arm_status
from causaltraj.effects.inference.bootstrap import check_bootstrap_size, intervals
from causaltraj.effects.inference.contrast import EpisodeContrast
from causaltraj.effects.inference.testing import row_coins, with_normal_test
from causaltraj.effects.markov_model import (
    fit_model,
    one_step_targets,
    row_weights,
    transitions_of,
)
from causaltraj.effects.weights import by_arm
from causaltraj.logs.designs import BranchDesign
from causaltraj.logs.log import Log


def markov(log: Log, options: Options) -> Fit:
    rows = log.rows
    transitions = transitions_of(log, options.discount)
    n_policy, n_default = rows.episodes_per_arm()
    status = arm_status(n_policy, n_default, rows.returns_onward(transitions.discount))
    usable = status == "ok"
    check_bootstrap_size(int(usable.sum()), options.resamples)
    model = fit_model(log, transitions)
    solver, values = model.on_policy()
    effect = model.effects(values)
    target = one_step_targets(rows, transitions, model, values)

    def reweighted(counts: Array) -> Array:
        refitted = fit_model(log, transitions, counts)
        return np.where(
            refitted.sizes.all(axis=0), refitted.effects(refitted.on_policy()[1]), np.nan
        )

    uncertainty: dict[str, Array] = {}
    checks: tuple[Diagnostic, ...] = ()
    notes = transitions.notes
    if options.resamples:
        weights = by_arm(rows.followed, row_weights(log))
        contrast = EpisodeContrast.of(rows.episode, rows.state, weights, target, rows.n_states)
        draw_targets = contrast.sampler(usable)
        on_policy = contrast.policy.mean()

        def draw(counts: Array, rng: np.random.Generator) -> Array:
            # One Newton step from the fitted model, so all resamples share its system.
            shift = np.nan_to_num(contrast.policy.mean(counts) - on_policy[:, None])
            return draw_targets(counts, rng) + model.carried(solver.solve(shift))[usable]

        uncertainty = intervals(draw, effect, usable, rows.n_episodes, options)
        uncertainty = with_normal_test(uncertainty, effect)
        notes += contrast.notes
        checks = (markov_check(log, transitions, options.seed),)
    return Fit(
        rows.keys,
        effect,
        status,
        n_policy,
        n_default,
        BranchDesign.estimand,
        model.discount,
        reweighted,
        visits=solver.solve(model.start, transposed=True),
        means=np.array([values, values - effect]),
        coins=row_coins(rows, target),
        uncertainty=uncertainty,
        notes=notes,
        checks=checks,
    )
