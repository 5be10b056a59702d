import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import causaltraj as ct
from benchmarks.cases import toy_case
from causaltraj.core import limits
from causaltraj.core.reading import counting
from tests.helpers import by_state


@pytest.fixture(scope="module")
def folder(lake, tmp_path_factory):
    return lake.collect(1500, seed=0, design="step", out=tmp_path_factory.mktemp("log")).path


@pytest.fixture(scope="module")
def exact(folder):
    log = ct.read_log(folder)
    effects = {name: by_state(ct.estimate(log, estimator=name)) for name in ("ipw", "aipw")}
    return log, effects, ct.rank(log)


@pytest.fixture(autouse=True)
def small_limits(exact, monkeypatch):
    monkeypatch.setattr(limits, "LARGE_ROWS", 12_000)
    monkeypatch.setattr(limits, "ROWS_PER_CHUNK", 5000)


@pytest.fixture(params=["folder", "parquet", "flags", "frame"])
def source(request, folder, exact, tmp_path):
    if request.param == "folder":
        return folder
    steps = exact[0].steps
    if request.param == "frame":
        return steps.sample(frac=1, random_state=0)
    steps = steps.drop(columns=["episode", "step"] * (request.param == "flags"))
    steps.to_parquet(tmp_path / "steps.parquet", row_group_size=7001)
    return tmp_path / "steps.parquet"


def test_sums_agree_with_the_procedure_for_small_logs(source, exact):
    log = ct.read_log(source)
    ours, theirs = by_state(ct.estimate(log)), exact[1]["ipw"]
    assert log.is_large and log.n_episodes == 1500 and "_tables" not in vars(log)
    same = ["effect", "mean_policy", "n_policy", "n_default", "status"]
    pd.testing.assert_frame_equal(ours[same], theirs[same])
    for name in ("std_error", "ci_low", "ci_high"):
        assert ((ours[name] - theirs[name]).abs() < 0.4 * theirs["std_error"]).all()
    assert (ours["std_error"] / theirs["std_error"]).mean() == pytest.approx(1, abs=0.05)
    assert (ours["clear"] != theirs["clear"]).sum() <= 1
    pd.testing.assert_frame_equal(
        log.steps[["state", "reward"]], exact[0].steps[["state", "reward"]]
    )


def test_aipw_and_the_ranking_agree_too_and_workers_change_nothing(folder, exact):
    ours, theirs = by_state(ct.estimate(folder, estimator="aipw")), exact[1]["aipw"]
    # Two adjustments differ only in the noise that they take out, which is a part of ipw's.
    gaps = (ours["effect"] - theirs["effect"]) / exact[1]["ipw"]["std_error"]
    assert np.sqrt((gaps**2).mean()) < 1
    ranking = ct.rank(folder)
    assert by_state(ranking)["rank"].corr(by_state(exact[2])["rank"]) > 0.9
    with ThreadPoolExecutor(2) as pool:
        pd.testing.assert_frame_equal(
            by_state(ct.estimate(folder, estimator="aipw", executor=pool)), ours
        )
        pd.testing.assert_frame_equal(ct.rank(folder, executor=pool).to_frame(), ranking.to_frame())


@pytest.mark.slow
def test_aipw_from_sums_takes_out_noise(tmp_path):
    # On Taxi most of a return's spread comes from where the episode began.
    log = toy_case("Taxi-v4").collect(1500, seed=0, design="step", out=tmp_path)
    assert ct.read_log(log.path).is_large
    errors = {
        name: ct.estimate(log.path, estimator=name).to_frame()["std_error"].median()
        for name in ("ipw", "aipw")
    }
    assert errors["aipw"] < 0.8 * errors["ipw"]


@pytest.mark.slow
def test_all_else_states_its_sample_or_refuses(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 12_000)
    for result in (ct.estimate(folder, estimator="markov"), ct.rank(folder, method="ochiai")):
        assert "of the log's 1,500 episodes" in str(result.notes)
    assert (
        "The figures are of the whole log" in ct.report(folder, out=tmp_path / "r.md").read_text()
    )
    with pytest.raises(ct.InputError, match="rows in memory"):
        _ = ct.read_log(folder).steps


