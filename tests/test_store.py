import json
import os
import shutil
import signal
import stat
import subprocess
import time

import pandas as pd
import pytest

import causaltraj as ct
from causaltraj.core import files
from causaltraj.logs.store import LogWriter
from tests.helpers import CLI, LAKE, LAKE_POLICY, ROOT, cli


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.fixture
def folder(tmp_path, lake):
    lake.collect(250, 0, out=tmp_path / "log")
    return tmp_path / "log"


def test_a_log_of_format_1_opens_whole():
    log = ct.read_log(ROOT / "tests" / "fixtures" / "format-1")
    assert (log.n_episodes, len(log.steps), log.n_states, log.steps["reward"].sum()) == (
        12,
        355,
        11,
        6,
    )
    assert log.design == "state" and len(log.episodes["seed"]) == 12
    assert ct.estimate(log).to_frame()["effect"].notna().any()


def test_the_example_log_is_what_its_command_makes():
    made = ct.collect("FrozenLake-v1", LAKE_POLICY, episodes=200, progress=False)
    stored = ct.read_log(ROOT / "data" / "frozen-lake").steps
    pd.testing.assert_frame_equal(made.steps, stored.query("episode < 200"))


@pytest.mark.parametrize(("design", "whole"), [("state", "lake_log"), ("branch", "branch_log")])
@pytest.mark.slow
def test_extending_gives_the_unbroken_log(tmp_path, lake, design, whole, request):
    whole = request.getfixturevalue(whole)
    for episodes in (33, whole.n_episodes, whole.n_episodes):
        log = lake.collect(episodes, 0, design=design, out=tmp_path)
    for table in ("steps", "episodes", "states"):
        pd.testing.assert_frame_equal(getattr(log, table), getattr(whole, table))
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "steps"), whole.steps)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_a_stopped_run_resumes(tmp_path, lake, stop):
    arguments = ["collect", *LAKE, "--out", str(tmp_path), "--episodes"]
    # A job that a shell started in the background would pass on its deafness to Ctrl-C.
    options = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(
        [*CLI, *arguments, "100000"], stderr=subprocess.PIPE, **options
    ) as process:
        while len(list(tmp_path.glob("steps/[0-9]*"))) < 2 and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(stop)
        assert b"Traceback" not in process.communicate()[1]
    total = ct.read_log(tmp_path).n_episodes + 150
    assert total >= 350 and cli(*arguments, total).returncode == 0
    pd.testing.assert_frame_equal(ct.read_log(tmp_path).steps, lake.collect(total, 0).steps)


@pytest.mark.parametrize("writes", range(5, 9))
def test_a_full_disk_loses_no_finished_part(tmp_path, lake, lake_log, monkeypatch, writes):
    allowed = iter(range(writes))

    def fsync(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode) and next(allowed, None) is None:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(files.os, "fsync", fsync)
        lake.collect(300, 0, out=tmp_path)
    assert ct.read_log(tmp_path).n_episodes == (200 if writes == 8 else 100)
    resumed = lake.collect(250, 0, out=tmp_path)
    pd.testing.assert_frame_equal(resumed.steps, lake_log.steps.query("episode < 250"))
    assert len(pd.read_parquet(tmp_path / "episodes")) == 250


@pytest.mark.parametrize(
    "change",
    [{"seed": 1}, {"design": "step"}, {"mutation_rate": 0.3}, {"episodes": 10}, {"max_steps": 9}],
)
def test_other_settings_are_refused(folder, lake, change):
    before = contents(folder)
    with pytest.raises(ct.InputError, match="holds"):
        lake.collect(**{"episodes": 300, "seed": 0} | change, out=folder)
    assert contents(folder) == before


def test_a_changed_policy_is_refused(tmp_path, folder, lake):
    with pytest.raises(ct.InputError, match="policy differs"):
        ct.collect(lake.env, type(lake.policy)([1] * 16), episodes=300, out=folder)
    source = tmp_path / "policy.py"
    source.write_text("act = lambda state: 1\n")
    ct.collect(lake.env, f"{source}:act", episodes=5, out=tmp_path / "other")
    source.write_text("act = lambda state: 1 if state < 99 else 0\n")
    with pytest.raises(ct.InputError, match="policy file"):
        ct.collect(lake.env, f"{source}:act", episodes=9, out=tmp_path / "other")


def test_a_second_writer_and_a_foreign_folder_are_refused(folder, lake):
    with LogWriter(folder), pytest.raises(ct.InputError, match="Another writer"):
        lake.collect(300, 0, out=folder)
    with pytest.raises(ct.InputError, match="other files"):
        lake.collect(300, 0, out=folder.parent)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[60] ^= 0xFF
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("pattern", "index", "damage"),
    [
        ("steps/*", 1, lambda path: path.write_bytes(path.read_bytes()[:500])),
        ("steps/*", 1, flip_a_byte),
        ("steps/*", 1, lambda path: path.unlink()),
        ("steps/*", -1, lambda path: path.unlink()),
        ("states", 0, shutil.rmtree),
        ("manifest.json", 0, lambda path: path.write_text("{")),
        ("manifest.json", 0, lambda path: path.write_text("[]")),
    ],
)
def test_damage_is_reported(folder, pattern, index, damage):
    damage(sorted(folder.glob(pattern))[index])
    with pytest.raises(ct.InputError, match="damaged"):
        ct.read_log(folder)


