import numpy as np
import pytest
from scipy import stats

from causaltraj.models.markov import ArmRows, MarkovModel, Moves, next_states
from causaltraj.models.mlp import MLP, Trainer
from causaltraj.stats.multiplicity import q_values
from causaltraj.stats.paired import Gain


def test_backpropagation_matches_the_numerical_gradient():
    rng = np.random.default_rng(0)
    sizes = [3, 5, 4, 2]
    trainer = Trainer(sizes, rng)
    trainer.params[:] = rng.normal(size=len(trainer.params))
    inputs = rng.normal(size=(7, 3)).astype(np.float32)
    targets = rng.normal(size=(7, 2)).astype(np.float32)
    trainer.backpropagate(inputs, lambda outputs: outputs - targets)

    def loss(params):
        return ((MLP.over(params, sizes)(inputs) - targets) ** 2).sum(axis=1).mean() / 2

    shifts = 1e-6 * np.eye(len(trainer.params))
    numerical = [(loss(trainer.params + h) - loss(trainer.params - h)) / 2e-6 for h in shifts]
    assert np.count_nonzero(numerical) > 30
    assert trainer.grads == pytest.approx(numerical, rel=1e-3, abs=1e-4)


def test_a_markov_model_of_three_arms_matches_counting():
    rng = np.random.default_rng(0)
    state, arm = rng.integers(4, size=(2, 600)) % [[4], [3]]
    reward = rng.normal(size=600)
    last = np.arange(600) % 6 == 5
    steps = Moves(state, reward, next_states(state, last, last), np.roll(last, 1), 4)
    model = MarkovModel.fit(steps, [ArmRows.of(np.flatnonzero(arm == k)) for k in range(3)], 0.9)
    for k, s in np.ndindex(3, 4):
        rows = np.flatnonzero((arm == k) & (state == s))
        onward = np.bincount(state[rows[~last[rows]] + 1], minlength=4) / len(rows)
        assert model.rewards[k, s] == pytest.approx(reward[rows].mean())
        assert model.moves[k].toarray()[s] == pytest.approx(onward)


def test_paired_tests_and_q_values_match_scipy():
    rng = np.random.default_rng(0)
    differences = rng.normal(0.4, 1, 15)
    ours, theirs = Gain.by_student(differences), stats.ttest_1samp(differences, 0)
    assert ours.p_value == pytest.approx(theirs.pvalue)
    assert ours.interval(0.9) == pytest.approx(tuple(theirs.confidence_interval(0.9)))
    p = rng.random(40).round(2) ** 3
    assert q_values(np.r_[p, np.nan])[:-1] == pytest.approx(stats.false_discovery_control(p))