def test_a_damaged_part_and_a_bad_row_are_found_in_the_pass(folder, exact, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "log")
    parts = sorted((copy / "episodes").iterdir())
    shutil.copy(parts[-2], parts[-1])
    with pytest.raises(ct.InputError, match="damaged"):
        ct.estimate(copy)
    steps = exact[0].steps.copy()
    steps.loc[15_000, "propensity"] = 7
    steps.to_parquet(tmp_path / "steps.parquet")
    with pytest.raises(ct.InputError, match="row 15001"):
        ct.estimate(tmp_path / "steps.parquet")


def test_a_large_file_converts_part_by_part(exact, tmp_path):
    exact[0].steps.to_parquet(tmp_path / "steps.parquet")
    log = ct.convert(tmp_path / "steps.parquet", out=tmp_path / "log")
    assert len(list((tmp_path / "log" / "steps").iterdir())) > 3
    assert np.allclose(by_state(ct.estimate(log))["effect"], exact[1]["ipw"]["effect"])


def drifting(rates, seed=0):
    """Episodes of four steps. The rates hold one after another, whatever the propensity says."""
    rng, row = np.random.default_rng(seed), np.arange(30_000)
    followed = rng.random(len(row)) >= np.repeat(rates, len(row) // len(rates))
    steps = {"episode": row // 4, "step": row % 4, "state": row % 4, "propensity": 0.8}
    return pd.DataFrame({**steps, "followed_policy": followed, "reward": followed + 0.0})


@pytest.mark.parametrize("rates", [[0.2, 0.2, 0.1], [0.2, 0.3, 0.1]])
def test_coins_are_checked_wherever_they_lie(rates):
    with pytest.warns(ct.CausalTrajWarning, match="coins do not match"):
        effects = ct.estimate(drifting(rates), resamples=50)
    assert not effects.to_frame()["clear"].any()


@pytest.mark.slow
def test_diagnostics_count_all_rows():
    steps = drifting([0.2])
    steps.loc[20_000:, "state"] += 4
    coins, data, *_ = ct.estimate(steps, resamples=50).diagnostics
    assert coins.passed and coins.verdict.startswith("30,000 coins")
    assert data.verdict.startswith("8 of 8 states")


def test_a_late_rare_state_is_not_held_to_the_early_returns():
    steps = drifting([0.2])
    rows = [29_995, 29_999]
    steps.loc[rows, ["state", "reward"]] = [9, 50], [9, 0]
    steps.loc[rows, "followed_policy"] = [True, False]
    assert by_state(ct.estimate(steps, resamples=50))["effect"]["9"] == pytest.approx(50)


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.jsonl", "t.json", "t.npz", "copies.npz"])
def test_too_many_rows_are_refused_before_any_is_parsed(tmp_path, monkeypatch, name):
    steps = drifting([0.2])[:40].assign(note='a "{b}"\n}\\')
    path = tmp_path / name
    if name.endswith("npz"):
        shape = (20, 2) if name == "copies.npz" else 40
        np.savez(path, **{n: own.to_numpy().reshape(shape) for n, own in steps.iloc[:, :6].items()})
    elif "csv" in name:
        steps.to_csv(path, index=False)
    else:
        steps.to_json(path, orient="records", lines=name == "t.jsonl")
    monkeypatch.setattr(counting, "BLOCK_CHARACTERS", 7)
    monkeypatch.setattr(limits, "MAX_ROWS", 40)
    assert ct.read_log(path).n_steps == 40
    monkeypatch.setattr(limits, "MAX_ROWS", 39)
    for parser in ("pandas.read_csv", "json.loads", "numpy.lib.format.read_array"):
        monkeypatch.setattr(parser, None)
    with pytest.raises(ct.InputError, match="exceed the limit of 39"):
        ct.read_log(path)


def test_a_parquet_file_out_of_order_is_refused_at_its_first_batch(tmp_path, monkeypatch):
    drifting([0.2]).sample(frac=1, random_state=0).to_parquet(tmp_path / "steps.parquet")
    monkeypatch.setattr(limits, "MAX_ROWS", 20_000)
    hashing = mock.Mock(wraps=pd.util.hash_pandas_object)
    monkeypatch.setattr(pd.util, "hash_pandas_object", hashing)
    with pytest.raises(ct.InputError, match="exceed the limit"):
        ct.read_log(tmp_path / "steps.parquet")
    assert hashing.call_count == 1
