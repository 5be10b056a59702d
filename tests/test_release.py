"""What the releases b2ae8ab, bc27a6e and fd7b67c stored opens whole."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import causaltraj as ct
from tests.helpers import ROOT

STORED = ROOT / "tests" / "fixtures" / "release-0.1"
SECOND = STORED.parent / "release-bc27a6e"
FORMAT_3 = STORED.parent / "format-3"
THIRD = STORED.parent / "release-fd7b67c"
LAKE = "FrozenLake-v1", f"{STORED / 'lake.py'}:act"
POLE = "CartPole-v1", f"{STORED / 'pole.py'}:act"
BINS = {"design": "step", "abstraction": "bins:3", "max_steps": 25, "default_action": "repeat"}
LOGS = {"state": (LAKE, {}), "step": (POLE, BINS), "branch": (LAKE, {"design": "branch"})}
RESULTS = {
    "effects": ct.Effects,
    "ranking": ct.Ranking,
    "curves": ct.Curves,
    "comparison": ct.Comparison,
}


@pytest.mark.parametrize("name", [*LOGS, "recorded", "converted"])
def test_logs_open_whole(name):
    log = ct.read_log(STORED / name)
    for table in ("steps", "episodes", "states"):
        pd.testing.assert_frame_equal(getattr(log, table), pd.read_parquet(STORED / name / table))
    assert log.settings == json.loads((STORED / name / "manifest.json").read_text())["settings"]
    assert ct.estimate(log, resamples=20).to_frame()["effect"].notna().any()


@pytest.mark.parametrize("name", LOGS)
def test_logs_of_format_1_pass_the_replay_check_and_are_not_extended(tmp_path, name):
    (system, options), folder = LOGS[name], shutil.copytree(STORED / name, tmp_path / name)
    with pytest.raises(ct.InputError, match="format 1, which can be read but not extended"):
        ct.collect(*system, episodes=100, out=folder, **options)
    assert len(ct.prune(folder, *system, methods=["frequency"], eval_episodes=2).to_frame()) > 2
    with pytest.raises(ct.InputError, match="policy differs"):
        ct.prune(folder, system[0], lambda _: 1, methods=["frequency"], eval_episodes=2)


@pytest.mark.parametrize("name", RESULTS)
def test_results_open_whole(tmp_path, name):
    stored = pd.read_parquet(STORED / "results" / f"{name}.parquet")
    for path in (STORED / "study" / f"{name}.csv", *(STORED / "results").glob(f"{name}.*")):
        result = RESULTS[name].load(path)
        pd.testing.assert_frame_equal(result.to_frame(), stored.drop(columns=["notes", "options"]))
        assert "\t".join(result.notes) == stored["notes"][0]
        result.save(tmp_path / "again.csv")
        assert set(stored) <= set(pd.read_csv(tmp_path / "again.csv"))


def test_results_keep_their_columns_and_are_measured_on_the_same_episodes():
    log = ct.read_log(STORED / "state")
    curves = ct.prune(log, *LAKE, methods=["frequency", "ochiai"], eval_episodes=20)
    stored = ct.Curves.load(STORED / "study" / "curves.csv").to_frame().drop(columns="example")
    same = stored.columns.drop(["ci_low", "ci_high"])
    pd.testing.assert_frame_equal(curves.to_frame()[same], stored[same])
    for name, result in zip(
        RESULTS, (ct.estimate(log), ct.rank(log), curves, ct.compare(curves)), strict=True
    ):
        columns = RESULTS[name].load(STORED / "study" / f"{name}.csv").to_frame().columns
        assert list(result.to_frame().columns[: len(columns)]) == list(columns)


def test_stored_results_make_a_report(tmp_path):
    files = {name: STORED / "study" / f"{name}.csv" for name in ("effects", "ranking", "curves")}
    page = ct.report(STORED / "state", out=tmp_path / "report.md", **files).read_text()
    assert "ochiai" in page


def test_a_study_folder_without_a_record_is_left_alone(tmp_path):
    folder = shutil.copytree(STORED / "study", tmp_path / "study")
    with pytest.raises(ct.InputError, match="name another folder"):
        ct.run(*LAKE, episodes=45, out=folder)
    assert (folder / "report.md").read_bytes() == (STORED / "study" / "report.md").read_bytes()


def test_a_pruned_policy_acts_as_it_did():
    pruned = ct.PrunedPolicy.load(STORED / "pruned.json", POLE[1], seed=5)
    actions = [pruned(np.array(seen)) for seen in ct.read_log(STORED / "step").states["features"]]
    assert actions == json.loads((STORED / "pruned-actions.json").read_text())


def test_stored_rules_gates_and_faults_act_as_they_did():
    folder = STORED.parent / "results-2"
    log, stored = ct.read_log(folder / "rules"), json.loads((folder / "scores.json").read_text())
    assert ct.prune(log, *POLE, methods=["random"], eval_episodes=2)  # It replays the rules.
    scores = ct.Gate.load(folder / "gate.parquet").score(np.array(stored["points"]), policy=POLE[1])
    assert scores == pytest.approx(stored["scores"], abs=1e-3)
    assert ct.PatchedPolicy(lambda _: 1, folder / "faults.csv")(14) == 2
    for kind, name in (
        (ct.Explanation, "explanation"),
        (ct.Interactions, "interactions"),
        (ct.Comparison, "changes"),
    ):
        assert len(kind.load(folder / f"{name}.csv").to_frame()) == len(
            pd.read_csv(folder / f"{name}.csv")
        )


def test_a_row_of_totals_is_refused():
    folder = STORED.parent / "results-2"
    tables = {
        ct.Gate: pd.read_parquet(folder / "gate.parquet"),
        ct.Comparison: pd.read_csv(folder / "changes.csv"),
    }
    for kind, table in tables.items():
        table.iloc[-1, 0] = "Total"
        with pytest.raises(ct.InputError, match="'Total'"):
            kind.load(table)


def test_a_log_with_rules_opens_whole_and_resumes_to_the_same_rows(tmp_path):
    folder = shutil.copytree(SECOND / "rules", tmp_path / "log")
    before = ct.read_log(folder)
    for table in ("steps", "episodes", "states"):
        pd.testing.assert_frame_equal(getattr(before, table), pd.read_parquet(folder / table))
    log = ct.collect(*POLE, episodes=15, out=folder, abstraction="rules:4", max_steps=25)
    added = pd.read_parquet(SECOND / "rules-resumed.parquet")
    pd.testing.assert_frame_equal(log.steps, pd.concat([before.steps, added], ignore_index=True))
    assert log.settings == json.loads((SECOND / "rules/manifest.json").read_text())["settings"]


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (ct.Gate, "network-gate.csv"),
        (ct.Faults, "rule-faults.csv"),
        (ct.Faults, "state-faults.csv"),
        (ct.Explanation, "explanation.csv"),
        (ct.Interactions, "interactions.csv"),
    ],
)
def test_results_of_the_second_release_open_whole(tmp_path, kind, name):
    stored = pd.read_csv(SECOND / name)
    result = kind.load(SECOND / name)
    numbers = stored.select_dtypes("number").dropna(axis=1, how="all")
    assert np.allclose(result.to_frame()[numbers.columns].astype(float), numbers, equal_nan=True)
    assert "\t".join(result.notes) == stored["notes"].astype(str).fillna("")[0]
    assert result.plot()._repr_png_().startswith(b"\x89PNG")
    result.save(tmp_path / name)
    assert set(stored) <= set(pd.read_csv(tmp_path / name))
    pd.testing.assert_frame_equal(kind.load(tmp_path / name).to_frame(), result.to_frame())


def test_stored_results_keep_their_attributes(tmp_path):
    faults = ct.Faults.load(SECOND / "state-faults.csv")
    assert (faults.return_before, faults.return_after, faults.missable) == (0, 1, 0)
    explanation = ct.Explanation.load(SECOND / "explanation.csv")
    stored = json.loads(pd.read_csv(SECOND / "explanation.csv")["episode"][0])
    assert (explanation.episode_seed, explanation.lost_step) == (0, stored["lost_step"])
    explanation.save(tmp_path / "page.html")
    pairs = ct.Interactions.load(SECOND / "interactions.csv")
    stored = json.loads(pd.read_csv(SECOND / "interactions.csv")["further"][0])
    assert pairs.shapley.to_dict("records") == stored["shapley"]
    assert pairs.graph.to_dict("records") == stored["graph"]


POINTS = np.random.default_rng(0).normal(0, 0.1, (200, 4)).round(4).astype(np.float32)
CELLS = list(range(16)) * 5
STORED_POLICIES = {
    "pruned.json": (lambda file: ct.PrunedPolicy.load(file, POLE[1], seed=5), POINTS),
    "network-gate.csv": (lambda file: ct.RegularizedPolicy(POLE[1], file, seed=5), POINTS),
    "table-gate.json": (
        lambda file: ct.RegularizedPolicy(LAKE[1], file, steps_fraction=0.5, seed=5),
        CELLS,
    ),
    "rule-faults.csv": (lambda file: ct.PatchedPolicy(f"{SECOND}/leaning.py:act", file), POINTS),
    "state-faults.csv": (lambda file: ct.PatchedPolicy(f"{SECOND}/stuck.py:act", file), CELLS),
}


@pytest.mark.parametrize("name", STORED_POLICIES)
def test_policies_from_stored_files_act_as_they_did(name):
    build, observations = STORED_POLICIES[name]
    policy = build(SECOND / name)
    acted = [[policy(observation), policy.followed] for observation in observations]
    assert acted == json.loads((SECOND / "actions.json").read_text())[name]


@pytest.mark.parametrize("name", ["rules", "learned", "sampled"])
def test_logs_of_format_3_open_whole(name):
    log = ct.read_log(FORMAT_3 / name)
    assert json.loads((FORMAT_3 / name / "manifest.json").read_text())["format_version"] == 3
    for table in ("steps", "episodes", "states"):
        pd.testing.assert_frame_equal(getattr(log, table), pd.read_parquet(FORMAT_3 / name / table))
    assert len(ct.estimate(log, resamples=20).to_frame()) == log.n_states


def test_a_log_of_format_3_resumes_to_the_same_rows(tmp_path):
    folder = shutil.copytree(FORMAT_3 / "rules", tmp_path / "log")
    log = ct.collect(*POLE, episodes=15, out=folder, abstraction="rules:4", max_steps=25)
    added = log.steps.query("episode >= 12").reset_index(drop=True)
    pd.testing.assert_frame_equal(added, pd.read_parquet(FORMAT_3 / "rules-resumed.parquet"))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (ct.Evaluation, "evaluation.csv"),
        (ct.Faults, "faults.csv"),
        (ct.Program, "program.csv"),
        (ct.Explanation, "explanation.csv"),
    ],
)
def test_results_beside_format_3_open_whole(kind, name):
    stored = pd.read_csv(FORMAT_3 / name)
    result = kind.load(FORMAT_3 / name)
    numbers = stored.select_dtypes("number").dropna(axis=1, how="all")
    assert np.allclose(result.to_frame()[numbers.columns].astype(float), numbers, equal_nan=True)
    assert "\t".join(result.notes) == stored["notes"][0]
    assert result.plot()._repr_png_().startswith(b"\x89PNG")


def test_edits_programs_and_gates_beside_format_3_act_as_they_did():
    stored = json.loads((FORMAT_3 / "actions.json").read_text())
    points = np.array(stored.pop("points"), np.float32)
    gate = FORMAT_3 / "gate.parquet"
    policies = {
        "gate.parquet": ct.RegularizedPolicy(POLE[1], gate, steps_fraction=0.5, seed=5),
        "faults.csv": ct.PatchedPolicy(f"{SECOND}/leaning.py:act", FORMAT_3 / "faults.csv"),
        "program.csv": ct.Program.load(FORMAT_3 / "program.csv"),
    }
    assert {name: list(map(policy, points)) for name, policy in policies.items()} == stored


@pytest.mark.parametrize(
    ("kind", "name", "read"),
    [
        (ct.Evaluation, "evaluation.csv", pd.read_csv),
        (ct.Evaluation, "verdict.json", pd.read_json),
        (ct.Faults, "faults.parquet", pd.read_parquet),
        (ct.Program, "program.csv", pd.read_csv),
    ],
)
def test_results_of_the_third_release_open_whole(kind, name, read):
    stored = read(THIRD / name)
    result = kind.load(THIRD / name)
    numbers = stored.select_dtypes("number").dropna(axis=1, how="all").astype(float)
    assert np.allclose(result.to_frame()[numbers.columns].astype(float), numbers, equal_nan=True)
    assert "\t".join(result.notes) == stored["notes"][0]
    assert result.notes[0].split()[0] in str(result)
    if kind is ct.Evaluation:
        details = json.loads(stored["details"][0])
        assert result.failed_seeds == details["failed_seeds"] and result.failed_seeds
        assert result.verdict == details["verdict"]


def test_the_third_releases_log_resumes_and_its_policies_act_as_they_did(tmp_path):
    folder = shutil.copytree(THIRD / "log", tmp_path / "log")
    log = ct.collect(*POLE, episodes=10, abstraction="bins:3", max_steps=25, out=folder)
    before = pd.read_parquet(THIRD / "log" / "steps")
    pd.testing.assert_frame_equal(log.steps.query("episode < 8"), before)
    stored = json.loads((THIRD / "actions.json").read_text())
    points = np.array(stored.pop("points"), np.float32)
    policies = {
        "faults.parquet": ct.PatchedPolicy(f"{SECOND}/leaning.py:act", THIRD / "faults.parquet"),
        "program.csv": ct.Program.load(THIRD / "program.csv"),
    }
    assert {name: list(map(policy, points)) for name, policy in policies.items()} == stored


def test_stored_limits_and_wirings_open_whole():
    folder = STORED.parent / "limits-and-wirings"
    limits = ct.Limits.load(folder / "limits.csv")
    stored = pd.read_csv(folder / "limits.csv")
    assert limits.to_frame()["disturbance"].tolist() == stored["disturbance"].tolist()
    assert "\t".join(limits.notes) == stored["notes"][0] and limits.details.curves
    mended = ct.PatchedPolicy(lambda seen: seen[2:], folder / "faults.parquet")
    assert mended(np.float32([0, 1, 20, 30])) == pytest.approx([-0.2, 0.3])
