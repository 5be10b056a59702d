import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import causaltraj as ct
from benchmarks.cases import lava_case, toy_case
from causaltraj.logs.schema import REQUIRED
from tests.helpers import Counter, by_state, one_step_table


@pytest.mark.parametrize("discount", [1.0, 0.9])
@pytest.mark.parametrize("name", ["taxi", "lava"])
def test_paired_is_exact_in_deterministic_tasks(name, discount):
    case = (
        toy_case("Taxi-v4")
        if name == "taxi"
        else lava_case(abstraction="minigrid-pose", env_seed=0, stochastic=False)
    )
    effects = by_state(ct.estimate(case.collect(40, 0, design="branch"), discount=discount))
    exact, found = (
        case.task.one_step_effects(case.table, 0, discount),
        effects.query("status == 'ok'"),
    )
    assert len(found) >= 10
    assert np.allclose(found["effect"], found.index.map(exact), rtol=0, atol=1e-9)
    unreached = effects.index.difference(list(exact))
    assert len(unreached) and (effects["status"][unreached] == "off_policy").all()


@pytest.mark.slow
def test_paired_is_unbiased_where_states_recur(lake):
    effects = by_state(ct.estimate(lake.collect(400, 0, design="branch")))
    errors = effects["effect"] - effects.index.map(lake.task.one_step_effects(lake.table, 0))
    assert stats.chi2.sf(((errors / effects["std_error"]) ** 2).sum(), len(errors)) > 0.001


def test_rare_states_are_forked_more_often(branch_log):
    parents = branch_log.steps.query("fork == 0").drop_duplicates(["episode", "state"])
    chance = parents.groupby("state")["fork_probability"].first()
    assert chance["3"] > 3 * chance["0"]


def test_paired_samples_continuous_defaults():
    env = lambda: Counter(gym.spaces.Box(0, 1, (1,)))  # noqa: E731
    log = ct.collect(env, lambda _: [1.0], design="branch", episodes=200, mutation_rate=0.5)
    effects = by_state(ct.estimate(log))
    assert (abs(effects["effect"] - 0.5) < 4 * effects["std_error"]).all()


@pytest.mark.parametrize("estimator", ["ipw", "aipw", "markov", "regression", "forest"])
def test_estimators_of_arms_refuse_forks(branch_log, estimator):
    with pytest.raises(ct.InputError, match="branch log"):
        ct.estimate(branch_log, estimator=estimator)


@pytest.mark.slow
def test_markov_covers_the_exact_effect_at_its_discount(lake):
    covered, alarms = [], 0
    for seed in range(25):
        result = ct.estimate(lake.collect(150, seed), estimator="markov", seed=seed)
        effects = by_state(result).query("status == 'ok'")
        exact = lake.task.endless_effects(lake.table, effects["discount"].iloc[0], np.ones(16))
        true = effects.index.map(exact)
        covered += list((effects["ci_low"] <= true) & (true <= effects["ci_high"]))
        alarms += any("not Markov" in note for note in result.notes)
    assert np.mean(covered) >= 0.92 and alarms <= 1


