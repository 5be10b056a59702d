"""What a report says."""

import html
import re
import shlex
import sys

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from minigrid.core.world_object import Key

import causaltraj as ct
from benchmarks.cases import LAVA, OWN_AGENT
from causaltraj import cli
from causaltraj.effects.action_totals import action_totals
from causaltraj.tasks.words import view_words
from causaltraj.verbs.compare.view import method_verdicts
from tests.helpers import LAKE, Counter


def test_a_view_is_described_in_words():
    env = gym.make("MiniGrid-DoorKey-5x5-v0").unwrapped
    env.reset(seed=0)
    door = next(
        (x, y)
        for x in range(5)
        for y in range(5)
        if getattr(env.grid.get(x, y), "type", "") == "door"
    )
    env.grid.grid = [None if cell and cell.type == "key" else cell for cell in env.grid.grid]
    env.agent_pos, env.carrying = (door[0] - 1, door[1]), Key("yellow")
    for env.agent_dir, place in enumerate(("ahead", "on its left")):
        words = view_words(env.gen_obs()["image"], env.agent_dir)
        assert words.startswith(f"Carrying a yellow key, locked yellow door {place}")
    assert words.endswith("facing south")


@pytest.mark.parametrize("design", ["state", "step", "branch"])
def test_effects_are_summed_by_action(design):
    """The reward is the action, so 2 gains 1 over a random one, at three steps, and 1 nothing."""
    log = ct.collect(Counter, lambda o: 2 - o % 2, episodes=1500, design=design, mutation_rate=0.3)
    table = action_totals(log, 1.0, 0.999).set_index("action")
    for action, truth in (("2", 3), ("1", 0)):
        assert table["ci_low"][action] <= truth <= table["ci_high"][action] < truth + 0.8
    assert table["clear"].to_dict() == {"2": True, "1": False}


def test_states_too_rare_to_show_an_effect_show_it_by_action(tmp_path):
    rng, n = np.random.default_rng(0), 2000
    followed, action = rng.random(n) < 0.8, np.where(np.arange(n) % 2, "pickup", "wait")
    reward = (action == "pickup") * followed + rng.normal(size=n)
    table = pd.DataFrame({"episode": range(n), "state": np.arange(n) % 1000, "reward": reward})
    table = table.assign(followed_policy=followed, propensity=0.8, policy_action=action)
    page = ct.report(table, out=tmp_path / "report.md").read_text()
    assert "No clear gain in any" in page and "clearly gains where it chooses “pickup”" in page


def test_both_curves_get_a_verdict():
    rng, rows = np.random.default_rng(0), []
    shapes = {"lean": ([0, 0.2, 1], [0, 0.8, 1]), "quick": ([0, 0.8, 1], [0, 0.2, 1])}
    for run in range(6):
        for method, (states, steps) in (*shapes.items(), ("twin", shapes["quick"])):
            corners = {"states_fraction": states, "steps_fraction": steps}
            corners["recovered"] = [0, 0.9 + rng.normal(0, 0.02), 1]
            curve = {
                n: np.interp(np.linspace(0, 2, 11), range(3), own) for n, own in corners.items()
            }
            rows.append(pd.DataFrame(curve).assign(run=run, method=method))
    by_states, by_steps = method_verdicts(ct.compare(ct.Curves.load(pd.concat(rows))))
    assert re.search("lean scores highest.*Next is (quick|twin).*is real", by_states)
    assert re.search("(quick|twin) scores highest.*Next is (quick|twin).*could be chance", by_steps)


@pytest.mark.slow
def test_the_example_episode_is_typical():
    log = ct.collect(LAVA, OWN_AGENT, episodes=300, stochastic=True)
    table = ct.prune(log, LAVA, OWN_AGENT, methods=["auto"], eval_episodes=60).to_frame()
    row = table[table["example"] != ""].iloc[0]
    followed = re.findall(r'"followed":\[(.*?)\]', row["example"])[1].split(",")
    assert abs(followed.count("1") / len(followed) - row["steps_fraction"]) < 0.12


def test_long_feature_lists_end_in_an_ellipsis(tmp_path):
    def env():
        space = gym.spaces.Box(0, 9, (11,), int)
        return gym.wrappers.TransformObservation(Counter(), lambda o: np.full(11, o), space)

    log = ct.collect(env, lambda _: 2, episodes=20)
    assert "\N{HORIZONTAL ELLIPSIS} and 3 more" in ct.report(log, out=tmp_path / "r.md").read_text()


def command(line, monkeypatch):
    monkeypatch.setattr(
        sys, "argv", shlex.split(line) if isinstance(line, str) else ["causaltraj", *map(str, line)]
    )
    with pytest.raises(SystemExit) as stop:
        cli.main()
    assert stop.value.code == 0, line


@pytest.mark.parametrize("by_run", [True, False])
@pytest.mark.slow
def test_the_printed_commands_make_the_same_report(tmp_path, monkeypatch, by_run):
    monkeypatch.chdir(tmp_path)
    files = {
        name: f"a/{name}.csv"
        for name in ("effects", "ranking", "curves", "faults", "program", "interactions")
    }
    if by_run:
        lines = [
            [
                "run",
                *LAKE,
                "--episodes",
                80,
                "--eval-episodes",
                20,
                "--seed",
                2,
                "--simplify-budget",
                20_000,
                "--out",
                "a",
            ]
        ]
    else:
        rankings = ["--ranking", files["ranking"], "--ranking", "other.csv", "--eval-episodes", 20]
        lines = [
            ["collect", *LAKE, "--episodes", 80, "--seed", 2, "--out", "a/log"],
            ["estimate", "a/log", "--level", 0.9, "--out", files["effects"]],
            ["rank", "a/log", "--out", files["ranking"]],
            ["rank", "a/log", "--method", "wong2", "--out", "other.csv"],
            ["prune", "a/log", *LAKE, *rankings, "--out", files["curves"]],
            ["debug", *LAKE, "--budget", 3000, "--out", files["faults"]],
            ["simplify", *LAKE, "--budget", 20_000, "--out", files["program"]],
            ["interact", "a/log", *LAKE, "--eval-episodes", 5, "--out", files["interactions"]],
        ]
    given = [word for name, file in files.items() for word in (f"--{name}", file)]
    for line in (*lines, ["report", "a/log", *given, "--env", LAKE[1], "--out", "first.html"]):
        command(line, monkeypatch)
    page = (tmp_path / "first.html").read_text()
    assert "Pass threshold" not in page
    for line in html.unescape(re.search("<pre>(.*?)</pre>", page, re.S)[1]).split("\n"):
        command(line, monkeypatch)
    assert (tmp_path / "report.html").read_text() == page


def test_the_demos_agents_are_named_without_a_path(tmp_path):
    log = ct.collect("CartPole-v1", "causaltraj.agents:cartpole", episodes=3, abstraction="round:0")
    assert "policy" in log.settings["sha256"]
    assert (
        "--policy causaltraj.agents:cartpole " in ct.report(log, out=tmp_path / "r.md").read_text()
    )