def copy_part(source, target, index, to=None, tables=("steps", "episodes", "states")):
    for table in tables:
        path = sorted((source / table).iterdir())[index]
        name = path.name if to is None else sorted((target / table).iterdir())[to].name
        shutil.copy(path, target / table / name)


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize("tables", [["steps"], ["states"], ["steps", "episodes", "states"]])
@pytest.mark.parametrize("seed", [0, 1])
def test_a_part_of_another_log_is_refused(folder, tmp_path, lake, index, tables, seed):
    # With seed 0, even the settings are the same.
    other = type(lake.policy)([1] * 16)
    ct.collect(lake.env, other, episodes=250, seed=seed, out=tmp_path / "other", progress=False)
    before = contents(folder)
    copy_part(tmp_path / "other", folder, index, tables=tables)
    assert contents(folder) != before
    for use in (ct.read_log, lambda out: lake.collect(300, 0, out=out)):
        with pytest.raises(ct.InputError, match="damaged"):
            use(folder)


def test_a_part_copied_over_another_or_appended_is_refused(folder, tmp_path, lake):
    short = tmp_path / "short"
    lake.collect(200, 1, out=short)
    copy_part(folder, short, 2)
    copy_part(folder, folder, 0, to=1)
    for log in (short, folder):
        with pytest.raises(ct.InputError, match="damaged"):
            ct.read_log(log)


def test_a_foreign_part_is_refused_in_format_1_too(tmp_path):
    stored = ROOT / "tests" / "fixtures" / "release-0.1"
    for name, tables in (("a", ["steps"]), ("b", ["steps", "episodes", "states"])):
        log = shutil.copytree(stored / "state", tmp_path / name)
        copy_part(stored / "step", log, 0, to=0, tables=tables)
        with pytest.raises(ct.InputError, match="damaged"):
            ct.read_log(log)


def test_a_rename_is_followed_by_a_sync_of_its_folder(tmp_path, monkeypatch):
    synced = []

    def fsync(descriptor):
        synced.append((os.fstat(descriptor).st_ino, (tmp_path / "file").exists()))

    monkeypatch.setattr(files.os, "fsync", fsync)
    files.write_atomically(tmp_path / "file", b"content")
    assert synced[-1] == (tmp_path.stat().st_ino, True)


@pytest.mark.slow
def test_no_output_lands_on_a_log(folder, tmp_path, lake):
    (tmp_path / "link").symlink_to(folder / "steps")
    ranking, before = ct.rank(folder), contents(folder)
    pruned = ct.PrunedPolicy(lake.policy, ranking, states_fraction=0.5)
    part = next((folder / "states").iterdir())
    for write, out in (
        (ranking.save, folder / "manifest.json"),
        (ranking.save, folder / "steps" / ".." / "manifest.json"),
        (ranking.save, part),
        (ranking.save, tmp_path / "link" / "new.csv"),
        (pruned.save, folder / "manifest.json"),
        (lambda out: ct.report(folder, out=out), folder / "episodes" / "report.md"),
        (lambda out: lake.collect(5, 0, out=out), folder / "steps" / "inner"),
        (lambda out: ct.run(lake.env, lake.policy, out=out), folder / "steps"),
    ):
        with pytest.raises(ct.InputError, match="files of the log"):
            write(out)
    assert cli("rank", folder, "--out", folder / "manifest.json").returncode == 2
    assert contents(folder) == before
    ranking.save(folder / "ranking.csv")
    assert ct.read_log(folder).n_episodes == 250


def test_a_log_of_format_2_opens_whole():
    stored = ROOT / "tests" / "fixtures" / "format-2"
    log = ct.read_log(stored)
    for table in ("steps", "episodes", "states"):
        pd.testing.assert_frame_equal(getattr(log, table), pd.read_parquet(stored / table))
    assert log.settings == json.loads((stored / "manifest.json").read_text())["settings"]
    assert log.n_episodes == 6 and set(log.steps["features"].map(len)) == {4}
    policy = f"{stored.parent / 'release-0.1' / 'pole.py'}:act"
    assert ct.prune(log, "CartPole-v1", policy, methods=["random"], eval_episodes=2)


def test_a_newer_format_is_reported(folder):
    (folder / "manifest.json").write_text('{"format_version": 4}')
    with pytest.raises(ct.InputError, match="Upgrade"):
        ct.read_log(folder)


def test_nothing_that_a_log_names_is_run(folder, lake, tmp_path):
    (tmp_path / "trap.py").write_text("raise SystemExit('the trap ran')")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["settings"] |= dict.fromkeys(("env", "policy", "abstraction"), f"{tmp_path}/trap.py:f")
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert ct.report(folder, out=tmp_path / "report.html").exists()
    with pytest.raises(ct.InputError, match="Name it again"):
        ct.prune(folder, lake.env, lake.policy)
