import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests

import causaltraj as ct
from tests.helpers import one_step_table


def curves_with_areas(areas):
    """`areas` is [runs, methods]. The trapezoid under (0, 0), (0.5, h), (1, 1) is h / 2 + 1 / 4."""
    rows = [
        (f"run{run}", f"m{method}", share, share, recovered)
        for (run, method), area in np.ndenumerate(areas)
        for share, recovered in ((0, 0), (0.5, 2 * area - 0.5), (1, 1))
    ]
    columns = ["run", "method", "states_fraction", "steps_fraction", "recovered"]
    return pd.DataFrame(rows, columns=columns)


def area_rows(comparison, kind):
    return comparison.select(kind).query("summary == 'area'")


def test_runs_are_compared_by_paired_t_tests_with_holm():
    rng = np.random.default_rng(0)
    areas = 0.6 + rng.normal(0, 0.05, (12, 1)) + rng.normal([0.02, 0, 0], 0.01, (12, 3))
    comparison = ct.compare(curves_with_areas(areas))
    methods, pairs = area_rows(comparison, "method"), area_rows(comparison, "pair")
    assert np.allclose(methods["mean"], areas.mean(axis=0))
    assert np.allclose(methods["std_error"], stats.sem(areas))
    assert np.allclose(methods["iqm"], np.sort(areas, axis=0)[3:9].mean(axis=0))
    test = stats.ttest_rel(areas[:, [0, 0, 1]], areas[:, [1, 2, 2]])
    assert np.allclose(pairs["p_value"], test.pvalue)
    assert np.allclose(pairs["ci_low"], test.confidence_interval().low)
    assert np.allclose(pairs["p_holm"], multipletests(test.pvalue, method="holm")[1])
    assert pairs["prob_improvement"].iloc[0] == pytest.approx((areas[:, 0] > areas[:, 1]).mean())


def assert_nominal(p_values):
    alarms, count = int((np.array(p_values) < 0.05).sum()), len(p_values)
    assert stats.binomtest(alarms, count, 0.05).pvalue > 0.001, f"{alarms} of {count}"


@pytest.mark.slow
def test_equal_methods_differ_at_the_nominal_rate_across_runs():
    rng, p_values, covered = np.random.default_rng(0), [], []
    for _ in range(150):
        areas = 0.6 + rng.normal(0, 0.05, (3, 1)) + rng.uniform(-0.05, 0.05, (3, 2))
        comparison = ct.compare(curves_with_areas(areas), resamples=300)
        p_values.append(area_rows(comparison, "pair")["p_holm"].iloc[0])
        first = area_rows(comparison, "method").iloc[0]
        covered.append(first["ci_low"] <= 0.6 <= first["ci_high"])
    assert_nominal(p_values)
    assert stats.binom.cdf(sum(covered), 150, 0.95) > 0.001


@pytest.mark.slow
def test_equal_methods_differ_at_the_nominal_rate_in_a_single_run():
    rng, p_values = np.random.default_rng(0), []
    table = curves_with_areas(np.full((1, 2), 0.5))
    for _ in range(150):
        original, default = 1.0 * (rng.random(80) < 0.9), 1.0 * (rng.random(80) < 0.1)
        middles = 1.0 * (rng.random((2, 80)) < 0.5)
        returns = [returns for middle in middles for returns in (default, middle, original)]
        run = table.assign(returns=returns, original_returns=[original] * 6)
        comparison = ct.compare(run, resamples=20)
        p_values.append(area_rows(comparison, "pair")["p_value"].iloc[0])
    assert_nominal(p_values)
    assert "log's own noise" in comparison.notes[0]


def test_files_of_one_run_are_joined_and_repeated_curves_count_once(lake, lake_log):
    first, second = (
        ct.prune(lake_log, lake.env, lake.policy, methods=[method], eval_episodes=60)
        for method in ("auto", "random")
    )
    assert first.to_frame()["run"][0] != second.to_frame()["run"][0]
    areas = area_rows(ct.compare(first, second), "method")
    assert np.allclose(areas["mean"], [curves.summary()["area"][0] for curves in (first, second)])
    assert list(areas["n"]) == [60, 60]
    renamed = second.to_frame().assign(method="elimination")
    methods = area_rows(ct.compare(first, first, renamed), "method")["method"]
    assert list(methods) == ["elimination", "elimination (2)"]


@pytest.mark.slow
def test_estimators_of_one_quantity_differ_at_the_nominal_rate():
    rng, overall, per_state = np.random.default_rng(0), [], []
    for seed in range(60):
        wind, followed = rng.normal(size=300), rng.random(300) < 0.5
        reward = followed + 2 * wind + rng.normal(size=300)
        table = one_step_table(np.arange(300) % 3, followed, reward, wind=wind)
        options = {"covariates": ["wind"], "resamples": 100, "seed": seed, "progress": False}
        comparison = ct.compare(table, estimators=["ipw", "regression"], **options)
        overall.append(comparison.select("overall")["p_value"][0])
        per_state += list(comparison.select("state")["p_value"])
    assert_nominal(overall)
    assert_nominal(per_state)


@pytest.mark.slow
def test_estimators_of_different_quantities_are_told_apart(lake):
    log = lake.collect(2500, 0)
    comparison = ct.compare(log, estimators=["ipw", "markov"], resamples=100, progress=False)
    assert "different quantities" in comparison.notes[-1]
    overall = comparison.select("overall").iloc[0]
    effects = [
        ct.estimate(log, estimator=e).to_frame().set_index("state")["effect"]
        for e in ("ipw", "markov")
    ]
    assert overall["p_value"] < 0.05
    assert overall["rank_correlation"] == pytest.approx(effects[0].corr(effects[1], "spearman"))
    assert overall["difference"] == pytest.approx((effects[0] - effects[1]).mean())
