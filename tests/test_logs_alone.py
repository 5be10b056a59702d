import json

import numpy as np
import pandas as pd
import pytest

import causaltraj as ct
from benchmarks.logs_alone import SmallWorld, region_results, region_table, sampled_results
from causaltraj.effects.action_totals import action_totals
from causaltraj.effects.diagnostics.coin_check import coin_check
from tests.helpers import by_state, cli


@pytest.mark.parametrize("is_greedy", [False, True])
def test_action_probabilities_give_intervals_that_cover(is_greedy):
    table = pd.concat(sampled_results(seed, 3000, 0.2, is_greedy) for seed in range(10))
    known = table[table["status"] == "ok"]
    assert len(known) > 250 and known["covers"].mean() >= 0.93
    assert table["clear"].sum() > 20 and not table["wrong"].any()


def test_an_action_that_was_never_tried_gives_no_estimate(tmp_path):
    world = SmallWorld(0, 0.3)
    world.logger[2] = np.roll([0.5, 0.5, 0], world.greedy[2])  # The policy's own is tried.
    log = ct.convert(world.table(4000, np.random.default_rng(0)), actions=3, out=tmp_path / "log")
    found = by_state(ct.estimate(tmp_path / "log"))
    is_blind = found.index.astype(int) % 6 == 2
    assert set(found["status"][is_blind]) == {"poor_overlap"} and not found["clear"][is_blind].any()
    assert (found["status"][~is_blind] == "ok").mean() > 0.9
    assert "a policy that samples" in ct.report(log, out=tmp_path / "report.md").read_text()


def test_wrong_action_probabilities_are_noticed_or_refused():
    table = SmallWorld(0, 0.3).table(2000, np.random.default_rng(0))
    halved = ct.convert(table.assign(action_probability=table["action_probability"] / 2), actions=3)
    effects = ct.estimate(halved)
    assert "do not match" in str(effects.notes) and not effects.to_frame()["clear"].any()
    for changed, options, words in (
        (table, {}, "--actions K"),
        (table, {"actions": 2}, "more than 2"),
        (table.assign(action_probability=-0.5), {"actions": 3}, "log probability"),
        (table.drop(columns="action"), {"actions": 3}, "column 'action'"),
    ):
        with pytest.raises(ct.InputError, match=words):
            ct.convert(changed, **options)


@pytest.mark.slow
def test_rules_from_a_table_separate_help_from_nothing_from_harm():
    _, right, notes = region_results(0, 1)
    assert right > 0.85 and "action 2 did better" in str(notes) and "Only debug" in str(notes)
    assert "action 1 did" not in str(notes)


@pytest.mark.slow
def test_rules_find_nothing_in_a_null_log():
    runs = [region_results(seed, 0, 400) for seed in range(5)]
    scores = pd.concat(found["effect"] / found["std_error"] for found, _, _ in runs)
    assert scores.std() < 1.3 and sum(found["clear"].any() for found, _, _ in runs) <= 1


@pytest.mark.slow
def test_the_episodes_that_taught_the_rules_count_toward_no_effect(tmp_path):
    region_table(300, 0).to_csv(tmp_path / "steps.csv", index=False)
    flags = "--feature", "x", "--feature", "y", "--abstraction", "rules:3"
    assert cli("convert", tmp_path / "steps.csv", *flags, "--out", tmp_path / "log").returncode == 0
    log = ct.read_log(tmp_path / "log")
    steps = log.steps.query("~learned_from")
    means = steps.assign(rest=steps["reward"][::-1].groupby(steps["episode"]).cumsum())
    means = means.groupby(["state", "followed_policy"])["rest"].mean().unstack()
    assert log.n_episodes == 300 and steps["episode"].nunique() == 180
    assert np.allclose(by_state(ct.estimate(log))["effect"], means[True] - means[False])
    page = ct.report(tmp_path / "log", out=tmp_path / "report.md").read_text()
    assert "learned from 120 of the episodes" in page and "need-map.png" in page


@pytest.mark.parametrize("is_sampled", [False, True])
def test_figures_per_episode_count_only_the_held_out_episodes(is_sampled):
    table = region_table(300, 0).assign(policy_action=0)
    table["reward"] += 3.0 * (table["action"] == 0)  # 2 more than a random action earns
    options = {}
    if is_sampled:
        table["action_probability"] = np.where(table["action"] == 0, 0.8, 0.1)
        options = {"actions": 3}
    log = ct.convert(table, features=["x", "y"], abstraction="rules:3", **options)
    held_out = log.steps.query("~learned_from")
    visits = held_out["state"].value_counts() / held_out["episode"].nunique()
    impacts = by_state(ct.rank(log, method="impact:ipw"))["score"]
    expected = by_state(ct.estimate(log, resamples=20))["effect"] * visits
    assert np.allclose(impacts, expected[impacts.index])
    if not is_sampled:
        (row,) = action_totals(log, 0, 0.95).itertuples()
        assert row.decisions == 10
        assert 18 < row.ci_low < 10 * (2 + held_out["truth"].mean()) < row.ci_high


