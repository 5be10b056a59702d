import math

import gymnasium as gym
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from statsmodels.stats.multitest import multipletests

import causaltraj as ct
from benchmarks import coverage, discoveries
from benchmarks.cases import Case, simulated_state_truth, state_design_truth, toy_case
from benchmarks.exact import toy_text_task
from causaltraj.effects.causal_model import decision_graph
from causaltraj.effects.estimators import ipw
from causaltraj.stats.randomization import Coins, p_values
from tests.helpers import by_state, one_step_table


@pytest.fixture(scope="module")
def confounded():
    """Episodes that would do well anyway follow the policy more often. The true effect is 1."""
    rng = np.random.default_rng(0)
    propensity = rng.choice([0.15, 0.5, 0.9], 6000)
    followed = rng.random(6000) < propensity
    reward = followed + 5 * propensity + rng.normal(size=6000)
    table = one_step_table(rng.choice(["a", "b"], 6000), followed, reward, propensity)
    return table.assign(episode=table["episode"] // 3, step=table["episode"] % 3)


def test_point_estimates_equal_weighted_regression(confounded):
    effects = by_state(ct.estimate(confounded, discount=0.9))
    onward = sum(
        0.9**k * confounded.groupby("episode")["reward"].shift(-k, fill_value=0) for k in range(3)
    )
    for state, rows in confounded.groupby("state"):
        weights = 1 / rows["propensity"].where(rows["followed_policy"], 1 - rows["propensity"])
        fit = sm.WLS(
            onward[rows.index], sm.add_constant(1.0 * rows["followed_policy"]), weights
        ).fit()
        assert effects["effect"][state] == pytest.approx(fit.params.iloc[1], abs=1e-9)


def test_the_graph_decides_what_is_adjusted_for(confounded, monkeypatch):
    adjusted = ct.estimate(confounded)
    assert set(adjusted.estimand.get_adjustment_set()) == {"state", "propensity"}
    assert type(adjusted.model).__name__ == "CausalModel"
    assert (abs(by_state(adjusted)["effect"] - 1) < 4 * by_state(adjusted)["std_error"]).all()

    graph = decision_graph()
    graph.remove_node("propensity")
    monkeypatch.setattr(ipw, "decision_graph", lambda: graph)
    assert (by_state(ct.estimate(confounded))["effect"] > 2.5).all()


def test_statuses_in_place_of_invented_numbers():
    followed = [True, False, True, True, False, True]
    table = one_step_table(list("aabbcd"), followed, [1, 0, 1, 0, 1, 1], [0.5] * 5 + [1])
    effects = by_state(ct.estimate(table))
    assert list(effects["status"]) == [
        "ok",
        "no_default_draws",
        "no_policy_draws",
        "never_randomized",
    ]
    assert effects.loc["b":, "effect":"q_value"].isna().all(axis=None)
    constant = by_state(ct.estimate(table.assign(reward=0.1)))
    assert constant["status"]["a"] == "constant_outcome" and constant["effect"].isna().all()


def test_the_exact_state_truth_agrees_with_brute_simulation():
    task = toy_text_task(gym.make("FrozenLake-v1", is_slippery=False))
    case = Case("", None, {}, task, task.greedy_policy())
    exact, simulated = state_design_truth(case, 0.4), simulated_state_truth(case, 0.4, 400_000, 0)
    for state in ("0", "4", "8", "9", "13", "14"):
        assert simulated[state] == pytest.approx(exact[state], abs=0.01)


@pytest.mark.parametrize(
    ("name", "design", "logs"),
    [
        *(("FrozenLake-v1", design, 60) for design in ("state", "step")),
        ("FrozenLake-v1", "branch", 24),
        *(("Taxi-v4", design, 6) for design in ("state", "step", "branch")),
        ("lava layout", "branch", 20),
    ],
)
@pytest.mark.slow
def test_intervals_cover_the_exact_effect(name, design, logs):
    exact = coverage.truth(name, design, 100_000)
    sizes = (4, 16) if design == "branch" else (20, 60, 200)
    found = coverage.study(name, design, logs, exact, sizes)
    assert found["covered"].mean() >= 0.93
    for _, covered in found.groupby("size_class")["covered"]:
        assert stats.binom.cdf(covered.sum(), len(covered), 0.92) > 0.001


@pytest.mark.parametrize("design", ["state", "step"])
def test_intervals_are_no_wider_than_cluster_robust_ones(design):
    exact = coverage.truth("FrozenLake-v1", design)
    found = coverage.study("FrozenLake-v1", design, 1, exact, [1500]).dropna()
    assert 0.9 < found["width"].mean() / found["robust_width"].mean() <= 1.2


def test_p_values_follow_the_enumerated_randomization_distribution():
    rng, throws = np.random.default_rng(0), (np.arange(2**18)[:, None] >> np.arange(18)) % 2 == 1
    score, chance = rng.normal(size=18), rng.uniform(0.5, 0.9, 18)
    odds, sums = np.where(throws, chance, 1 - chance).prod(axis=1), (throws - chance) @ score
    for index in np.argsort(sums)[[0, 1000, 10_000, 50_000, -50_000, -10_000, -1000, -1]]:
        exact = 2 * min(odds[sums >= sums[index]].sum(), odds[sums <= sums[index]].sum())
        found = p_values(Coins(np.zeros(18, int), score, chance, throws[index], 1))[0]
        assert found == pytest.approx(min(exact, 1), rel=0.25)


def test_p_values_have_no_floor_and_q_values_are_benjamini_hochberg(lake_log):
    separated = ct.estimate(one_step_table("a", [True, False] * 50, [1, 0] * 50), resamples=20)
    assert separated.to_frame()["p_value"][0] == pytest.approx(
        2 / math.comb(100, 50), rel=1e-9, abs=0
    )
    effects = ct.estimate(lake_log).to_frame()
    assert np.allclose(effects["q_value"], multipletests(effects["p_value"], method="fdr_bh")[1])


@pytest.mark.parametrize("design", ["state", "step"])
@pytest.mark.slow
def test_a_competent_policy_in_both_arms_gives_no_discoveries(design):
    logs = (discoveries.autopilot_log("FrozenLake-v1", design, 40, seed) for seed in range(60))
    assert sum(discoveries.discoveries(log) > 0 for log in logs) <= stats.binom.isf(0.001, 60, 0.05)


@pytest.mark.slow
def test_redrawn_lava_coins_give_no_discoveries_and_real_ones_do(layout):
    log = layout.collect(400, 0)
    alarms = sum(discoveries.discoveries(discoveries.redrawn(log, seed)) > 0 for seed in range(40))
    assert alarms <= stats.binom.isf(0.001, 40, 0.05)
    assert discoveries.discoveries(log, estimator="aipw") >= 3
    assert discoveries.discoveries(layout.collect(800, 0)) >= 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": 95}, "level"),
        ({"discount": -0.1}, "discount"),
        ({"resamples": 10**9}, "resamples"),
        ({"estimator": "ols"}, "Unknown estimator"),
        ({"estimator": "dowhy:magic"}, "Unknown DoWhy method"),
        ({"estimator": "paired"}, "needs forks"),
        ({"covariates": ["x"]}, "Covariates need"),
        ({"estimator": "regression", "covariates": ["reward"]}, "known before"),
        ({"estimator": "regression", "covariates": ["wind"]}, "no column"),
        ({"estimator": "dowhy:linear_regression", "states": ["99"]}, "no state"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(ct.InputError, match=message):
        ct.estimate(toy_case("FrozenLake-v1").collect(20, 0), **options)


@pytest.mark.parametrize("estimator", ["ipw", "regression"])
def test_intervals_allow_for_a_rare_failure_that_was_not_seen(estimator):
    rng = np.random.default_rng(0)
    followed = rng.random(30_000) < 0.8
    won = followed | (rng.random(30_000) < 0.92)
    table = one_step_table(np.arange(30_000) // 100, followed, 1.0 * won)
    effects = by_state(ct.estimate(table.assign(propensity=0.8), estimator=estimator)).dropna()
    assert ((effects["ci_low"] <= 0.08) & (effects["ci_high"] >= 0.08)).mean() >= 0.93
