import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import causaltraj as ct
from benchmarks.cases import TablePolicy, toy_case
from benchmarks.exact import toy_text_task
from benchmarks.faults import planted_table, value_of
from tests.helpers import Chain, Counter, Road, quarter_of, zero

QUIET = {"progress": False}


@pytest.fixture(scope="module")
def planted():
    case = toy_case("Taxi-v4")
    policy, costs = planted_table(case, np.random.default_rng(0), 3)
    return case, policy, costs, ct.debug(case.env, policy, **QUIET)


def episode_return(env, policy, seed):
    (observation, _), total, done = env.reset(seed=seed), 0, False
    while not done:
        observation, reward, terminated, truncated, _ = env.step(policy(observation))
        total, done = total + reward, terminated or truncated
    return total


@pytest.mark.slow
def test_planted_faults_and_no_others_are_confirmed_and_mended(planted):
    case, policy, costs, faults = planted
    confirmed, mended = faults.to_frame().query("confirmed"), ct.PatchedPolicy(policy, faults)
    assert (
        {s for s, cost in costs.items() if cost >= 0.1}
        <= set(confirmed["state"].astype(int))
        <= set(costs)
    )
    assert value_of(case, mended) > case.ends[1] - 0.1
    assert faults.return_before < faults.return_after == pytest.approx(case.ends[1], abs=0.3)
    for seed in confirmed["episode_seed"]:
        env = gym.make(case.env)
        assert episode_return(env, mended, seed) > episode_return(env, policy, seed)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "json"])
@pytest.mark.slow
def test_saved_faults_patch_the_same(planted, tmp_path, suffix):
    _, policy, _, faults = planted
    faults.save(path := tmp_path / f"faults.{suffix}")
    pd.testing.assert_frame_equal(ct.Faults.load(path).to_frame(), faults.to_frame())
    actions = [
        list(map(ct.PatchedPolicy(policy, f), range(500)))
        for f in (faults, path, pickle.loads(pickle.dumps(faults)))
    ]
    assert actions[0] == actions[1] == actions[2] != policy.actions


@pytest.mark.slow
def test_an_optimal_policy_on_slippery_ice_has_no_faults(tmp_path):
    policy = TablePolicy(
        toy_text_task(gym.make("FrozenLake-v1")).greedy_policy(0.9995).argmax(axis=1)
    )
    runs = [
        ct.debug("FrozenLake-v1", policy, max_steps=1000, budget=25_000, seed=s, **QUIET)
        for s in range(10)
    ]
    assert sum(len(run.to_frame()) for run in runs) > 10  # Suspects there are.
    assert sum(run.to_frame()["confirmed"].any() for run in runs) <= 1
    assert "could have been missed" in runs[0].notes[1]
    # This budget cannot test every other action, so no bound is borne out.
    assert runs[0].missable == np.inf


class Counted(Counter):
    steps = 0

    def step(self, action):
        Counted.steps += 1
        return super().step(action)


def test_the_budget_holds_and_a_result_with_no_rows_reads_back(tmp_path):
    faults = ct.debug(Counted, lambda _: 2, budget=3000, **QUIET)
    assert 1000 < Counted.steps <= 3000 and faults.to_frame().empty
    faults.save(tmp_path / "none.csv")
    assert ct.Faults.load(tmp_path / "none.csv").return_before == 10
    assert ct.PatchedPolicy(lambda _: 2, tmp_path / "none.csv")(0) == 2
    assert faults.plot()._repr_png_().startswith(b"\x89PNG")


class Masked(Counter):
    """The best action is never allowed."""

    def action_masks(self):
        return [True, True, False]

    def step(self, action):
        assert action < 2
        return super().step(action)


