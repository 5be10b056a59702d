"""`debug` on a log, held to plain loops over the patched policy."""

import re
import runpy
from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import causaltraj as ct
from benchmarks.cases import toy_case
from benchmarks.log_faults import Heater, frugal, mean_return, mended, record, toy_table
from causaltraj.models.rule_finder import gainful_rules
from causaltraj.states.vocabulary import Vocabulary
from data.stockroom import ACTIONS, FEATURES, Stockroom, reorder
from tests.helpers import cli


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    names = {"feature_names": FEATURES, "action_names": ACTIONS}
    log = record(Stockroom(3000), reorder, folder, 28, seed=0, **names)
    return log, ct.debug(log, progress=False)


def test_the_patch_gains_about_what_it_promises(shop):
    _, faults = shop
    patched = ct.PatchedPolicy(reorder, faults)
    before, after = (mean_return(Stockroom(8192), act, 8192) for act in (reorder, patched))
    assert after > 1.1 * before
    assert faults.return_before == pytest.approx(before, rel=0.03)
    assert faults.return_after - faults.return_before == pytest.approx(after - before, rel=0.4)


def test_rules_and_notes_can_be_read_aloud(shop):
    _, faults = shop
    first = faults.to_frame()["change"][0]
    assert re.search(r"weekday <?= 4 .*“order a", first) and "temperature" not in first
    notes = " ".join(faults.notes)
    for words in ("from the log alone", "Acting alone", "causaltraj evaluate", "episodes of each"):
        assert words in notes


def test_the_export_and_the_saved_file_act_as_the_patched_policy(shop, tmp_path):
    _, faults = shop
    faults.save(tmp_path / "faults.csv")
    faults.export(tmp_path / "patch.py")
    seen = np.float32([(day, stock, 15) for day in range(7) for stock in range(40)])
    actions = ct.PatchedPolicy(reorder, faults)(seen)
    assert (actions != reorder(seen)).any()
    assert (ct.PatchedPolicy(reorder, tmp_path / "faults.csv")(seen) == actions).all()
    patch = runpy.run_path(tmp_path / "patch.py")["patch"]
    assert (patch(reorder)(seen) == actions).all()
    one_by_one = patch(lambda one: int(one[1] < 12))
    assert [one_by_one(one) for one in seen] == actions.tolist()


@pytest.mark.slow
def test_the_report_shows_the_patch_and_both_returns(shop, tmp_path):
    log, faults = shop
    ct.report(log, out=tmp_path / "report.md", progress=False)
    text = (tmp_path / "report.md").read_text("utf-8")
    assert "order a pallet" in text and "causaltraj debug LOG" in text
    assert f"{faults.return_before:.0f}" in text and "alone" in text


@pytest.mark.slow
def test_a_box_action_is_shifted_where_it_falls_short():
    found = mended(partial(Heater, 4096), frugal, 28, seed=0, episodes=8192)
    assert "add" in found["first"] and "observation[2] <=" in found["first"]
    assert found["gain"] > 4 and found["promise"] == pytest.approx(found["gain"], rel=0.4)


def test_too_few_random_box_actions_are_said_to_support_nothing(tmp_path):
    faults = ct.debug(record(Heater(64), frugal, tmp_path, 28, seed=0, rate=0.02), progress=False)
    assert "cannot support a patch" in " ".join(faults.notes) and faults.missable == np.inf


def road_table(episodes, seed, gain, crashes=0.0):
    """One decision each. In the fog, action 1 gains on average, and may crash."""
    rng = np.random.default_rng(seed)
    state = rng.choice(["0", "1", "2", "3", "4", "5"], episodes)
    mutated = rng.random(episodes) < 0.5
    action = mutated * rng.integers(3, size=episodes)
    is_bold = (state == "1") & (action == 1)
    failed = rng.random(episodes) < 0.01 + crashes * is_bold
    columns = {"episode": range(episodes), "step": 0, "state": state, "mutated": mutated}
    columns |= {"propensity": 0.5, "action": action, "policy_action": 0, "failed": failed}
    return pd.DataFrame(columns | {"reward": gain * is_bold + rng.normal(0, 1, episodes)})


def test_a_patch_that_fails_more_is_a_trade_off():
    safe, risky = (ct.debug(road_table(8000, 0, 2, own), progress=False) for own in (0, 0.3))
    assert [ct.PatchedPolicy(lambda _: 0, own)(1) for own in (safe, risky)] == [1, 0]
    assert ct.PatchedPolicy(lambda _: 0, risky, trade_offs=True)(1) == 1
    row = risky.to_frame().set_index("state").loc["1"]
    assert row["stage"] == "trade-off" and row["failed_change"] == pytest.approx(0.3 / 6, abs=0.02)
    row = safe.to_frame().iloc[0]
    assert row["ci_low"] < 2 / 6 < row["ci_high"] and row["ci_low"] > 0


