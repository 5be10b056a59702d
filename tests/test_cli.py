import inspect
import re
import shlex
import sys

import pandas as pd
import pytest

import causaltraj as ct
from causaltraj import cli as command_line
from tests.helpers import LAKE, ROOT, cli

LOG = ROOT / "data" / "frozen-lake"


@pytest.mark.slow
def test_run_repeats_and_its_reported_command_reproduces_it(tmp_path):
    options = ["--episodes", 150, "--eval-episodes", 40, "--method", "auto", "--method", "ochiai"]
    done = cli("run", *LAKE, *options, "--repeats", 2, "--seed", 3, "--out", tmp_path / "a")
    assert done.returncode == 0, done.stderr
    assert "Which decisions earn the reward?" in done.stdout and "Collecting" in done.stderr
    assert "which ranking is best?" in (tmp_path / "a" / "report.md").read_text()
    wanted = {"log", "effects.csv", "ranking.csv", "curves.csv", "report.html", "report.md"}
    assert wanted <= {path.name for path in (tmp_path / "a").iterdir()}
    assert pd.read_csv(tmp_path / "a" / "curves.csv")["run"].nunique() == 2

    line = re.search(r"^    causaltraj (.*)", (tmp_path / "a" / "report.md").read_text(), re.M)[1]
    assert cli(*shlex.split(line), cwd=tmp_path).returncode == 0
    for name in ("effects.csv", "curves.csv", "report.html"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "DIR" / name).read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["estimate", "nowhere"], "no file or folder"),
        (["estimate", LOG, "--out", "effects.xlsx"], ".csv, .parquet, .json"),
        (["rank", LOG, "--method", "best"], "Unknown ranking method"),
        (["rank", ROOT / "data" / "steps.csv", "--out", ROOT / "data" / "steps.csv"], "an input"),
        (["collect", *LAKE, "--env-kwargs", "{a}", "--out", "log"], "not JSON"),
        (["collect", *LAKE, "--env-kwargs", '{"a": 1}', "--out", "log"], "Cannot make"),
        (["collect", "--env", "FrozenLake-v1", "--policy", "no.such:f", "--out", "log"], "import"),
        (
            ["convert", ROOT / "data" / "steps.csv", "--column", "state", "--out", "x"],
            "OURS=THEIRS",
        ),
        (["run", *LAKE, "--estimator", "paired", "--out", "study"], "needs the design branch"),
        (["compare", LOG], "two different estimators"),
        (["report", LOG, "--effects", ROOT / "data" / "steps.csv", "--out", "r.html"], "lacks"),
    ],
)
def test_wrong_input_exits_with_2_and_one_message(
    tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["causaltraj", *map(str, arguments)])
    with pytest.raises(SystemExit) as stop:
        command_line.main()
    printed = capsys.readouterr()
    assert stop.value.code == 2 and printed.out == ""
    assert message in printed.err and printed.err.count("\n") == 1


def test_a_missing_extra_names_the_install_command(lake, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ct.InputError, match=r'pip install "\.\[dask\]"'):
        lake.collect(1, 0, scheduler="tcp://127.0.0.1:1")


def test_every_public_name_exists():
    assert [getattr(ct, name).__name__ for name in ct.__all__] == ct.__all__


def test_every_public_parameter_is_documented():
    for name in ct.__all__:
        thing = getattr(ct, name)
        if inspect.isfunction(thing) or name.endswith(("Recorder", "edPolicy")):
            documented = re.findall(r"^    (\w+): ", inspect.getdoc(thing), re.M)
            assert documented == list(inspect.signature(thing).parameters), name
