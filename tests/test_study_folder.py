import shutil
from importlib import import_module

import pytest

import causaltraj as ct
from causaltraj.core.files import STALE_NOTE
from causaltraj.stats.recovery import Recovery
from tests.helpers import LAKE_POLICY

pytestmark = pytest.mark.slow

OPTIONS = {"episodes": 40, "eval_episodes": 20, "methods": ["frequency", "random"]}


def run(out, **options):
    return ct.run("FrozenLake-v1", LAKE_POLICY, out=out, progress=False, **OPTIONS | options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return run(tmp_path_factory.mktemp("finished")).report.parent


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "study")


@pytest.mark.parametrize(
    "name", ["report.md", "ranking.csv", "study.json", "STALE.txt", "report_figures/effects.png"]
)
def test_a_users_file_is_refused_before_any_work(tmp_path, folder, name):
    for out in (tmp_path / "new", folder):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text("mine")
        before = contents(out)
        with pytest.raises(ct.InputError, match="not written by run"):
            run(out, episodes=50)
        assert contents(out) == before


def test_an_input_is_never_replaced(folder):
    with pytest.raises(ct.InputError, match="is also an input"):
        run(folder, rankings=[folder / "log" / ".." / "ranking.csv"])


@pytest.mark.parametrize(
    "options",
    [
        {"estimator": "regression", "covariates": ["wind"]},
        {"estimator": "regression", "covariates": ["reward"]},
        {"estimator": "dowhy:magic"},
        {"design": "branch", "methods": ["effect:markov"]},
        {"speed": 3},
    ],
)
def test_wrong_options_are_refused_before_collecting(tmp_path, options):
    with pytest.raises(ct.InputError):
        run(tmp_path / "study", **options)
    assert not (tmp_path / "study").exists()


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["measure_curves", "write_pages"])
def test_an_interrupted_rerun_keeps_the_old_results_and_calls_them_stale(
    folder, monkeypatch, stage
):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    def results():
        return {p: content for p, content in contents(folder).items() if "log" not in p.parts}

    before = results()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(import_module("causaltraj.study.run"), stage, interrupt)
        run(folder, episodes=60)
    after = results()
    assert b"stale" in after.pop(folder / "STALE.txt") and after == before


@pytest.mark.slow
def test_a_rerun_leaves_nothing_of_the_old_results(folder, monkeypatch):
    (folder / "STALE.txt").write_bytes(STALE_NOTE)
    (folder / "notes.txt").write_text("mine")
    assert (folder / "comparison.csv").exists()
    # With no reward to recover, nothing is compared.
    monkeypatch.setattr(Recovery, "is_defined", False)
    study = run(folder, episodes=60, estimator="regression", covariates=["x"])
    assert study.comparison is None and not (folder / "comparison.csv").exists()
    assert not (folder / "STALE.txt").exists() and (folder / "notes.txt").read_text() == "mine"
    for kind, name in ((ct.Effects, "effects"), (ct.Ranking, "ranking"), (ct.Curves, "curves")):
        assert kind.load(folder / f"{name}.csv").provenance.log_id == study.log.provenance.log_id


def test_a_refused_rerun_changes_nothing(folder):
    before = contents(folder)
    with pytest.raises(ct.InputError, match="other settings"):
        run(folder, mutation_rate=0.3)
    assert contents(folder) == before


def test_extending_the_log_marks_the_study_stale(folder):
    for episodes in (40, 41):
        ct.collect("FrozenLake-v1", LAKE_POLICY, episodes=episodes, out=folder / "log")
        assert (folder / "STALE.txt").exists() == (episodes > 40)
