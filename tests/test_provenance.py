import csv
import pickle
import re
import shutil
from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import causaltraj as ct
from benchmarks.cases import balance_pole
from tests.helpers import Counter, one_step_table

prune = partial(ct.prune, eval_episodes=20, progress=False)


def pole_log(seed, **options):
    options = {"abstraction": "bins:6", "episodes": 15, "max_steps": 40} | options
    return ct.collect("CartPole-v1", balance_pole, seed=seed, **options)


def through_a_spreadsheet(path):
    """Cuts long cells, rewrites numbers with 15 digits, and sorts the rows another way."""
    csv.field_size_limit(10**9)

    def saved(cell):
        is_number = re.fullmatch(r"-?\d+\.?\d*(e-?\d+)?", cell)
        return f"{float(cell):.15g}" if is_number else cell[:32767]

    with path.open(newline="") as file:
        header, *rows = csv.reader(file)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *([saved(c) for c in row] for row in rows[::-1])])


@pytest.mark.parametrize("suffix", ["csv", "json", "parquet"])
def test_provenance_is_saved(tmp_path, suffix):
    log = pole_log(0, default_action="repeat")
    ct.rank(log, method="ochiai", seed=np.int64(3)).save(path := tmp_path / f"ranking.{suffix}")
    found = ct.Ranking.load(path).provenance
    assert found == ct.rank(log, method="ochiai", seed=3).provenance
    assert (found.abstraction, found.default_action, found.options["seed"]) == (
        "bins:6",
        "repeat",
        3,
    )
    assert found.fitted_abstraction["bin_edges"] == log.settings["bin_edges"]


@pytest.mark.slow
def test_long_cells_survive_a_spreadsheet(tmp_path):
    env, policy = partial(Counter, gym.spaces.Box(-1, 1, (1,)), 1), lambda _: [1.0]
    log = ct.collect(env, policy, episodes=20)
    curves = prune(log, env, policy, methods=["random"], eval_episodes=4000)
    curves.save(path := tmp_path / "curves.csv")
    assert path.stat().st_size > 3 * 32767
    through_a_spreadsheet(path)
    loaded = ct.Curves.load(path)
    assert np.array_equal(
        *(np.stack(t) for t in (loaded.to_frame()["returns"][::-1], curves.to_frame()["returns"]))
    )
    assert loaded.provenance == curves.provenance == ct.Curves.load(pd.read_csv(path)).provenance

    ranking = ct.rank(pole_log(0, abstraction="bins:2000"), method="frequency")
    ranking.save(path)
    through_a_spreadsheet(path)
    assert ct.Ranking.load(path).provenance == ranking.provenance


@pytest.mark.slow
def test_results_pickle(tmp_path, lake):
    study = ct.run(
        lake.env, lake.policy, out=tmp_path, episodes=200, eval_episodes=20, methods=["auto"]
    )
    others = [ct.estimate(study.log, estimator=e, resamples=20) for e in ("forest", "regression")]
    content = pickle.dumps((study, *others))
    shutil.rmtree(tmp_path / "log")
    copy, forest, _ = pickle.loads(content)
    for name in ("log", "effects", "ranking", "curves", "comparison"):
        pd.testing.assert_frame_equal(
            getattr(copy, name).to_frame(), getattr(study, name).to_frame()
        )
    assert copy.ranking.diagnostics == study.ranking.diagnostics
    assert forest.predict([4]) == others[0].predict([4])


@pytest.mark.slow
def test_report_refuses_another_logs_results_though_the_keys_agree(tmp_path, lake, lake_log):
    other, out = lake.collect(600, 1), tmp_path / "report.md"
    assert set(other.states["state"]) == set(lake_log.states["state"])
    ct.rank(other).save(tmp_path / "ranking.csv")
    for given in (
        {"effects": ct.estimate(other)},
        {"effects": ct.estimate(other).to_frame()},
        {"ranking": tmp_path / "ranking.csv"},
    ):
        with pytest.raises(ct.InputError, match="another log"):
            ct.report(lake_log, out=out, **given)
    bare = {"effects": ct.estimate(lake_log).to_frame(), "ranking": ct.rank(other).to_frame()}
    assert "does not name its log" in ct.report(lake_log, out=out, **bare).read_text()


def test_prune_names_foreign_rankings(lake, lake_log):
    own, foreign = (ct.rank(log) for log in (lake_log, lake.collect(100, 1)))
    for ranking, words in ((foreign, "another log"), (own.to_frame(), "does not name its log")):
        with pytest.warns(ct.CausalTrajWarning, match=words):
            curves = prune(lake_log, lake.env, lake.policy, rankings=[ranking])
        assert words in curves.notes[0]
    assert "ranking" not in str(prune(lake_log, lake.env, lake.policy, rankings=[own]).notes)


def test_a_ranking_under_other_bin_edges_is_refused(tmp_path):
    log, path = pole_log(0), tmp_path / "ranking.csv"
    ct.rank(pole_log(1)).save(path)
    with pytest.raises(ct.InputError, match="other bin edges"):
        prune(log, "CartPole-v1", balance_pole, rankings=[path])
    with pytest.raises(ct.InputError, match="other bin edges"):
        ct.PrunedPolicy(balance_pole, path, states_fraction=0.5, log=log)


def test_a_pruned_policy_from_a_file_keeps_the_default_action(tmp_path, lake):
    ranking, path = ct.rank(lake.collect(50, 0, default_action="repeat")), tmp_path / "ranking.csv"
    make = partial(
        ct.PrunedPolicy, lake.policy, path, states_fraction=0, env=lake.env, abstraction="exact"
    )

    def n_actions(policy):
        return len({policy(0) for _ in range(40)})

    ranking.save(path)
    assert n_actions(make()) == 1
    ranking.to_frame().to_csv(path, index=False)
    with pytest.warns(ct.CausalTrajWarning, match="does not record its default action"):
        assert n_actions(make()) == 4
    assert n_actions(make(default_action="repeat")) == 1


@pytest.mark.parametrize("names", [("{}", "{}"), ("gymnasium:{}", "{}"), ("{}", "gymnasium:{}")])
def test_a_colon_in_an_id_keeps_the_logged_arguments(lake, names):
    logged, given = (name.format(lake.env) for name in names)
    log = ct.collect(logged, lake.policy, episodes=30, env_kwargs={"success_rate": 0.6})
    assert prune(log, given, lake.policy, methods=["random"])
    with pytest.raises(ct.InputError, match="its env is"):
        prune(log, "gymnasium:FrozenLake8x8-v1", lake.policy, methods=["random"])


def test_a_table_and_its_shuffled_copy_are_the_same_log(tmp_path):
    table = one_step_table(list("aabb") * 5, [True, False] * 10, np.arange(20.0))
    effects = ct.estimate(table)
    assert ct.report(table[::-1], effects=effects, out=tmp_path / "report.md").exists()
