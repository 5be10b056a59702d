"""Intervals from few episodes: wide enough, and never impossible."""

import numpy as np
import pytest
from scipy import optimize, stats
from statsmodels.stats.proportion import proportion_confint

import causaltraj as ct
from benchmarks.intervals import KINDS, RETURNS, coverage
from causaltraj.stats import intervals
from tests.helpers import LAKE_POLICY

LAVA = "MiniGrid-LavaCrossingS9N1-v0"


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_covers_at_its_smallest_sample(kind):
    assert min(coverage(kind, returns, 400) for returns in RETURNS) >= 0.91


@pytest.mark.parametrize("count", [0, 1, 4, 7])
def test_on_zeros_and_ones_the_bounded_interval_is_the_exact_one(count):
    bounds = intervals.bounded_interval(1.0 * (np.arange(7) < count), 0, 1, 0.9)
    assert bounds == pytest.approx(proportion_confint(count, 7, 0.1, "beta"))


def test_the_bounded_interval_is_near_the_bootstrap_that_it_stands_for():
    rng = np.random.default_rng(0)
    values = rng.random(12)
    weights = rng.dirichlet(np.ones(13), 100_000)
    slow = [np.quantile(weights @ np.r_[values, end], q) for end, q in ((0, 0.025), (1, 0.975))]
    assert intervals.bounded_interval(values, 0, 1, 0.95) == pytest.approx(slow, abs=0.01)


def test_no_interval_leaves_the_range_or_rests_on_episodes_that_all_agree():
    nearly_all = 1.0 * (np.arange(30) > 0)
    assert 0 < min(bounds := intervals.mean_interval(nearly_all, 0.95)) < max(bounds) <= 1
    assert np.isnan(intervals.mean_interval(np.ones(30), 0.95)).all()
    assert intervals.difference_interval(np.ones(30), 0.95)[0] < 0.8


@pytest.mark.parametrize(("more", "fewer", "rise"), [(5, 2, 0.05), (3, 0, 0.05), (9, 4, 0)])
def test_the_score_of_a_rise_rests_on_the_likeliest_shares(more, fewer, rise):
    n = 60
    counts = [more, fewer, n - more - fewer]

    def unlikeliness(share):
        return -stats.multinomial.logpmf(counts, n, [share + rise, share, 1 - 2 * share - rise])

    share = optimize.minimize_scalar(unlikeliness, bounds=(0, 0.4), options={"xatol": 1e-9}).x
    slow = (more - fewer - n * rise) / np.sqrt(n * (2 * share + rise - rise**2))
    assert intervals.rise_score(np.repeat([1, -1, 0], counts), rise) == pytest.approx(slow, 1e-4)


def test_a_handful_of_episodes_gets_no_range_and_says_so():
    options = {"episodes": 5, "progress": False}
    alone = ct.evaluate("FrozenLake-v1", LAKE_POLICY, **options)
    both = ct.evaluate("FrozenLake-v1", LAKE_POLICY, baseline=lambda _: 0, **options)
    assert "too few episodes" in alone.notes[0] and "too few episodes" in both.notes[1]
    for found in (alone, both):
        assert found.to_frame().query("measure == 'return'")["ci_low"].isna().all()
    assert both.verdict == "undecided"


@pytest.mark.slow
def test_a_state_with_few_episodes_gets_no_impossible_figure(tmp_path):
    log = ct.collect(LAVA, "causaltraj.agents:lava", episodes=150, progress=False)
    effects = ct.estimate(log, estimator="aipw", resamples=100, progress=False)
    table = effects.to_frame().query("status == 'ok'")
    assert table[["mean_policy", "mean_default"]].stack().between(0, 1).all()
    assert table[["effect", "ci_low", "ci_high"]].stack().between(-1, 1).all()
    page = ct.report(log, effects=effects, out=tmp_path / "page.html", progress=False).read_text()
    assert "too few episodes to say what it returns here (1 and 1 episodes)" in page