def test_a_rise_in_failures_that_is_not_ruled_out_holds_a_patch_back():
    table = road_table(3000, 0, 5).query("state == '1'")
    coins = np.random.default_rng(1).random((20, len(table))) < 0.5
    # The rise has a standard error of 9 points, so one log in seven clears it by luck.
    runs = [ct.debug(table.assign(failed=failed), progress=False) for failed in coins]
    held = [own for own in runs if own.to_frame()["stage"][0] == "uncleared"]
    assert len(held) >= 12 and "does not rule out" in " ".join(held[0].notes)


def test_a_patch_that_acts_step_after_step_is_bounded_and_assures_nothing():
    """Action 1 gains 1, and raises the heat. The log hardly shows a heat above 4."""
    rng = np.random.default_rng(0)
    mutated = rng.random((3000, 12)) < 0.2
    action = mutated * rng.integers(2, size=mutated.shape)
    heat = action.cumsum(axis=1) - action
    columns = {"heat": heat, "mutated": mutated, "action": action}
    table = pd.DataFrame({name: own.ravel() for name, own in columns.items()})
    table = table.assign(episode=table.index // 12, step=table.index % 12, propensity=0.8)
    table = table.assign(state=0, policy_action=0, reward=rng.normal(table["action"], 0.2))
    faults = ct.debug(ct.convert(table, features=["heat"]), progress=False)
    (row,) = faults.confirmed_rows.itertuples()
    assert re.fullmatch("heat <= [123]", row.state) and row.ci_low <= 0 < row.gain
    assert "many steps in a row" in " ".join(faults.notes)


def test_endings_are_told_apart_at_the_last_step_too():
    table = road_table(8000, 0, 2, crashes=0.3).rename(columns={"failed": "terminated"})
    table["reward"] -= 3 * table["terminated"]
    assert ct.debug(table).to_frame()["stage"][0] == "trade-off"
    with pytest.raises(ct.InputError, match="Every episode"):
        ct.debug(table.assign(terminated=False), failures=["truncated"])


def both_patched(table, folder, policy=lambda _: 0, **given):
    faults = ct.debug(table, progress=False)
    faults.export(folder / "patch.py")
    patch = runpy.run_path(folder / "patch.py")["patch"]
    return ct.PatchedPolicy(policy, faults, **given), patch(policy, **given)


@pytest.mark.parametrize(
    ("key", "alike", "other", "unlike"),
    [
        ("{}", [1, 1.0, np.int8(1), "1"], 2, (1, 1)),
        ("({}, 0.1)", [(1, 0.1), np.float32([1, 0.1])], (0.1, 1), {"x": 1, "y": 0.1}),
        ("room {}", ["room 1"], "room 2", 1),
    ],
)
def test_a_tables_states_are_read_alike_or_refused(key, alike, other, unlike, tmp_path):
    table = road_table(2000, 0, 3)
    table["state"] = table["state"].map(key.format)
    for act in both_patched(table, tmp_path):
        assert [act(seen) for seen in (*alike, other)] == [1] * len(alike) + [0]
        with pytest.raises(ValueError, match="abstraction="):
            act(unlike)
    for act in both_patched(table, tmp_path, abstraction=lambda seen: seen["at"]):
        assert [act({"at": alike[0]}), act({"at": other})] == [1, 0]
    for act in both_patched(table, tmp_path, policy=lambda _: "wait"):
        with pytest.raises(ValueError, match="wait"):
            act(alike[0])


def test_a_tables_features_are_read_alike_or_refused(tmp_path):
    table = road_table(4000, 0, 3)
    log = ct.convert(table.assign(z=0.0, road=table["state"].astype(int)), features=["z", "road"])
    for act in both_patched(log, tmp_path):
        assert [act(seen) for seen in ([0, 1], {"road": 1, "z": 0}, np.array([1, 0]))] == [1, 1, 0]
        with pytest.raises(ValueError, match="features="):
            act([0, 1, 1])
    for act in both_patched(log, tmp_path, features=lambda seen: [0, seen]):
        assert [act(1), act(2)] == [1, 0]
    with pytest.raises(ct.InputError, match="would go to the feature z"):
        ct.convert(log, feature_names=["road", "z"])


def test_an_action_that_only_insures_against_random_ones_is_no_fault():
    """Action 1 at the start costs 0.3, and saves 3 if the second step goes wrong."""
    rng = np.random.default_rng(0)
    mutated = rng.random((20_000, 2)) < 0.5
    insures, slips = (action := mutated * rng.integers(2, size=mutated.shape)).T
    reward = np.column_stack([-0.3 * insures, -3 * slips * (1 - insures)])
    state = np.column_stack([0 * insures, 1 + insures])
    columns = {"state": state, "mutated": mutated, "action": action, "reward": reward}
    table = pd.DataFrame({name: own.ravel() for name, own in columns.items()})
    table = table.assign(episode=table.index // 2, step=table.index % 2, propensity=0.5)
    found = ct.estimate(table.assign(policy_action=0), by_action=True).to_frame()
    assert found.query("state == '0'")["effect"].item() == pytest.approx(0.45, abs=0.1)
    assert not ct.debug(table.assign(policy_action=0)).to_frame()["confirmed"].any()


def test_a_place_that_only_random_actions_lead_to_is_worth_nothing():
    """A random action 1 leads to state 1 for a step. There the policy's action loses 1."""
    rng = np.random.default_rng(0)
    mutated = rng.random((2000, 60)) < 0.2
    action = mutated * rng.integers(2, size=mutated.shape)
    state = np.pad(action[:, :-1], ((0, 0), (1, 0)))
    reward = state * (3.0 * action - 1) - 2 * (1 - state) * action
    columns = {"state": state, "mutated": mutated, "action": action, "reward": reward}
    table = pd.DataFrame({name: own.ravel() for name, own in columns.items()})
    table = table.assign(episode=table.index // 60, step=table.index % 60, propensity=0.8)
    found = ct.debug(table.assign(policy_action=0), progress=False).to_frame()
    assert list(found["state"]) == ["1"] and found["gain"][0] == 0 and not found["confirmed"][0]


@pytest.mark.slow
def test_leads_that_are_luck_are_not_confirmed():
    def table(seed):  # Among many states, some look good by chance.
        states = np.random.default_rng([1, seed]).integers(100, size=20_000)
        return road_table(20_000, seed, 0).assign(state=states)

    found = [ct.debug(table(seed), progress=False).to_frame() for seed in range(40)]
    assert sum(len(own) for own in found) >= 15
    assert sum(own["confirmed"].any() for own in found) <= 3


def test_the_gain_that_could_be_missed_halves_with_four_times_the_episodes():
    small, large = (ct.debug(road_table(n, 0, 0), progress=False) for n in (2000, 8000))
    assert large.missable == pytest.approx(small.missable / 2, rel=0.2)
    assert "About 6,000 more episodes would halve that" in " ".join(small.notes)
    planted = (road_table(2000, seed, 6 * 2 * small.missable) for seed in range(10))
    assert sum(ct.debug(t, progress=False).to_frame()["confirmed"].any() for t in planted) >= 8


@pytest.mark.slow
@pytest.mark.parametrize("is_stuck", [False, True])
def test_a_wrong_action_on_the_lake_is_mended(lake, is_stuck):
    actions = lake.table.argmax(axis=1).copy()
    actions[4] = 2
    table = toy_table(gym.make(lake.env), actions, 60_000, np.random.default_rng(0), 0.2, is_stuck)
    patched = ct.PatchedPolicy(actions.__getitem__, ct.debug(table, progress=False))
    mended = np.eye(4)[[patched(state) for state in range(16)]]
    assert patched(4) == 0 and lake.task.value(mended) > 0.9 * lake.ends[1]


def test_a_loop_that_random_actions_hide_is_mended():
    taxi = toy_case("Taxi-v4")
    actions = taxi.table.argmax(axis=1).copy()
    actions[256] = 0
    table = toy_table(gym.make(taxi.env), actions, 4000, np.random.default_rng(0), 0.1)
    patched = ct.PatchedPolicy(actions.__getitem__, ct.debug(table, progress=False))
    assert taxi.task.value(np.eye(6)[[patched(state) for state in range(500)]]) > 7


def test_wrong_input_is_refused_with_its_cause(tmp_path):
    table = road_table(2000, 0, 0)
    with pytest.raises(ct.InputError, match="60 episodes or more"):
        ct.debug(table[:40])
    with pytest.raises(ct.InputError, match="budget"):
        ct.debug(table, budget=1000)
    with pytest.raises(ct.InputError, match="give the policy too"):
        ct.debug("CartPole-v1")
    with pytest.raises(ct.InputError, match="propensit"):
        ct.debug(table.assign(propensity=0.8))


@pytest.mark.slow
def test_the_command_line_debugs_a_table(tmp_path):
    road_table(4000, 0, 2).to_csv(tmp_path / "steps.csv", index=False)
    done = cli("debug", "steps.csv", "--out", "faults.csv", "--export", "patch.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert runpy.run_path(tmp_path / "patch.py")["patch"](lambda _: 0)(1) == 1
    assert ct.Faults.load(tmp_path / "faults.csv").to_frame()["confirmed"].sum() == 1


def test_a_rule_has_whole_and_round_bounds_and_one_condition_a_feature():
    rng = np.random.default_rng(0)
    hour, price, idle = rng.integers(24, size=8000), *rng.uniform(0, 100, (2, 8000))
    values = np.column_stack([hour, price, idle])
    gains = np.where((hour >= 7) & (hour <= 9) & (price > 40.137), 1.0, -1.0)
    (rule,) = gainful_rules(values, gains, 3, [(1, 0)])
    words = Vocabulary.of(["hour", "price", "idle"], values).words(rule)
    assert words == "7 <= hour <= 9 and price > 40"
