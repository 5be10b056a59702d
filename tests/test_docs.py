"""Runs the Python blocks and the `sh` blocks of the README and the docs.

Installation commands are in `bash` blocks, and `.ci/run` covers them.
"""

import re
import shlex
import shutil
import sys

import pytest

from causaltraj import cli
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples():
    for page in PAGES:
        blocks = re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
        for number, (language, code) in enumerate(blocks, 1):
            marks = [pytest.mark.sb3] if "stable_baselines3" in code else []
            yield pytest.param(language, code, id=f"{page.stem}-{number}", marks=marks)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("language", "code"), list(examples()))
def test_example_runs(language, code, tmp_path, monkeypatch):
    if "stable_baselines3" in code:
        pytest.importorskip("stable_baselines3", reason="needs the sb3 extra")
    shutil.copytree(ROOT / "data", tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    if language == "python":
        exec(code, {"__name__": "example"})
        return
    for line in code.splitlines():
        monkeypatch.setattr(sys, "argv", shlex.split(line))
        with pytest.raises(SystemExit) as stop:
            cli.main()
        assert stop.value.code == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target
