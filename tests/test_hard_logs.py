"""Logs on which a careless statistic gives a confident wrong answer."""

import re
from dataclasses import replace
from functools import cache, partial
from itertools import combinations

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import causaltraj as ct
from benchmarks import coverage, discoveries, hard_logs, variance
from benchmarks.cases import toy_case
from causaltraj.stats.permutation import permutation_p_values
from causaltraj.stats.randomization import Coins
from tests.helpers import Counter, by_state, one_step_table

ESTIMATORS = ["ipw", "aipw", "markov", "regression"]


@cache
def decaying_epsilon(design):
    """Returns rise as epsilon falls. The coin is worth 0 in "idle" and 1 in "matters"."""
    rng, n = np.random.default_rng(0), 3000
    episode, step = np.divmod(np.arange(3 * n), 3)
    propensity = np.linspace(0.3, 0.95, n)[episode]
    followed = rng.random(3 * n) < propensity
    if design == "state":
        followed[step == 1] = followed[step == 0]
        propensity[step == 1] = followed[step == 1]
    state, action = np.where(step < 2, "idle", "matters"), rng.integers(3, size=3 * n) * ~followed
    reward = np.where(step < 2, 3 * episode / n, 1.5 * (action == 0)) + rng.normal(0, 0.3, 3 * n)
    table = one_step_table(state, followed, reward, propensity, action=action, policy_action=0)
    table = table.assign(episode=episode, step=step, terminated=step == 2, is_idle=1.0 * (step < 2))
    return ct.convert(table)


@pytest.mark.parametrize("design", ["state", "step"])
@pytest.mark.parametrize(
    "estimator",
    [*ESTIMATORS, "forest", "dowhy:linear_regression", "dowhy:propensity_score_weighting"],
)
def test_estimators_are_right_when_propensities_vary(estimator, design):
    log, covariates = decaying_epsilon(design), ["is_idle"] * (estimator == "forest")
    effects = by_state(ct.estimate(log, estimator=estimator, covariates=covariates, resamples=20))
    assert log.design == design
    # Ignoring the propensities gives "idle" over 1.
    assert list(effects["effect"]) == pytest.approx([0, 1], abs=0.3)


@pytest.mark.parametrize("design", ["state", "step"])
@pytest.mark.parametrize("method", ["auto", "impact", "impact:ipw", "effect:aipw", "effect:markov"])
def test_rankings_are_right_when_propensities_vary(method, design):
    assert ct.rank(decaying_epsilon(design), method=method).states == ["matters", "idle"]


def test_steps_without_a_coin_do_not_confound_the_markov_model():
    rng, late = np.random.default_rng(0), np.arange(2000) >= 1000
    followed = late | (rng.random(2000) < 0.5)
    table = one_step_table("a", followed, 5 * late + rng.normal(size=2000), 0.5 + late / 2)
    effect = ct.estimate(table.assign(terminated=True), estimator="markov").to_frame()["effect"][0]
    assert effect == pytest.approx(0, abs=0.25)


@pytest.mark.parametrize("limit", [2, 5])
def test_time_limits_do_not_bias_markov(limit):
    class Ledge(Counter):
        def step(self, action):
            return 0, float(action), action == 0, False, {}

    env = partial(Ledge, gym.spaces.Discrete(2))
    log = ct.collect(env, lambda _: 1, design="step", episodes=4000, max_steps=limit)
    row = ct.estimate(log, estimator="markov", discount=0.9).to_frame().iloc[0]
    assert abs(row["effect"] - 5) < 4 * row["std_error"] < 0.6
    assert (row["mean_policy"], row["mean_default"]) == pytest.approx((10, 10 - row["effect"]))


