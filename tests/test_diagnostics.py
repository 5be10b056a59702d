import numpy as np
import pytest

import causaltraj as ct
from tests.helpers import one_step_table

N = 2000


def failed(result):
    return {check.name for check in result.diagnostics if check.passed is False}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def sound_table(rng):
    followed, state = rng.random(N) < 0.5, rng.integers(9, size=N)
    return one_step_table(state, followed, followed * (state < 3) + rng.normal(size=N) / 4)


@pytest.mark.slow
def test_sound_logs_pass(rng, branch_log):
    table = sound_table(rng)
    assert len(ct.estimate(table).diagnostics) == 6
    for result in (ct.estimate(table), ct.rank(table, method="effect"), ct.estimate(branch_log)):
        assert failed(result) == set()


def test_wrong_propensities(rng):
    table = sound_table(rng)
    with pytest.warns(ct.CausalTrajWarning, match="coins do not match"):
        assert "Coins match propensities" in failed(ct.estimate(table.assign(propensity=0.7)))
    cancelling = table["state"].map({0: 0.8, 1: 0.2}).fillna(0.5)
    assert "Coins match propensities" in failed(ct.estimate(table.assign(propensity=cancelling)))


def test_too_little_data(rng):
    assert "Enough data" in failed(ct.estimate(sound_table(rng).assign(state=np.arange(N) // 6)))


def test_flags_that_are_not_the_real_coins(rng):
    table = sound_table(rng)
    shifted = table.assign(followed_policy=np.roll(table["followed_policy"], 1))
    assert "Placebo" in failed(ct.estimate(shifted))


def test_an_effect_that_rests_on_one_episode(rng):
    followed = np.arange(200) % 2 == 0
    reward = np.r_[1000, rng.normal(size=199)]
    assert "Subset refuter" in failed(ct.estimate(one_step_table("a", followed, reward)))


def test_an_effect_that_noise_can_explain():
    table = one_step_table("a", [True, True, False, False], [9, -8, 7, -7])
    assert "Random common cause refuter" in failed(ct.estimate(table))


def test_a_ranking_of_noise_is_unstable(rng):
    table = one_step_table(rng.integers(200, size=N), rng.random(N) < 0.5, rng.normal(size=N))
    assert failed(ct.rank(table, method="effect")) == {"Ranking stability"}


@pytest.mark.slow
def test_the_global_generator_is_left_alone(lake_log):
    before = np.random.get_state()[1].copy(), np.random.get_state()[2]  # noqa: NPY002
    assert ct.estimate(lake_log).diagnostics == ct.estimate(lake_log).diagnostics
    after = np.random.get_state()  # noqa: NPY002
    assert np.array_equal(before[0], after[1]) and before[1] == after[2]