def test_markov_tells_time_outs_from_terminations():
    # In "a" the policy earns 1 and the default 0, and the policy then waits in "b", earning 1.
    followed = np.tile([True, True, True, False, False, False], 20)
    steps = pd.DataFrame({"episode": np.arange(120) // 3, "step": np.arange(120) % 3})
    state = np.where(steps["step"] == 0, "a", np.where(followed, "b", "c"))
    steps = steps.assign(
        state=state, followed_policy=followed, propensity=0.5, reward=1.0 * followed
    )
    steps.loc[steps["step"] > 0, "propensity"] = 1.0 * followed[steps["step"] > 0]

    def effect(**ending):
        result = ct.estimate(steps.assign(**ending), estimator="markov", discount=0.9)
        return by_state(result)["effect"]["a"], " ".join(result.notes)

    last = steps["step"] == 2
    assert effect(truncated=last)[0] == pytest.approx(1 / (1 - 0.9))
    assert effect(terminated=last)[0] == pytest.approx(1 + 0.9 / (1 - 0.9 / 2))
    assert effect()[0] == pytest.approx(10) and "timed out" in effect()[1]


def test_markov_says_when_the_state_hides_something(lake):
    rows_only = lake.collect(600, 0, abstraction=lambda state: state % 3)
    for result in (ct.estimate(rows_only, estimator="markov"), ct.rank(rows_only)):
        assert any("not Markov" in note for note in result.notes)


def test_regression_equals_statsmodels_and_sharpens_with_covariates():
    rng = np.random.default_rng(0)
    wind, ground, followed = (
        rng.normal(size=900),
        rng.choice(list("xyz"), 900),
        rng.random(900) < 0.5,
    )
    reward = followed + 3 * wind + (ground == "x") + rng.normal(size=900)
    table = one_step_table("a", followed, reward, Wind=wind, ground=ground)
    table = table.assign(episode=table["episode"] // 2, step=table["episode"] % 2)
    result = ct.estimate(table, estimator="regression", covariates=["Wind", "ground"])
    table["onward"] = table[::-1].groupby("episode")["reward"].cumsum()
    fit = smf.ols("onward ~ followed_policy + step + Wind + ground", table).fit(
        cov_type="cluster", cov_kwds={"groups": table["episode"]}
    )
    found = by_state(result).loc["a"]
    assert found["effect"] == pytest.approx(fit.params["followed_policy[T.True]"], abs=1e-9)
    assert found["std_error"] == pytest.approx(fit.bse["followed_policy[T.True]"], abs=1e-9)
    assert found["std_error"] < 0.8 * by_state(ct.estimate(table))["std_error"]["a"]
    assert {"wind", "ground", "step"} <= set(result.estimand.get_adjustment_set())
    assert by_state(ct.estimate(table.head(12), estimator="regression"))["status"]["a"] != "ok"


class Slope(gym.Env):
    """Action 1 pays 2 where the second number is positive, and nothing else pays."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (3,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        return self.place, {}

    def step(self, action):
        return self.place, 2.0 * action * (self.place[1] > 0), True, False, {}


@pytest.mark.slow
def test_forest_finds_the_driving_feature_and_scores_new_states(lake_log):
    log = ct.collect(Slope, lambda _: 1, episodes=3000, abstraction="exact", mutation_rate=0.4)
    result = ct.estimate(log, estimator="forest")
    assert result.importances.index[0] == "observation[1]"
    assert result.predict([[0, 0.6, 0], [0, -0.6, 0]]) == pytest.approx([1, 0], abs=0.25)
    assert result.to_frame()["ci_low"].isna().all()
    table = result.calibration
    assert table["ci_high"].iloc[0] < 0.5 < table["ci_low"].iloc[-1]
    options = {"abstraction": lambda _: "all", "features": "observation", "mutation_rate": 0.4}
    by_step = ct.estimate(
        ct.collect(Slope, lambda _: 1, episodes=3000, **options), estimator="forest"
    )
    assert by_step.predict([[0, 0.6, 0], [0, -0.6, 0]]) == pytest.approx([1, 0], abs=0.25)
    with pytest.raises(ct.InputError, match="needs features"):
        ct.estimate(lake_log.steps[list(REQUIRED)], estimator="forest")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "tolerance"),
    [
        ("linear_regression", 1e-9),
        ("backdoor.propensity_score_weighting", 1e-9),
        ("generalized_linear_model", 1e-9),
        ("doubly_robust", 0.01),
        ("propensity_score_stratification", 0.05),
        ("propensity_score_matching", 0.1),
    ],
)
def test_stock_dowhy_estimators_agree_with_ours(lake_log, method, tolerance):
    theirs = by_state(ct.estimate(lake_log, estimator=f"dowhy:{method}", states=["9"]))
    ours = by_state(ct.estimate(lake_log))
    assert theirs["effect"]["9"] == pytest.approx(ours["effect"]["9"], abs=tolerance)
    assert theirs["status"].value_counts().to_dict() == {"not_selected": 10, "ok": 1}


def test_dowhys_regression_gets_no_second_intercept(lake_log, monkeypatch):
    """A constant propensity made its effect depend on the order of a set."""
    import statsmodels.api as sm

    designs, ols = [], sm.OLS
    monkeypatch.setattr(sm, "OLS", lambda y, x: designs.append(np.array(x, float)) or ols(y, x))
    ct.estimate(lake_log, estimator="dowhy:linear_regression", states=["9"], resamples=20)
    assert designs and all(np.linalg.matrix_rank(x) == x.any(axis=0).sum() for x in designs)