@pytest.mark.slow
def test_masks_are_respected_and_workers_change_nothing():
    one, two = (
        ct.debug(Masked, lambda o: int(o != 3), action_mask=True, budget=6000, workers=n, **QUIET)
        for n in (1, 2)
    )
    pd.testing.assert_frame_equal(one.to_frame(), two.to_frame())
    assert one.to_frame().query("confirmed")[
        ["state", "better_action", "gain"]
    ].values.tolist() == [["3", 1, 1.0]]


class Signs(gym.Env):
    """Pays for an action with the sign of the first of two random numbers."""

    observation_space = gym.spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, is_box=False):
        self.action_space = gym.spaces.Box(-1, 1, (1,)) if is_box else gym.spaces.Discrete(2)

    def look(self):
        self.seen = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.seen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.look(), {}

    def step(self, action):
        reward = float((np.sum(action) > 0) == (self.seen[0] > 0))
        return self.look(), reward, False, False, {}


@pytest.mark.parametrize("is_box", [False, True])
@pytest.mark.slow
def test_a_fault_in_a_region_becomes_a_rule(is_box):
    def acting(is_right):
        return [0.5 if is_right else -0.5] if is_box else int(is_right)

    def policy(seen):
        return acting(seen[0] > 0 and not 0.3 < seen[0] < 0.6)

    options = {
        "env_kwargs": {"is_box": is_box},
        "max_steps": 10,
        "feature_names": ["x", "y"],
        **QUIET,
    }
    if is_box:
        options["reference"] = lambda seen: acting(True)
    faults = ct.debug(Signs, policy, budget=50_000, **options)
    rule = faults.to_frame().query("confirmed")["state"].iloc[0]
    assert "x >" in rule or "< x" in rule
    points, mended = (
        np.random.default_rng(0).uniform(-1, 1, (1000, 2)),
        ct.PatchedPolicy(policy, faults),
    )
    assert np.mean([(np.sum(mended(p)) > 0) != (p[0] > 0) for p in points]) < 0.04  # It was 0.15.


@pytest.mark.slow
def test_weaker_evidence_makes_only_a_suspect(tmp_path):
    log = ct.collect(Counter, lambda o: 2 * (o != 3), episodes=300)
    page = ct.report(log, out=tmp_path / "report.md").read_text()
    assert "Suspects" in page and "no confirmed fault" in page and " bug" not in page


@pytest.mark.parametrize("budget", [2000, 10_000])
def test_a_long_episode_is_never_judged_by_its_beginning(budget):
    harmful = ct.debug(lambda: Road(300, -100), lambda _: 0, budget=budget, max_steps=300, **QUIET)
    assert not harmful.to_frame()["confirmed"].any()
    assert ct.debug(
        lambda: Road(300, 10), lambda _: 1, budget=10_000, **QUIET
    ).return_before == pytest.approx(39.9)


def gaining_in(quarters, steps):
    def pay(env, step, action):
        return action * (step in steps) * (quarter_of(env.np_random_seed) in quarters)

    return partial(Chain, 4, pay)


def test_a_gain_on_the_search_episodes_alone_is_not_confirmed():
    table = ct.debug(gaining_in({0, 1}, {1}), zero, budget=6000, **QUIET).to_frame()
    assert table[["state", "stage", "gain", "confirmed"]].values.tolist() == [
        ["1", "confirmation", 0, False]
    ]


def test_the_returns_are_measured_on_episodes_that_confirmed_nothing():
    faults = ct.debug(gaining_in({0, 1, 2}, {1}), zero, budget=6000, **QUIET)
    assert faults.to_frame()["gain"][0] == 1 and faults.return_after == 0


def test_q_values_are_corrected_for_the_number_of_finalists():
    table = ct.debug(gaining_in(range(4), {0, 1, 3}), zero, budget=6000, **QUIET).to_frame()
    # Where all n episodes gain alike, the sign-flip test's p-value is 2 / 2^n.
    assert len(table) == 3
    assert np.allclose(table["q_value"], 3 * 2.0 ** (1 - table["episodes"]), atol=0)
