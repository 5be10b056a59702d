"""No output replaces an input or finished work, and what was settled outlives a late stop."""

import os
import sys

import gymnasium as gym
import pandas as pd
import pytest
from typer.testing import CliRunner

import causaltraj as ct
from causaltraj.cli import app
from causaltraj.core import result_files
from tests.helpers import ROOT, cli, linear_onnx

QUIET = {"progress": False}
TASK = "--env", "tests.test_kept_work:Sort"
GOOD, BAD = (("--policy", f"tests.test_kept_work:{name}") for name in ("good", "bad"))
STEPS = {"taken": 0, "fatal": 0, "stop": None}


class Sort(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(10), gym.spaces.Discrete(2)

    def __init__(self, **files):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.item = 0, int(self.np_random.integers(10))
        return self.item, {}

    def step(self, action):
        reward = float(action == good(self.item))
        STEPS["taken"] += 1
        if STEPS["taken"] == STEPS["fatal"]:
            if STEPS["stop"] is not None:
                raise STEPS["stop"]
            reward = float("nan")
        self.time, self.item = self.time + 1, int(self.np_random.integers(10))
        return self.item, reward, self.time == 5, False, {}


def good(item):
    return int(item >= 7)


def bad(item):
    return 0


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    STEPS.update(taken=0, fatal=0)


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)))


def stop_again_at(share, stop):
    STEPS.update(taken=0, fatal=int(share * STEPS["taken"]), stop=stop)


@pytest.mark.parametrize(
    "words",
    [
        ("--policy", "kept_agent:act", "--export", "kept_agent.py"),
        ("--policy", "kept_agent:act", "--export", "soft.py"),
        ("--policy", "kept_agent.py", "--export", "hard.py"),
        ("--policy", "kept_package.agent:act", "--export", "kept_package/agent.py"),
        ("--policy", "agent.onnx:logits=logits", "--export", "agent.onnx"),
        (*GOOD, "--export", "agent.onnx"),
        (*GOOD, "--wrapper", "kept_agent:act", "--export", "kept_agent.py"),
        (*GOOD, "--env-kwargs", '{"all": ["data.csv"]}', "--out", "data.csv"),
        (*GOOD, "--abstraction", "data.csv", "--out", "./data.csv"),
    ],
)
def test_an_output_that_is_an_input_is_refused_before_any_work(words, tmp_path):
    (tmp_path / "kept_package").mkdir()
    for name in ("kept_agent.py", "kept_package/agent.py", "data.csv"):
        (tmp_path / name).write_text("act = int\n")
    os.symlink("kept_agent.py", "soft.py")
    os.link("kept_agent.py", "hard.py")
    linear_onnx(tmp_path / "agent.onnx", [[0, 1]])
    before = (tmp_path / words[-1]).read_bytes()
    done = command("simplify", *TASK, *words)
    assert "which nothing may replace" in str(done.exception)
    assert (tmp_path / words[-1]).read_bytes() == before and not STEPS["taken"]


@pytest.mark.slow
def test_files_that_the_users_code_reads_are_inputs_too(tmp_path):
    files = {"limit.csv": "7", "helper.py": "LIMIT = int(open('limit.csv').read())\n"}
    files["agent.py"] = "from helper import LIMIT\nact = lambda item: int(item >= LIMIT)\n"
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    outputs = "--out", "limit.csv", "--export", "helper.py"
    path = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = cli("simplify", *TASK, "--policy", "agent.py", "--budget", 3000, *outputs, env=path)
    assert done.returncode == 2 and "ways to act" in done.stdout
    assert {name: (tmp_path / name).read_text() for name in files} == files
    pd.DataFrame({"limit": [7]}).to_parquet(tmp_path / "limit.parquet")
    (tmp_path / "helper.py").write_text(
        "import pandas\nLIMIT = pandas.read_parquet('limit.parquet').limit[0]"
    )
    done = cli(
        "evaluate",
        *TASK,
        "--policy",
        "agent.py",
        "--episodes",
        2,
        "--out",
        "limit.parquet",
        env=path,
    )
    assert done.returncode == 2 and pd.read_parquet(tmp_path / "limit.parquet").limit[0] == 7


def test_results_in_python_do_not_replace_their_inputs(tmp_path):
    (tmp_path / "kept_source.py").write_text("def act(item):\n    return int(item >= 7)\n")
    (tmp_path / "steps.csv").write_bytes(
        ct.read_log(ROOT / "data" / "frozen-lake").steps.to_csv().encode()
    )
    program = ct.simplify(Sort, ct.load_policy("kept_source.py"), budget=3000, **QUIET)
    ranking = ct.rank("steps.csv", method="frequency", **QUIET)
    effects = ct.estimate("steps.csv", resamples=20, **QUIET)
    for write, name in [
        (program.export, "kept_source.py"),
        (ranking.save, "steps.csv"),
        (effects.save, "steps.csv"),
    ]:
        with pytest.raises(ct.InputError, match="is also an input"):
            write(name)


def test_a_result_is_printed_and_exported_though_its_table_cannot_be_written(monkeypatch, tmp_path):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(result_files, "write_atomically", fail)
    done = command("simplify", *TASK, *GOOD, "--budget", 3000, "--out", "p.csv", "--export", "p.py")
    assert "with 2 ways to act" in done.stdout and (tmp_path / "p.py").exists()
    assert "p.csv could not be written (No space left" in str(done.exception)


@pytest.mark.parametrize("stop", [KeyboardInterrupt, RuntimeError])
def test_a_search_that_stops_or_finds_nothing_leaves_earlier_files_alone(stop, tmp_path):
    words = "debug", *TASK, "--budget", 6000, "--export", "patch.py", "--out", "faults.csv"
    assert "Wrote patch.py" in command(*words, *BAD).stdout
    files = [tmp_path / "patch.py", tmp_path / "faults.csv"]
    before = [file.read_bytes() for file in files]
    assert b"action = 1" in before[0]
    stop_again_at(0.7, stop)
    done = command(*words, *BAD)
    assert done.exit_code and "only a lead" in done.stdout and "Wrote" not in done.stdout
    assert [file.read_bytes() for file in files] == before
    assert ct.Faults.load("faults-unfinished-1.csv").search.tried
    with pytest.warns(ct.CausalTrajWarning, match="confirmed nothing"):
        ct.debug(Sort, good, budget=2000, **QUIET).export("patch.py")
    assert files[0].read_bytes() == before[0]


WORK = {
    "gate": (
        lambda: ct.evaluate(Sort, bad, baseline=good, budget=20_000, **QUIET),
        0.9,
        RuntimeError,
    ),
    "audit": (lambda: ct.evaluate(Sort, bad, episodes=40, **QUIET), 1, RuntimeError),
    "simplify": (lambda: ct.simplify(Sort, good, budget=4000, **QUIET), 0.97, SystemExit),
    "debug": (lambda: ct.debug(Sort, bad, budget=4000, **QUIET), 0.997, None),
}


@pytest.mark.parametrize("name", WORK)
def test_a_late_error_is_raised_with_what_was_settled(name):
    work, share, stop = WORK[name]
    whole = work()
    stop_again_at(share, stop)
    with pytest.raises(ct.EpisodeError if stop else ct.InputError) as caught:
        work()
    kept = caught.value.result
    assert kept.notes[0] == whole.notes[0] and "An error in an episode" in " ".join(kept.notes)
    stop_again_at(0.02, stop)
    with pytest.raises(ct.EpisodeError if stop else ct.InputError) as caught:
        work()
    assert caught.value.result is None