def test_too_many_actions_are_named_as_the_cause_and_are_not_enough_data():
    effects = ct.estimate(
        ct.convert(SmallWorld(0, 0.3).table(2000, np.random.default_rng(0)), actions=4)
    )
    assert "Only 3 of the 4 actions" in str(effects.notes)
    check = next(check for check in effects.diagnostics if check.name == "Enough data")
    assert not check.passed and check.verdict.startswith("0 of 30 states")


def test_a_reversed_flag_is_named_as_the_cause():
    table = region_table(300, 0).assign(state=0).rename(columns={"mutated": "followed_policy"})
    assert "the other way round" in coin_check(ct.convert(table)).verdict
    assert "the other way round" not in coin_check(ct.convert(table.assign(propensity=0.5))).verdict


def test_rules_need_features_and_a_coin_at_each_step(lake_log):
    with pytest.raises(ct.InputError, match="design step"):
        ct.convert(lake_log, abstraction="rules")
    with pytest.raises(ct.InputError, match="--feature"):
        ct.convert(region_table(30, 0), abstraction="rules")
    with pytest.raises(ct.InputError, match="known before"):
        ct.convert(region_table(30, 0), features=["reward"], abstraction="rules")
    with pytest.raises(ct.InputError, match="no rows"):
        ct.convert(region_table(30, 0)[:0], features=["x"], abstraction="rules")


def buffer():
    """Only the first of three decisions counts, and it is paid at the last."""
    mutated = np.random.default_rng(0).random((200, 3)) < 0.3
    step = np.tile(np.arange(3), (200, 1))
    ends = step == 2
    odd = np.arange(200)[:, None] % 2 == 1
    arrays = {"observations": step, "mutated": mutated, "rewards": 1.0 * ends * ~mutated[:, :1]}
    return arrays | {"terminals": ends & odd, "timeouts": ends & ~odd}


@pytest.mark.parametrize("shape", ["flat", "copies", "batches", "several"])
def test_replay_buffers_and_batches_read_as_episodes(shape, tmp_path):
    arrays = buffer()
    source = tmp_path / "buffer.npz"
    if shape == "flat":
        np.savez(source, **{name: array.ravel() for name, array in arrays.items()})
    elif shape == "copies":
        np.savez(source, **{name: array.reshape(4, -1).T for name, array in arrays.items()})
    elif shape == "batches":
        lines = (
            {name: a[n : n + 2].ravel().tolist() for name, a in arrays.items()}
            for n in range(0, 200, 2)
        )
        (source := tmp_path / "buffer.jsonl").write_text("\n".join(map(json.dumps, lines)))
    else:
        table = pd.DataFrame({name: array.ravel() for name, array in arrays.items()})
        source = [table[:300], table[300:]]
    log = ct.convert(source, design="step", mutation_rate=0.3)
    assert log.n_episodes == 200 and by_state(ct.estimate(log))["effect"]["0"] == 1


def test_a_buffers_unfinished_end_is_named_and_pickles_are_refused(tmp_path):
    table = pd.DataFrame({name: array.ravel() for name, array in buffer().items()})
    with pytest.warns(ct.CausalTrajWarning, match="last 2 rows"):
        assert ct.convert(table[:-1], design="step", mutation_rate=0.3).n_episodes == 199
    np.savez(tmp_path / "objects.npz", reward=np.array([{}, {}]))
    with pytest.raises(ct.InputError, match="not a readable"):
        ct.convert(tmp_path / "objects.npz")


@pytest.mark.parametrize("short", list(buffer()))
def test_a_buffer_with_an_array_a_row_short_is_refused(short, tmp_path):
    arrays = {name: array.ravel() for name, array in buffer().items()}
    np.savez(tmp_path / "buffer.npz", **arrays | {short: arrays[short][:-1]})
    with pytest.raises(ct.InputError, match=f"{short} has 599"):
        ct.convert(tmp_path / "buffer.npz", design="step", mutation_rate=0.3)


def test_settings_saved_beside_a_buffer_do_not_outvote_its_steps(tmp_path):
    arrays = {name: array.ravel() for name, array in buffer().items()}
    settings = {f"setting_{number}": np.zeros(1) for number in range(6)}
    np.savez(tmp_path / "buffer.npz", **settings, **arrays)
    with pytest.warns(ct.CausalTrajWarning, match="Left out.*setting_0"):
        log = ct.convert(tmp_path / "buffer.npz", design="step", mutation_rate=0.3)
    assert log.n_episodes == 200


def test_logs_of_one_system_join_and_others_are_refused(lake, lake_log, tmp_path):
    second = lake.collect(50, seed=1)
    both = ct.convert([lake_log, second], out=tmp_path)
    assert both.n_episodes == 650 and len(both.steps) == len(lake_log.steps) + len(second.steps)
    assert len(
        ct.prune(tmp_path, lake.env, lake.policy, methods=["auto"], eval_episodes=5).to_frame()
    )
    for other, words in (
        (lake.collect(50, seed=0), "same seed"),
        (lake.collect(9, seed=2, design="step"), "design"),
    ):
        with pytest.raises(ct.InputError, match=words):
            ct.read_log([lake_log, other])
