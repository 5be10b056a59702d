import subprocess
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import causaltraj as ct
from benchmarks.cases import LAVA, OWN_AGENT, balance_pole
from causaltraj.rollout.engine import Loop
from tests.helpers import ROOT, Counter

prune = partial(ct.prune, progress=False)


@pytest.mark.slow
def test_curves_match_exact_values(lake, lake_log):
    ranking = ct.rank(lake_log)
    curve = prune(
        lake_log, lake.env, lake.policy, rankings=[ranking], eval_episodes=1000, level=0.999
    )
    table = curve.to_frame()
    recovered, steps = lake.curve(ranking.states, table["states_fraction"])
    assert ((table["ci_low"] - 1e-6 <= recovered) & (recovered <= table["ci_high"] + 1e-6)).all()
    assert np.allclose(table["steps_fraction"], steps, atol=0.03)
    assert np.allclose(table["returns"].map(np.mean), table["mean_return"])
    area = np.trapezoid(recovered, table["states_fraction"])
    assert curve.summary()["area"][0] == pytest.approx(area, abs=0.03)


def test_summaries_by_hand():
    points = {"states_fraction": [0, 0.2, 0.6, 1], "recovered": [0, 0.5, 0.8, 0.8]}
    table = pd.DataFrame(points).assign(run="r", method="m", steps_fraction=[0, 0.7, 0.9, 1])
    row = ct.Curves.load(table).summary().iloc[0]
    assert list(row["area":"steps_for_50"]) == pytest.approx([0.05 + 0.26 + 0.32, 0.2, 0.7])
    assert np.isnan(row["states_for_90"])


def test_reusing_episodes_changes_nothing_and_no_policy_runs_twice(lake, lake_log, monkeypatch):
    played, seat = [], Loop._seat
    monkeypatch.setattr(Loop, "_seat", lambda *a: played.append(a[0]._reader.is_lazy) or seat(*a))
    tables, counts = [], []
    for policy in (lake.policy, lambda state: lake.policy(state)):
        ranking = ct.rank(lake_log)
        twin = ranking.to_frame().assign(method="twin")
        tables.append(prune(lake_log, lake.env, policy, rankings=[ranking, twin], eval_episodes=30))
        counts.append(played.count(True))
        played.clear()
    pd.testing.assert_frame_equal(tables[0].to_frame(), tables[1].to_frame())
    assert counts[0] < counts[1] == 30 * (12 + 1) + 2  # the grid, the original, and the example


def test_evaluation_uses_new_resets(lake):
    seeds = []

    class Spy(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    log = lake.collect(300, 0, wrappers=[Spy])
    seeds.clear()
    prune(log, lake.env, lake.policy, wrappers=[Spy], methods=["random", "auto"], eval_episodes=50)
    assert len(set(seeds) - set(log.episodes["seed"])) == 50


def test_unseen_states_stay_pruned_and_the_grid_is_dense_where_curves_rise():
    log = ct.collect(LAVA, OWN_AGENT, episodes=25, stochastic=True, progress=False)
    table = prune(log, LAVA, OWN_AGENT, methods=["frequency"], eval_episodes=25).to_frame()
    assert table["steps_fraction"].iloc[-1] < 0.95 and table["recovered"].iloc[-1] < 1
    assert len(table) > 12 and table["states_fraction"].is_monotonic_increasing


@pytest.mark.slow
def test_a_policy_no_better_than_the_default_gets_a_message(tmp_path):
    log = ct.collect(Counter, lambda _: 0, episodes=50)
    with pytest.warns(ct.CausalTrajWarning, match="not clearly better"):
        curves = prune(log, Counter, lambda _: 0, methods=["auto"])
    assert curves.to_frame()["recovered"].isna().all()
    page = ct.report(log, curves=curves, out=tmp_path / "report.md").read_text()
    assert "there is nothing to prune" in page


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"policy": lambda _: 1}, "policy differs"),
        ({"env": "FrozenLake8x8-v1"}, "its env is"),
        ({"env": lambda: gym.make("FrozenLake-v1", is_slippery=False)}, "environment differs"),
        ({"abstraction": lambda state: state // 2}, "abstraction"),
        ({"default_action": "repeat"}, "default_action"),
    ],
)
def test_another_system_is_refused(lake, lake_log, change, message):
    with pytest.raises(ct.InputError, match=message):
        prune(lake_log, **{"env": lake.env, "policy": lake.policy} | change)


def test_the_refusal_can_be_overridden_and_a_bare_table_can_be_pruned(lake, lake_log):
    options = {"methods": ["auto"], "eval_episodes": 40}
    with pytest.warns(ct.CausalTrajWarning, match="not the system"):
        prune(lake_log, lake.env, lake.policy, max_steps=90, allow_mismatch=True, **options)
    areas = [
        prune(log, lake.env, lake.policy, **options).summary()["area"][0]
        for log in (lake_log, lake_log.steps)
    ]
    assert areas[0] == areas[1]


def test_a_pruned_policy_has_its_exact_value_in_a_plain_loop(lake, lake_log):
    ranking, env, returns = ct.rank(lake_log), gym.make(lake.env), []
    policy = ct.PrunedPolicy(lake.policy, ranking, states_fraction=0.6)
    for seed in range(600):
        (state, _), done = env.reset(seed=seed), False
        policy.reset()
        while not done:
            state, reward, terminated, truncated, _ = env.step(policy(state))
            done = terminated or truncated
        returns.append(reward)
    exact, _ = lake.task.pruned(lake.table, np.isin(lake.task.keys, ranking.states[:7]))
    assert stats.binomtest(int(sum(returns)), 600, exact).pvalue > 1e-4
    assert ct.collect(lake.env, policy, episodes=5).settings["reproducible"]["policy"]


def test_a_saved_pruned_policy_acts_the_same_in_a_fresh_process(tmp_path):
    log = ct.collect(
        "CartPole-v1", balance_pole, episodes=30, max_steps=60, default_action="repeat"
    )
    pruned = ct.PrunedPolicy(balance_pole, ct.rank(log), states_fraction=0.4, seed=5)
    pruned.save(tmp_path / "pruned.json")
    seen = np.array(log.states["features"].to_list())
    np.save(tmp_path / "seen.npy", seen)
    script = (
        "import sys, numpy as np, causaltraj as ct; from benchmarks.cases import balance_pole\n"
        "policy = ct.PrunedPolicy.load(sys.argv[1] + '/pruned.json', balance_pole, seed=5)\n"
        "print([policy(o) for o in np.load(sys.argv[1] + '/seen.npy')])"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path], cwd=ROOT, text=True)
    actions = [pruned(observation) for observation in seen]
    assert printed.strip() == str(actions) and actions != list(map(balance_pole, seen))


def test_a_pruned_policy_asks_for_what_a_file_cannot_hold(tmp_path, lake):
    log = lake.collect(50, 0, abstraction=lambda state: f"cell {state}", out=tmp_path / "log")
    ct.rank(log).save(tmp_path / "ranking.csv")
    make = partial(ct.PrunedPolicy, lake.policy, tmp_path / "ranking.csv", states_fraction=1)
    with pytest.raises(ct.InputError, match="log="):
        make(env=lake.env)
    with pytest.raises(ct.InputError, match="Name it again"):
        make(log=tmp_path / "log")
    policy = make(log=tmp_path / "log", abstraction=lambda state: f"cell {state}")
    assert {policy(4) for _ in range(20)} == {lake.policy(4)}
