import csv
import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import causaltraj as ct
from causaltraj.core import limits
from causaltraj.logs.schema import REQUIRED
from tests.helpers import by_state, one_step_table

CLEAN = """episode,step,state,followed_policy,propensity,reward
0,0,007,true,0.8,0.5
0,1,NA,false,0.8,1.25
1,0,007,false,0.8,-1
1,1,1e3,true,0.8,2
2,0,7,true,0.8,0
"""
HEADER, *LINES = CLEAN.splitlines()


def read_text(tmp_path, text, name="steps.csv", **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return ct.convert(tmp_path / name, **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        "\n".join([HEADER, *(line.replace(",", ".0,", 2) for line in LINES)]),
        " Episode ,STEP,State,Followed Policy,Propensity,Reward\n" + "\n".join(LINES),
        CLEAN.replace("true", "YES").replace("false", "0"),
        CLEAN.replace("\n", "\n\n,,,,,\n"),
        'My "run, of Monday\n\n' + CLEAN,
        "\n".join([HEADER, *reversed(LINES)]),
        CLEAN.replace("\n", ",\n"),
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    steps = read_text(tmp_path, text).steps
    assert list(steps.columns) == list(REQUIRED)
    assert list(steps["episode"]) == [0, 0, 1, 1, 2]
    assert list(steps["state"]) == ["007", "NA", "007", "1e3", "7"]
    assert list(steps["reward"]) == [0.5, 1.25, -1, 2, 0]
    assert list(steps["followed_policy"]) == [True, False, False, True, True]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1.25", ""), "'reward', line 3"),
        (CLEAN.replace("-1", "inf"), "'reward', line 4"),
        ("Title\n" + CLEAN.replace("-1", "n/a"), "'reward', line 5"),
        (CLEAN.replace("1.25", '"1,250"'), "line 3.*thousands"),
        (CLEAN + LINES[0], "'step', line 7.*duplicate"),
        (CLEAN.replace("0,1,NA", "0,2,NA"), "'step', line 3.*missing step"),
        (CLEAN.replace("2,0,7", "2,1,7"), "'step', line 6.*missing step"),
        (CLEAN.replace("0.8,2", "1.8,2"), "'propensity', line 5.*out of range"),
        (CLEAN.replace("0.8,-1", "1,-1"), "'propensity', line 4.*contradicts"),
        (CLEAN.replace("false", "maybe"), "'followed_policy', line 3"),
        (CLEAN.replace("NA", ""), "'state', line 3"),
        (CLEAN.replace("true,0.8", "true,1").replace("false,0.8", "false,0"), "no randomized"),
        (CLEAN.replace("state", "place"), "--column state="),
        (CLEAN.replace("reward", "Step"), "Two columns"),
        (CLEAN + "3,0,a,true,0.8,1,5\n", "well-formed"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("NA", "é").encode("latin-1"), "not UTF-8"),
        (HEADER, "no rows"),
        ("", "empty"),
    ],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(ct.InputError, match=message):
        read_text(tmp_path, text)


def test_size_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 4)
    with pytest.raises(ct.InputError, match="exceed the limit"):
        read_text(tmp_path, CLEAN)


def test_convert_maps_columns_and_builds_propensities(tmp_path, lake_log):
    steps = lake_log.steps
    theirs = steps[["episode", "x", "y", "reward"]].assign(
        t=steps["step"] + 1, Random=~steps["followed_policy"]
    )
    columns = {"step": "t", "state": ["x", "y"], "mutated": "Random"}
    ct.convert(theirs, out=tmp_path, columns=columns, design="state", mutation_rate=0.2)
    converted = ct.read_log(tmp_path).steps
    same = ["episode", "step", "followed_policy", "propensity", "reward"]
    pd.testing.assert_frame_equal(converted[same], steps[same])
    assert set(converted["state"][steps["state"] == "14"]) == {"(2, 3)"}
    with pytest.raises(ct.InputError, match="already holds"):
        ct.convert(steps, out=tmp_path)


def test_sticking_coins_are_refused_with_the_remedy(lake, lake_log):
    flat = lake_log.steps.assign(propensity=0.8)
    with pytest.raises(ct.InputError, match=r"stick per state.*--design state"):
        ct.read_log(flat)
    rebuilt = ct.convert(flat, design="state", mutation_rate=0.2)
    assert rebuilt.steps["propensity"].equals(lake_log.steps["propensity"])
    stepwise = lake.collect(50, 0, design="step").steps
    assert ct.read_log(stepwise).design == "step"
    with pytest.raises(ct.InputError, match="--design step"):
        ct.convert(stepwise, design="state", mutation_rate=0.2)