@pytest.mark.parametrize("world", ["rare disaster", "lognormal"])
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_intervals_cover_with_heavy_tails(world, estimator):
    assert hard_logs.coverage(world, estimator, 4)[0] >= 0.9


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_coin_that_changes_only_the_spread_is_no_finding(estimator):
    _, found = hard_logs.coverage("wider spread", estimator, 10, episodes_per_state=100)
    assert 10 * found <= stats.binom.isf(0.001, 10, 0.05)


@pytest.mark.parametrize("equal", [True, False])
@pytest.mark.parametrize("binary", [True, False])
def test_p_values_follow_the_enumerated_throws_with_the_same_arm_sizes(equal, binary):
    rng, n = np.random.default_rng(0), 18
    throws = np.array([np.isin(range(n), heads) for heads in combinations(range(n), 12)])
    score = 1.0 * (np.arange(n) < 10) if binary else rng.normal(size=n)
    chance = np.full(n, 0.8) if equal else rng.uniform(0.5, 0.9, n)
    odds, sums = np.where(throws, chance, 1 - chance).prod(axis=1), throws @ score
    for index in np.argsort(sums)[[100, 1000, 4000, -4000, -1000, -100]]:
        tails = (odds[side * (sums - sums[index]) >= -1e-9].sum() for side in (1, -1))
        found = permutation_p_values(Coins(np.zeros(n, int), score, chance, throws[index], 1))[0]
        assert found == pytest.approx(min(2 * min(tails) / odds.sum(), 1), rel=0.25)


def test_ten_coins_cannot_give_less_than_their_permutations_allow():
    followed = np.arange(10) < 3
    table = one_step_table("a", followed, 1.0 * ~followed + np.arange(10) / 100, 0.8)
    assert ct.estimate(table).to_frame()["p_value"][0] >= 2 / 120 - 1e-12


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_tests_and_intervals_agree(estimator):
    log = taxi_log()
    table = ct.estimate(log, estimator=estimator).to_frame()
    found = table[table["q_value"] < 0.05]
    assert len(found) and (found["ci_low"] * found["ci_high"] > 0).all()
    assert table["clear"].equals(table["q_value"] < 0.05)
    assert np.allclose(found["mean_policy"] - found["mean_default"], found["effect"])


@cache
def taxi_log():
    return toy_case("Taxi-v4").collect(1500, 0)


@pytest.mark.slow
def test_nothing_is_clear_when_an_assumption_fails(lake):
    merged = lake.collect(1500, 0, abstraction=lambda state: state % 3)
    wrong = lake.collect(1500, 0, design="step").steps.assign(propensity=0.7)
    for result in (ct.estimate(merged, estimator="markov"), ct.estimate(wrong)):
        assert (result.to_frame()["q_value"] < 0.05).any() and not result.to_frame()["clear"].any()


def test_the_arms_means_are_their_mean_returns(branch_log):
    table = one_step_table("a", [True, True, False, False], [3, 5, 0, 2])
    assert list(ct.estimate(table).to_frame().loc[0, ["mean_policy", "mean_default"]]) == [4, 1]
    paired = ct.estimate(branch_log).to_frame().dropna()
    assert paired[["mean_policy", "mean_default"]].stack().between(-1e-9, 1 + 1e-9).all()


