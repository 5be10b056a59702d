"""The part of each state's effect that the Markov model misses, shown by the coins themselves.

If the state is Markov, a coin says nothing about the model's later prediction errors. Where it
does, the decision acts through something that the next state does not show.
"""

from typing import NamedTuple

import numpy as np

from causaltraj.core.types import Array
from causaltraj.effects.inference.contrast import EpisodeContrast
from causaltraj.effects.inference.testing import row_coins
from causaltraj.effects.markov_model import Transitions, fit_model, one_step_targets, row_weights
from causaltraj.effects.weights import arm_weights
from causaltraj.logs.log import Log
from causaltraj.stats.permutation import permutation_p_values
from causaltraj.stats.randomization import normal_p_values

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
    testable = rows.episodes_per_arm().min(axis=0) >= MIN_EPISODES
    if not testable.any():
        return MissedEffects(np.zeros(rows.n_states), np.full(rows.n_states, np.nan))
    later = rows.later_sums(errors, transitions.discount)
    weights = arm_weights(log) * testable[rows.state]
    contrast = EpisodeContrast.of(rows.episode, rows.state, weights, later, rows.n_states)
    coins = row_coins(rows, later)
    effect = np.nan_to_num(contrast.effects())
    # The arms' spreads differ even in a Markov state, so the permutation test alone will not do.
    p_value = np.fmax(
        permutation_p_values(coins.where(testable[coins.group])),
        normal_p_values(effect, contrast.robust_errors()),
    )
    return MissedEffects(effect, np.where(testable, p_value, np.nan))
