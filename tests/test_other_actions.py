"""Each other action against the policy's own, and the return of the policy acting alone."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import causaltraj as ct
from benchmarks.log_faults import by_action_results, mean_return, record, toy_table
from causaltraj.core import limits
from causaltraj.effects.off_policy.own_return import own_return, own_return_sentence
from data.stockroom import Stockroom, reorder
from tests.helpers import cli


def shifts_table(episodes=1500, seed=0):
    """Three steps an episode, which share its luck. At night, action 2 gains 1."""
    rng = np.random.default_rng(seed)
    n = 3 * episodes
    state = rng.choice(["day", "night"], n)
    propensity = rng.choice([0.4, 0.8], n)
    mutated = rng.random(n) > propensity
    action = mutated * rng.integers(3, size=n)
    reward = (state == "night") * (action == 2) + rng.normal(0, 0.5, episodes).repeat(3)
    columns = {"episode": np.arange(n) // 3, "step": np.arange(n) % 3, "state": state}
    columns |= {"mutated": mutated, "propensity": propensity, "action": action, "reward": reward}
    return pd.DataFrame(columns).assign(policy_action=0)


def by_pair(effects):
    return effects.to_frame().astype({"action": int}).set_index(["state", "action"]).sort_index()


def test_effects_and_errors_are_those_of_a_weighted_regression_clustered_by_episode():
    table = shifts_table()
    found = by_pair(ct.estimate(table, by_action=True))
    table["onward"] = table[::-1].groupby("episode")["reward"].cumsum()
    table["weight"] = 1 / np.where(table["mutated"], 1 - table["propensity"], table["propensity"])
    assert list(found.index) == [("day", 1), ("day", 2), ("night", 1), ("night", 2)]
    for state, action in found.index:
        rows = table[(table["state"] == state) & (~table["mutated"] | (table["action"] == action))]
        model = sm.WLS(rows["onward"], sm.add_constant(1.0 * rows["mutated"]), rows["weight"])
        fit = model.fit(cov_type="cluster", cov_kwds={"groups": rows["episode"]})
        assert found["effect"][state, action] == pytest.approx(fit.params.iloc[1])
        assert found["std_error"][state, action] == pytest.approx(fit.bse.iloc[1], rel=0.08)
    assert list(found.query("clear").index) == [("night", 2)]
    assert np.allclose(
        found["q_value"], sm.stats.multipletests(found["p_value"], method="fdr_bh")[1]
    )


@pytest.mark.parametrize("has_coins", [True, False])
def test_intervals_cover_the_gains_of_dynamic_programming(has_coins):
    table = pd.concat(by_action_results(seed, 3000, 0.3, has_coins) for seed in range(10))
    known = table[table["status"] == "ok"]
    assert len(known) > 500 and known["covers"].mean() >= 0.93
    assert table["clear"].sum() > 100 and table["wrong"].sum() <= 0.025 * table["clear"].sum()


def test_a_pair_that_was_hardly_tried_has_no_estimate():
    table = shifts_table()
    table.loc[:8, "state"] = "dawn"
    found = by_pair(ct.estimate(table, by_action=True)).loc["dawn"]
    assert (found["status"] == "poor_overlap").all() and not found["clear"].any()
    assert found[["effect", "ci_low", "q_value"]].isna().all(axis=None)


def test_a_large_log_gives_the_same_effects_part_by_part(tmp_path, monkeypatch):
    shifts_table(3000).to_parquet(tmp_path / "steps.parquet", row_group_size=1000)
    whole = by_pair(ct.estimate(tmp_path / "steps.parquet", by_action=True))
    monkeypatch.setattr(limits, "LARGE_ROWS", 2000)
    monkeypatch.setattr(limits, "ROWS_PER_CHUNK", 1000)
    assert ct.read_log(tmp_path / "steps.parquet").is_large
    in_parts = by_pair(ct.estimate(tmp_path / "steps.parquet", by_action=True))
    assert np.allclose(in_parts[["effect", "std_error"]], whole[["effect", "std_error"]], rtol=0.01)


def test_actions_that_were_picked_by_the_situation_are_refused():
    table = shifts_table()
    table.loc[table["mutated"] & (table["state"] == "day") & (table["action"] == 1), "action"] = 2
    with pytest.raises(ct.InputError, match="not drawn alike"):
        ct.estimate(table, by_action=True)
    with pytest.raises(ct.InputError, match="which actions were taken"):
        ct.estimate(table.drop(columns=["action", "policy_action"]), by_action=True)


@pytest.mark.slow
def test_the_command_line_names_the_better_action(tmp_path):
    shifts_table().to_csv(tmp_path / "steps.csv", index=False)
    names = ["--action-names", "rest,walk,run"]
    assert not cli("convert", "steps.csv", *names, "--out", "log", cwd=tmp_path).returncode
    done = cli("estimate", "log", "--by-action", "--out", "effects.csv", cwd=tmp_path)
    assert "run" in done.stdout
    found = by_pair(ct.Effects.load(tmp_path / "effects.csv"))
    assert found["action_name"]["night", 2] == "run"


def test_the_policys_own_return_is_that_of_a_plain_loop(tmp_path):
    def act(seen):
        return np.where(seen[:, 0] == 4, 2, reorder(seen))

    log = record(Stockroom(1500), act, tmp_path, 28, seed=0, rate=0.2)
    own, truth = own_return(log), mean_return(Stockroom(8192), act, 8192)
    assert abs(log.rows.episode_returns().mean() - truth) > 0.1 * truth
    assert own.return_low < truth < own.return_high
    assert own.mean_return == pytest.approx(truth, rel=0.03)


@pytest.mark.slow
def test_intervals_of_the_own_return_cover_that_of_dynamic_programming(lake):
    env, actions = gym.make(lake.env), lake.table.argmax(axis=1)
    tables = (toy_table(env, actions, 600, np.random.default_rng(seed), 0.1) for seed in range(40))
    found = [own_return(ct.read_log(table)) for table in tables]
    assert sum(own.return_low <= lake.ends[1] <= own.return_high for own in found) >= 35
    assert np.mean([own.mean_return for own in found]) == pytest.approx(lake.ends[1], abs=0.03)


def test_a_log_that_hardly_follows_the_policy_gives_no_own_return(tmp_path):
    own = own_return(log := record(Stockroom(60), reorder, tmp_path, 28, seed=0, rate=0.9))
    assert np.isnan(own.mean_return) and "Too few" in own_return_sentence(log, own)