@pytest.mark.slow
def test_few_long_episodes_get_intervals_near_the_cluster_robust_ones():
    covered, widths = np.transpose([hard_logs.few_long_episodes(s, s % 2 * 2) for s in range(30)])
    assert widths.mean() <= 1.3 and stats.binom.cdf(covered.sum(), 30, 0.95) > 0.001


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_discount_of_zero_gives_the_immediate_effect(estimator):
    rng = np.random.default_rng(0)
    followed = rng.random(2000) < 0.5
    table = one_step_table("a", followed, followed + 10 * np.roll(followed, 1))
    table = table.assign(episode=np.arange(2000) // 20, step=np.arange(2000) % 20)
    row = ct.estimate(table, estimator=estimator, discount=0).to_frame().iloc[0]
    plain = table["reward"][followed].mean() - table["reward"][~followed].mean()
    assert (row["effect"], row["discount"]) == pytest.approx((plain, 0), abs=0.05)


@pytest.mark.slow
def test_aipw_has_less_variance_and_the_same_mean():
    ratio, gap, error, _ = variance.across_logs(toy_case("Taxi-v4"), 6, 1200)
    assert ratio <= 0.65 and abs(gap) < 5 * error


@pytest.mark.parametrize("design", ["state", "step"])
@pytest.mark.slow
def test_aipw_covers_the_exact_effect_and_finds_nothing_in_a_null(design):
    exact = coverage.truth("FrozenLake-v1", design)
    found = coverage.study("FrozenLake-v1", design, 30, exact, (20, 60, 200), estimators=["aipw"])
    assert stats.binom.cdf(found["covered"].sum(), len(found), 0.93) > 0.001
    logs = (discoveries.autopilot_log("FrozenLake-v1", design, 40, seed) for seed in range(30))
    alarms = sum(discoveries.discoveries(log, estimator="aipw") > 0 for log in logs)
    assert alarms <= stats.binom.isf(0.001, 30, 0.05)


def test_the_advised_number_of_episodes_gives_the_promised_power():
    def table(n, effect, seed):
        rng = np.random.default_rng(seed)
        followed = rng.random(n) < 0.8
        return one_step_table(
            np.arange(n) % 50, followed, effect * followed + rng.normal(size=n), 0.8
        )

    verdict = ct.estimate(table(1000, 0, 0)).diagnostics[1].verdict
    count, size = re.search(r"about ([\d,]+) episodes .* effect of (\d+\.\d+)", verdict).groups()
    p = ct.estimate(table(int(count.replace(",", "")), float(size), 1), resamples=200).to_frame()
    assert stats.binomtest(int((p["p_value"] < 0.05 / 50).sum()), 50, 0.8).pvalue > 0.001


@pytest.mark.slow
def test_checks_name_the_estimator_that_they_test(lake_log, tmp_path):
    for estimator, refitted in (("aipw", "by aipw"), ("markov", "by ipw (DoWhy cannot")):
        effects = ct.estimate(lake_log, estimator=estimator)
        verdicts = {check.name: check.verdict for check in effects.diagnostics}
        assert f"test of {estimator}" in verdicts["Placebo"]
        assert refitted in verdicts["Subset refuter"]
        effects.save(tmp_path / "effects.csv")
        loaded = replace(ct.Effects.load(tmp_path / "effects.csv"), _log=lake_log)
        assert loaded.diagnostics == effects.diagnostics
    stock = ct.estimate(lake_log, estimator="dowhy:linear_regression", states=["9"])
    assert stock.provenance.options["resamples"] == 50


def test_too_many_resamples_are_refused_before_the_model_is_fitted(lake_log, monkeypatch):
    monkeypatch.setattr("causaltraj.effects.inference.bootstrap.MAX_STATE_RESAMPLES", 1000)
    monkeypatch.setattr("causaltraj.effects.estimators.markov.fit_model", None)
    with pytest.raises(ct.InputError, match="Lower resamples"):
        ct.estimate(lake_log, estimator="markov")


def test_forks_state_their_cost_and_the_pilot_fits_the_job():
    resets = []

    class Long(Counter):
        observation_space = gym.spaces.Discrete(1000)

        def reset(self, *, seed=None, options=None):
            resets.append(seed)
            return super().reset(seed=seed)

    def idle(observation):
        return 0

    idle.pure = True  # So no probe of its memory plays further episodes.
    with pytest.warns(ct.CausalTrajWarning, match="rows") as heard:
        log = ct.collect(partial(Long, length=300), idle, episodes=2, design="branch")
    stated = int(re.search(r"about ([\d,]+) rows", str(heard[0].message))[1].replace(",", ""))
    assert stated == pytest.approx(len(log.steps), rel=0.3)
    assert len(set(resets)) <= 40
