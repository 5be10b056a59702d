"""What changed between two policies."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import causaltraj as ct
from benchmarks.cases import balance_pole
from tests.helpers import Chain, Counter, by_state, one_step_table

ENV, OLD, NEW = partial(Counter, length=8), [1, 1, 1, 2, 1, 1, 0, 1], [1, 2, 1, 0, 1, 1, 2, 1]
CHANGES = {"1": 1, "3": -2, "6": 2}  # The reward is the action.


def old(observation):
    return OLD[observation]


def new(observation):
    return NEW[observation]


@pytest.mark.slow
def test_two_logs_show_the_changed_decisions(tmp_path):
    first, second = (
        ct.collect(ENV, p, episodes=600, seed=n, mutation_rate=0.2)
        for n, p in enumerate((old, new))
    )
    found = ct.compare(first, second)
    states = found.select("state").set_index("state")
    truth = pd.Series(CHANGES).reindex(states.index, fill_value=0)
    assert set(states.index[states["q_value"] < 0.05]) == set(CHANGES)
    assert ((states["difference"] - truth).abs() < 4 * states["std_error"]).all()
    assert (states["action_change"] == (truth != 0)).all() and (states["visits_change"] == 0).all()
    assert found.select("overall")["p_value"][0] < 1e-6

    found.save(tmp_path / "changes.csv")
    pd.testing.assert_frame_equal(
        ct.Comparison.load(tmp_path / "changes.csv").to_frame(), found.to_frame()
    )
    page = ct.report(second, comparison=tmp_path / "changes.csv", out=tmp_path / "r.md").read_text()
    assert "changed in 3 of 8" in page and "went from 2 to 0" in page
    assert found.plot()._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(ct.InputError, match="this log with another"):
        ct.report(ct.collect(ENV, old, episodes=20), comparison=found, out=tmp_path / "r.md")


@pytest.mark.slow
def test_logs_of_one_policy_seldom_differ_and_intervals_cover():
    def log(seed):
        rng = np.random.default_rng(seed)
        state, followed = rng.geometric(0.25, 600), rng.random(600) < 0.8
        return one_step_table(state, followed, rng.random(600) < 0.5 + 0.45 * followed, 0.8)

    found = [ct.compare(log(n), log(n + 500), estimators=["ipw"], resamples=200) for n in range(60)]
    assert sum(result.select("overall")["p_value"][0] < 0.05 for result in found) <= 5
    states = pd.concat(result.select("state") for result in found).dropna(subset="difference")
    assert 0.93 < (states["ci_low"] * states["ci_high"] <= 0).mean() < 0.995


def test_logs_that_were_fitted_apart_are_refused_with_the_remedy():
    collect = partial(ct.collect, "CartPole-v1", balance_pole, episodes=60, max_steps=30)
    first, apart = (collect(abstraction="bins:2", mutation_rate=0.4, seed=n) for n in (0, 1))
    with pytest.raises(ct.InputError, match="--abstraction-from"):
        ct.compare(first, apart)
    assert len(ct.compare(first, collect(abstraction_from=first, seed=1)).select("state")) > 4
    with pytest.raises(ct.InputError, match="mutation rate"):
        ct.compare(first, collect(abstraction_from=first, mutation_rate=0.3))


def test_a_policy_as_the_default_shows_gains_and_regressions():
    log = ct.collect(ENV, new, default_action=old, episodes=500, mutation_rate=0.5)
    effects = by_state(ct.estimate(log, estimator="aipw"))
    assert effects["effect"][effects["clear"]].round().to_dict() == CHANGES
    curves = ct.prune(log, ENV, new, default_action=old, methods=["effect"], eval_episodes=10)
    returns = curves.to_frame()["mean_return"]
    assert (returns.iloc[0], returns.max(), returns.iloc[-1]) == (sum(OLD), sum(OLD) + 3, sum(NEW))
    with pytest.raises(ct.InputError, match="Name it again"):
        ct.prune(log, ENV, new)
    gate = ct.regularize(ENV, new, default_action=old, budget=8000, eval_episodes=8)
    assert gate.score([6])[0] > gate.score([3])[0]


@pytest.mark.slow
def test_the_return_is_tested_first_and_later_play_is_labelled(tmp_path):
    """The first action opens a door. The new policy then fails to walk through it."""

    def pay(env, step, action):
        env.is_open = action if step == 0 else env.is_open
        return 10 * (step == 1 and action and env.is_open) + env.np_random.normal()

    policies = (lambda step: 1), (lambda step: int(step == 0))
    logs = [
        ct.collect(partial(Chain, 2, pay), p, episodes=400, seed=n, mutation_rate=0.2)
        for n, p in enumerate(policies)
    ]
    found = ct.compare(*logs)
    first = found.to_frame().iloc[0]
    welch = stats.ttest_ind(*(log.rows.episode_returns() for log in logs[::-1]), equal_var=False)
    assert first["kind"] == "return"
    low, high = welch.confidence_interval()
    assert first["ci_low"] <= low < high <= first["ci_high"] < first["ci_low"] + 1.15 * (high - low)
    assert first["difference"] / first["std_error"] == pytest.approx(welch.statistic)
    changes = found.select("state")[["state", "change"]].values.tolist()
    assert changes == [["1", "action"], ["0", "later play"]]
    page = ct.report(logs[1], comparison=found, out=tmp_path / "r.md").read_text()
    assert (
        page.index("B is worse than A") < page.index("went from 1 to 0") < page.index("later play")
    )
