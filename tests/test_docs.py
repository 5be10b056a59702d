"""Runs the Python blocks and the `sh` blocks of the README and the docs.

Installation commands are in `bash` blocks, and `.ci/run` covers them.
"""

import re
import shlex
import shutil
import sys

import gymnasium as gym
import pytest

import causaltraj as ct
from causaltraj import cli
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples():
    for page in PAGES:
        blocks = re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
        for number, (language, code) in enumerate(blocks, 1):
            marks = [pytest.mark.sb3] if "stable_baselines3" in code else []
            yield pytest.param(language, code, id=f"{page.stem}-{number}", marks=marks)


@pytest.mark.slow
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


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


class Nim:
    """A turn-based game: each takes one or two of seven sticks, and the last stick wins."""

    possible_agents = ("first", "second")

    def observation_space(self, agent):
        return gym.spaces.Discrete(8)

    def action_space(self, agent):
        return gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.sticks = 7
        self.agent_selection = "first"
        self.winner = None

    def step(self, action):
        if self.winner is None:
            self.sticks = max(0, self.sticks - action - 1)
            self.winner = None if self.sticks else self.agent_selection
        self.agent_selection = "second" if self.agent_selection == "first" else "first"

    def last(self):
        has_won = self.winner == self.agent_selection
        return self.sticks, float(has_won), self.winner is not None, False, {}


def test_the_recipe_for_one_agent_of_several_studies_that_agent():
    (recipe,) = [case.values[1] for case in examples() if "class OneAgent" in case.values[1]]
    exec(recipe, names := {})

    def make_env():
        return names["OneAgent"](Nim(), "first", lambda _, rng: int(rng.integers(2)))

    def leave_a_multiple_of_three(sticks):
        return int(sticks % 3 == 2)

    assert ct.evaluate(make_env, leave_a_multiple_of_three, episodes=50).to_frame()["value"][0] == 1
    log = ct.collect(make_env, leave_a_multiple_of_three, episodes=600, mutation_rate=0.3)
    effects = ct.estimate(log).to_frame().set_index("state")
    assert effects["clear"]["2"] and not effects["clear"]["1"]