def test_a_minari_dataset_with_interventions_in_its_infos(tmp_path, lake, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    steps, episodes = lake.collect(15, 0).steps, []
    for number, rows in steps.groupby("episode"):
        infos = {"mutated": np.r_[False, ~rows["followed_policy"]]}
        observations = np.r_[rows["state"].astype(int), 0]
        columns = (
            rows[name].to_numpy() for name in ("action", "reward", "terminated", "truncated")
        )
        buffer = minari.data_collector.EpisodeBuffer
        episodes.append(buffer(number, None, None, observations, *columns, infos))
    with pytest.warns(UserWarning):
        minari.create_dataset_from_buffers("lake-v0", episodes, env=gym.make(lake.env))
    log = ct.convert(tmp_path / "lake-v0", design="state", mutation_rate=0.2)
    pd.testing.assert_frame_equal(log.steps[list(REQUIRED)], steps[list(REQUIRED)])


def random_steps(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 7, 60)
    size, propensity = lengths.sum(), rng.uniform(0.3, 0.9, lengths.sum())
    table = one_step_table(
        rng.integers(6, size=size).astype(str),
        rng.random(size) < propensity,
        rng.normal(size=size),
        propensity,
    )
    episode = np.repeat(np.arange(60), lengths)
    return table.assign(episode=episode, step=table.groupby(episode).cumcount())


def results(source):
    return [by_state(ct.estimate(source, estimator=e, resamples=50)) for e in ("ipw", "markov")] + [
        by_state(ct.rank(source, method=method)) for method in ("auto", "wong2", "random")
    ]


@pytest.mark.parametrize("seed", range(4))
def test_results_do_not_depend_on_order_names_or_format(tmp_path, seed):
    steps, rng = random_steps(seed), np.random.default_rng(seed)
    expected = results(steps)
    names = dict(
        zip(
            "012345",
            rng.permutation(["007", "NA", "1e3", "=x", "é, a", "null"]).tolist(),
            strict=True,
        )
    )
    episodes = rng.permutation(60)[steps["episode"]]
    renamed = steps.assign(state=steps["state"].map(names), episode=[f"run {n}" for n in episodes])
    shuffled = renamed.sample(frac=1, random_state=seed)
    shuffled.to_csv(tmp_path / "t.csv", index=False)
    shuffled.to_parquet(tmp_path / "t.parquet")
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, shuffled.to_dict("records"))))
    for source in (shuffled, *(tmp_path / f"t.{suffix}" for suffix in ("csv", "parquet", "jsonl"))):
        for found, wanted in zip(results(source), expected, strict=True):
            pd.testing.assert_frame_equal(
                found, wanted.rename(index=names).sort_index(), check_exact=True
            )


@pytest.mark.parametrize("scale", [1e-6, 3, 1e8])
def test_scaling_the_rewards_scales_the_effects(scale):
    steps = random_steps(0)
    scaled = results(steps.assign(reward=steps["reward"] * scale))
    for found, wanted in zip(scaled, results(steps), strict=True):
        if "rank" in found:
            assert found["rank"].equals(wanted["rank"])
        else:
            assert np.allclose(
                found.loc[:, "effect":"ci_high"] / scale, wanted.loc[:, "effect":"ci_high"]
            )
            assert np.allclose(found["q_value"], wanted["q_value"])


def test_a_branch_log_survives_as_a_table(branch_log):
    pd.testing.assert_frame_equal(
        by_state(ct.estimate(branch_log.steps)), by_state(ct.estimate(branch_log))
    )


@pytest.mark.parametrize("suffix", ["csv", "parquet", "json"])
def test_results_read_back_unchanged(tmp_path, lake, lake_log, suffix):
    keys = ["=1+1", "'=1", "-1", "+a", "@b", "\tc", " =d", "007", "NA", "a\nb", 'q"', "'", " "]
    odd = one_step_table(keys * 2, [True] * 13 + [False] * 13, np.arange(26) / 7)
    curves = ct.prune(lake_log, lake.env, lake.policy, methods=["auto", "wong2"], eval_episodes=30)
    path = tmp_path / f"result.{suffix}"
    for result in (ct.compare(curves), curves, ct.rank(odd), ct.estimate(odd)):
        result.save(path)
        loaded = type(result).load(path)
        pd.testing.assert_frame_equal(loaded.to_frame(), result.to_frame(), check_exact=True)
        assert loaded.notes == result.notes
    if suffix == "csv":
        with path.open(newline="") as file:
            written = {row["state"] for row in csv.DictReader(file)}
        assert {key for key in written if key.lstrip(" ").startswith(tuple("=+-@\t"))} == {"-1"}
