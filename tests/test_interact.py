from functools import partial

import numpy as np
import pandas as pd
import pytest

import causaltraj as ct
from benchmarks.interactions import scored_pairs
from benchmarks.worlds import (
    PAYOFFS,
    TRUE_EDGES,
    Planted,
    planted_log,
    true_interactions,
    true_shapley,
)
from tests.helpers import Chain, cli, zero

KINDS = {
    "either": "substitutes",
    "both": "complements",
    "xor": "substitutes",
    "gated": "complements",
}


def act(observation):
    return 1


act.pure = True


def collected(world, episodes=600):
    env = partial(Planted, world)
    return env, ct.collect(env, act, episodes=episodes, default_action=0, mutation_rate=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("world", PAYOFFS)
def test_estimates_match_enumeration_and_intervals_cover(world):
    table = pd.concat(scored_pairs(world, 1000, seed) for seed in range(30))
    errors = (table["interaction"] - table["truth"]).groupby(table["is_real"]).agg(["mean", "sem"])
    assert (errors["mean"].abs() < 3.5 * errors["sem"]).all()
    assert 0.93 <= table["covers"].mean() < 0.995
    assert (table["kind"][table["is_real"]] == KINDS.get(world)).all()


@pytest.mark.slow
def test_additive_worlds_seldom_show_a_discovery():
    """The states are chosen too. On the same episodes, that would find pairs in most logs."""
    logs = (planted_log("additive", 400, seed, rate=0.5, n_states=60) for seed in range(60))
    assert sum((ct.interact(log, top=4).to_frame()["kind"] != "").any() for log in logs) <= 6


def test_states_with_no_effect_of_their_own_are_found():
    log = planted_log("xor", 1500, 0, rate=0.5, n_states=80)
    assert (
        not ct.estimate(log, resamples=50).to_frame().set_index("state")["clear"][["0", "1"]].any()
    )
    first = ct.interact(log, top=6).to_frame().iloc[0]
    assert {first["state"], first["other"]} == {"0", "1"} and first["kind"] == "substitutes"


def test_propensities_may_vary():
    rng, n = np.random.default_rng(0), 6000
    early = np.arange(n) < n / 2
    propensity = np.repeat(np.where(early, 0.3, 0.9), 2)
    followed = rng.random(2 * n) < propensity
    # Late episodes follow more often and pay more, which a count of the cells takes for an effect.
    reward = np.tile([0, 1], n) * np.repeat(3.0 * ~early + rng.normal(size=n), 2)
    episode, step = np.divmod(np.arange(2 * n), 2)
    table = pd.DataFrame({"episode": episode, "step": step, "state": step, "reward": reward})
    row = (
        ct.interact(table.assign(followed_policy=followed, propensity=propensity))
        .to_frame()
        .iloc[0]
    )
    assert row["ci_low"] < 0 < row["ci_high"] and abs(row["mean_neither"] - 1.5) < 0.5


def test_logs_without_one_coin_a_state_are_refused(lake, branch_log):
    for log in (lake.collect(30, 0, design="step"), branch_log):
        with pytest.raises(ct.InputError, match="--design state"):
            ct.interact(log)
    once = ct.collect(partial(Planted, "both"), act, episodes=50, design="step", mutation_rate=0.5)
    assert "mean the same" in ct.interact(once).notes[0]


@pytest.mark.parametrize("world", ["either", "gated"])
def test_fresh_episodes_confirm_pairs_and_give_shapley_values(world):
    env, log = collected(world)
    found = ct.interact(log, env, act, eval_episodes=300)
    table, shapley = found.to_frame(), found.shapley.set_index("state").sort_index()
    assert list(table["confirmed"]) == [True] + [False] * (len(table) - 1)
    assert table["fresh_interaction"][0] == pytest.approx(true_interactions(world)[frozenset("01")])
    reach = 1.5 * (shapley["ci_high"] - shapley["shapley"]).fillna(0) + 1e-9
    assert (np.abs(shapley["shapley"] - true_shapley(world)) <= reach).all()
    assert shapley["shapley"].sum() == pytest.approx(true_shapley(world).sum())


@pytest.mark.slow
def test_shapley_is_a_ranking_where_there_is_a_system(tmp_path):
    env, log = collected("either")
    options = {"default_action": 0, "episodes": 200, "eval_episodes": 20, "debug_budget": 0}
    study = ct.run(env, act, out=tmp_path, methods=["shapley"], **options)
    assert study.ranking.method == "shapley" and set(study.ranking.states[:3]) == set("012")
    assert ct.prune(log, env, act, methods=["shapley"], eval_episodes=20).summary()["area"][0] > 0.7
    with pytest.raises(ct.InputError, match="need the environment"):
        ct.rank(log, method="shapley")


@pytest.mark.parametrize("method", ["pc", "fci", "ges"])
def test_the_graph_shows_through_which_state_a_decision_acts(method):
    found = ct.interact(planted_log("gated", 2000, 0), graph=method)
    stable = found.graph.query("stability > 0.7")
    edges = set(map(frozenset, stable[["source", "target"]].values))
    assert {frozenset(("coin:0", "visit:1")), frozenset(("coin:2", "outcome"))} <= edges
    assert len(edges - set(map(frozenset, TRUE_EDGES["gated"]))) <= 1
    if method != "ges":
        assert not (
            stable["target"].str.startswith("coin") & stable["edge"].str.endswith(">")
        ).any()
    assert found.plot()._repr_png_().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("episodes", [5, 600])
def test_results_read_back_and_reach_the_report(tmp_path, episodes):
    env, log = collected("gated", episodes)
    found = ct.interact(log, env, act, graph="pc", eval_episodes=20)
    for suffix in ("csv", "parquet", "json"):
        found.save(path := tmp_path / f"pairs.{suffix}")
        loaded = ct.Interactions.load(path)
        pd.testing.assert_frame_equal(loaded.to_frame(), found.to_frame())
        assert loaded.graph.equals(found.graph) and loaded.shapley.equals(found.shapley)
    page = ct.report(log, interactions=path, out=tmp_path / "report.md").read_text()
    for words in ("help each other", "New episodes confirm it", "acts through reaching"):
        assert (words in page) == (episodes > 5)


@pytest.mark.slow
def test_the_command_prints_sentences_and_draws(tmp_path):
    planted_log("either", 600, 0).steps.to_csv(tmp_path / "t.csv")
    done = cli("interact", "t.csv", "--graph", "pc", "--figure", "g.png", cwd=tmp_path)
    assert "either will do" in done.stdout and (tmp_path / "g.png").stat().st_size > 1000


def test_noise_alone_is_seldom_confirmed():
    """The pairs are additive, but each way of playing an episode has noise of its own."""

    def pay(env, step, action):
        env.code = action + (2 * env.code if step else 1)
        noise = np.random.default_rng([env.np_random_seed, env.code]).normal()
        return (action == 0) + noise * (step == 2)

    system = partial(Chain, 3, pay), zero
    log = ct.collect(*system, episodes=200, mutation_rate=0.5)
    found = pd.concat(
        ct.interact(log, *system, eval_episodes=20, seed=seed, progress=False).to_frame()
        for seed in range(8)
    )
    assert len(found) == 24 and (found["fresh_interaction"] != 0).all()
    assert found["confirmed"].sum() <= 2


def test_fci_can_show_a_hidden_common_cause_of_a_visit_and_the_outcome():
    from causaltraj.effects.interactions.graphs import ARROW, TAIL, search

    rng = np.random.default_rng(0)
    first, second, hidden, *noise = rng.normal(0, 1, (5, 4000))
    data = np.column_stack([first, second, first + hidden + noise[0], second + hidden + noise[1]])
    ends = search(data, ["coin:a", "coin:b", "visit:c", "outcome"], "fci")
    assert ends[2, 3] == ends[3, 2] == ARROW and (ends[0, 2], ends[2, 0]) == (TAIL, ARROW)
