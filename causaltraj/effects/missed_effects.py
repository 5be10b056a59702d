"""The part of each state's effect that the Markov model misses, shown by the coins themselves.

If the state is Markov, a coin says nothing about the model's later prediction errors. Where it
does, the decision acts through something that the next state does not show.
"""

from typing import NamedTuple

import numpy as np

from causaltraj.core.types import Array
from causaltraj.effects.inference.arms import Contrast, arm_weights
from causaltraj.effects.markov_model import Transitions, fit_model, one_step_targets, row_weights
from causaltraj.logs.log import Log
from causaltraj.stats.permutation import permutation_p_values
from causaltraj.stats.randomization import arm_coins, normal_p_values

MIN_EPISODES = 10


class MissedEffects(NamedTuple):
    effect: Array  # [states]
    p_value: Array  # NaN for a state with too few episodes to test

    def significant(self, level: float) -> Array:
        """[states] With Bonferroni's correction."""
        return self.p_value * np.isfinite(self.p_value).sum() < level


def missed_effects(log: Log, transitions: Transitions) -> MissedEffects:
    rows = log.rows
    model = fit_model(log, transitions)
    target = one_step_targets(rows, transitions, model, model.on_policy()[1])
    cell = 2 * rows.state + rows.followed
    weight = row_weights(log)
    expected = np.bincount(cell, weight * target) / np.maximum(np.bincount(cell, weight), 1e-300)
    errors = np.where(weight > 0, target - expected[cell], 0)
    errors[np.abs(errors) < 1e-8 * np.abs(target).max()] = 0  # the solver's, not the model's
    arms = (rows.episodes_per_state(rows.randomized & a) for a in (rows.followed, ~rows.followed))
    testable = np.minimum(*arms) >= MIN_EPISODES
    used = rows.randomized & testable[rows.state]
    if not used.any():
        return MissedEffects(np.zeros(rows.n_states), np.full(rows.n_states, np.nan))
    later = rows.later_sums(errors, transitions.discount)
    columns = rows.episode, rows.state, rows.followed, rows.propensity, later
    episode, state, followed, propensity, outcome = (values[used] for values in columns)
    weight = arm_weights(followed, propensity)
    contrast = Contrast.of(episode, state, followed, weight, outcome, rows.n_states)
    effect = np.nan_to_num(contrast.effects())
    # The arms' spreads differ even in a Markov state, so the permutation test alone will not do.
    p_value = np.fmax(
        permutation_p_values(arm_coins(state, followed, propensity, outcome, rows.n_states)),
        normal_p_values(effect, contrast.robust_errors()),
    )
    return MissedEffects(effect, np.where(testable, p_value, np.nan))
