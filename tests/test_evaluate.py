"""Returns, endings, warning signs and verdicts."""

import pickle
import re
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.proportion import proportion_confint

import causaltraj as ct
from benchmarks.verdicts import WORLDS, plain_verdict, simulate
from causaltraj import cli as command_line
from causaltraj.stats import sequential
from causaltraj.stats.intervals import mean_interval
from tests.helpers import LAKE_POLICY, Chain, Counter, quarter_of, zero

QUIET = {"progress": False}


def rows(evaluation, side="policy"):
    return evaluation.to_frame().query("policy == @side").set_index("measure")


def one(observation):
    return 1


@pytest.fixture(scope="module")
def on_ice():
    return ct.evaluate("FrozenLake-v1", LAKE_POLICY, episodes=600, **QUIET)


def last_step(env, policy, seed):
    (observation, _), done = env.reset(seed=seed), False
    while not done:
        observation, reward, terminated, truncated, _ = env.step(policy(observation))
        done = terminated or truncated
    return reward, terminated


def test_rates_have_exact_intervals_and_seeds_that_show_them(on_ice, lake):
    table = rows(on_ice)
    assert set(table.index) == {
        *("return", "failed", "reached the goal", "fell in a hole", "timed out")
    }
    for row in table.drop("return").itertuples():
        exact = proportion_confint(round(600 * row.value), 600, method="beta")
        assert (row.ci_low, row.ci_high) == pytest.approx(exact)
    assert table.loc["return", "ci_low"] < lake.ends[1] < table.loc["return", "ci_high"]
    assert len(on_ice.failed_seeds) == round(600 * (1 - table.loc["return", "value"]))
    play = partial(last_step, gym.make("FrozenLake-v1"), ct.load_policy(LAKE_POLICY))
    assert {play(seed)[0] for seed in on_ice.failed_seeds} == {0}
    assert {play(seed) for seed in on_ice.details.example_seeds["timed out"]} == {(0, False)}
    assert on_ice.verdict is None


def test_no_failure_comes_with_the_rate_that_could_still_be_true():
    found = ct.evaluate(Counter, zero, episodes=300, failures=["timed out"], **QUIET)
    assert "no failure in 300 episodes" in found.notes[0] and "1.2%" in found.notes[0]


@pytest.mark.parametrize(
    ("env", "policy", "options", "ending", "failed"),
    [
        ("CartPole-v1", zero, {}, "fell", 1),
        ("CartPole-v1", zero, {"max_steps": 3}, "survived", 0),
        ("MountainCar-v0", zero, {}, "timed out", 1),
        ("MountainCar-v0", lambda o: 2 * int(o[1] >= 0), {}, "reached the goal", 0),
        ("Taxi-v4", zero, {}, "timed out", 1),
        ("Blackjack-v1", one, {}, "lost", 1),
        ("MiniGrid-DistShift1-v0", lambda o: 2, {}, "fell in lava", 1),
        ("Pendulum-v1", lambda o: [0.0], {}, "timed out", np.nan),
        (Counter, zero, {}, "terminated", np.nan),
        (Counter, zero, {"failures": ["terminated"]}, "terminated", 1),
        (Counter, one, {"ending": lambda o, r, *_: f"{o} {r}", "failures": "5 1.0"}, "5 1.0", 1),
        (Counter, one, {"ending": lambda *_: "failed", "failures": []}, "failed (ending)", 0),
    ],
)
def test_endings_have_names(env, policy, options, ending, failed):
    values = rows(ct.evaluate(env, policy, episodes=4, **options, **QUIET))["value"]
    np.testing.assert_equal(values.drop("return").to_dict(), {"failed": failed, ending: 1})


class Gusts(gym.Env):
    """A gust above 0.95 in the first ten of twenty steps mostly makes the episode fail."""

    observation_space = gym.spaces.Box(0, 1, (3,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, is_chance=False):
        self.is_chance = is_chance

    def look(self):
        seen = self.np_random.random(3, np.float32)
        seen[1] *= self.time < 10
        self.is_doomed |= seen[1] > 0.95
        return seen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.is_doomed = 0, False
        return self.look(), {}

    def step(self, action):
        self.time += 1
        seen = self.look()
        fails = self.np_random.random() < (0.3 if self.is_chance else 0.9 * self.is_doomed)
        return seen, 0.0, self.time == 20, False, {"is_success": not fails}


def test_a_warning_sign_is_found_on_some_episodes_and_counted_on_others():
    found = ct.evaluate(Gusts, zero, episodes=400, feature_names="a,gust,b", **QUIET)
    (sign,) = found.details.signs
    assert (sign.ending, sign.rule) == ("did not succeed", "gust > 0.95")
    assert sign.flagged + sign.others == 200 and sign.other_failures == 0
    assert sign.flagged_failures / sign.flagged == pytest.approx(0.9, abs=0.1) and sign.lead > 10
    assert "need not cause it" in str(found.notes)


def test_chance_failures_get_no_warning_sign(monkeypatch):
    monkeypatch.setattr(
        "causaltraj.models.rule_finder.FEATURE_COST", -5
    )  # so that there are candidates
    chance = partial(Gusts, is_chance=True)
    runs = [ct.evaluate(chance, zero, episodes=100, seed=seed, **QUIET) for seed in range(12)]
    assert sum(bool(run.details.signs) for run in runs) <= 2


class Composite(Counter):
    def step(self, action):
        assert self.action_space.contains(action)
        return 0, float(gym.spaces.flatten(self.action_space, action)[0]), True, False, {}


@pytest.mark.parametrize(
    ("space", "action"),
    [
        (gym.spaces.Box(-np.inf, np.inf, (2, 1)), lambda x: np.full((2, 1), x)),
        (
            gym.spaces.Dict(a=gym.spaces.Box(0, 9, (1,)), b=gym.spaces.Discrete(3)),
            lambda x: {"a": [x], "b": 2},
        ),
        (
            gym.spaces.Tuple([gym.spaces.Box(0, 9, (1,)), gym.spaces.MultiBinary(2)]),
            lambda x: ([x], [0, 1]),
        ),
    ],
)
def test_any_action_space_is_evaluated(space, action, tmp_path):
    env = partial(Composite, space)
    found = ct.evaluate(env, lambda _: action(2), baseline=lambda _: action(7), budget=900, **QUIET)
    found.save(tmp_path / "found.csv")
    assert rows(ct.Evaluation.load(tmp_path / "found.csv"), "difference")["value"]["return"] == -5
    assert found.verdict == "worse" and found.details.losses[0].cost == pytest.approx(5)


def test_intervals_of_skewed_means_miss_less_often_than_students():
    samples = np.random.default_rng(0).lognormal(0, 1, (2000, 40))
    ours = np.array([mean_interval(sample, 0.95) for sample in samples])
    student = stats.ttest_1samp(samples, 0, axis=1).confidence_interval().high
    assert (ours[:, 1] < np.exp(0.5)).mean() < 0.75 * (student < np.exp(0.5)).mean()
    assert (ours[:, 0] > np.exp(0.5)).mean() < 0.025


@pytest.mark.slow
@pytest.mark.parametrize("world", WORLDS)
def test_a_policy_at_the_tolerance_seldom_gets_a_verdict(world):
    shares = simulate(world, 1, 300, pairs=1024)["verdict"].value_counts(normalize=True)
    assert shares.drop("undecided").sum() <= 0.05
    assert (simulate(world, 10, 20)["verdict"] == "worse").all()
    assert (simulate(world, 0, 20)["verdict"] == "no worse").all()


def test_the_simulation_would_expose_a_plain_t_test():
    verdicts = simulate("one in fifty", 1, 300, plain_verdict, 1024)["verdict"]
    assert (verdicts == "no worse").mean() > 0.1


def test_return_bounds_allow_for_a_disaster_that_has_not_come_up():
    """One sample in thirteen shows none of the disasters that make the mean -1."""
    samples = -100.0 * (np.random.default_rng(0).random((400, 256)) < 0.01)
    lows = np.array([sequential.return_bounds(sample, 100)[0] for sample in samples])
    assert (lows > -1).mean() <= 0.025


def test_rate_bounds_hold_at_all_looks_together():
    draws = np.random.default_rng(0).choice([-1, 0, 1], (150, 512), p=[0.05, 0.8, 0.15])
    bounds = np.array([[sequential.rate_bounds(d[:n]) for n in (8, 32, 128, 512)] for d in draws])
    assert (bounds[..., 0] > 0.1).any(axis=1).mean() <= 0.025
    assert (bounds[..., 1] < 0.1).any(axis=1).mean() <= 0.025
    assert np.ptp(bounds[:, -1], axis=1).mean() < 0.13


def noisy(worth=(0, 1, 0), noise=1.0):
    return partial(Chain, 3, lambda env, t, a: a * worth[t] + env.np_random.normal(0, noise))


@pytest.mark.parametrize(
    ("policy", "baseline", "options", "verdict", "pairs"),
    [
        (zero, one, {}, "worse", 32),
        (one, zero, {}, "better", 256),
        (zero, one, {"tolerance": 1.5}, "no worse", 256),
        (one, zero, {"episodes": 100}, "undecided", 100),
    ],
)
def test_verdicts(policy, baseline, options, verdict, pairs):
    found = ct.evaluate(noisy(), policy, baseline=baseline, **options, **QUIET)
    assert (found.verdict, *set(found.to_frame()["episodes"])) == (verdict, pairs)
    assert found.notes[0].startswith(f"{verdict.capitalize()}:")
    # On the same seeds the noise cancels.
    assert abs(rows(found, "difference")["value"]["return"]) == pytest.approx(1)
    assert ("would settle it" in str(found.notes)) == (verdict == "undecided")
    assert ("within the tolerance of 1.5" in found.notes[0]) == (verdict == "no worse")


def test_a_loss_is_traced_to_where_the_two_act_differently():
    found = ct.evaluate(noisy((3, 2, 0), 0.5), lambda t: int(t == 0), baseline=one, **QUIET)
    (loss,) = (loss for loss in found.details.losses if loss.clear)
    assert loss.state == "1" and loss.ci_low < 2 < loss.ci_high < 2.3 and loss.met == 1
    assert loss.change == "it takes action 0, where the baseline takes action 1"
    # The baseline earns 5, and random play 2.5.
    assert found.details.tolerance == pytest.approx(0.05 * 2.5, abs=0.05)
    assert f"the tolerance is {found.details.tolerance:g}" in found.notes[1]
    assert {quarter_of(lost.seed) for lost in found.details.lost_episodes} <= {2, 3}


def test_more_failures_make_it_worse_though_the_return_rises():
    def pay(env, step, action):
        return action * (-1 if env.np_random.random() < 0.2 else 5) * (step == 1)

    found = ct.evaluate(
        partial(Chain, 2, pay),
        one,
        baseline=zero,
        ending=lambda observation, reward, *_: "crashed" if reward < 0 else "fine",
        failures=["crashed"],
        **QUIET,
    )
    assert found.verdict == "worse" and rows(found, "difference")["ci_low"]["return"] > 0
    assert found.details.losses[0].state == "1" and "raises the failure rate by" in str(found.notes)
    assert found.details.losses[0].cost == pytest.approx(0.2, abs=0.04)


def test_copies_of_one_episode_count_once():
    found = ct.evaluate("FrozenLake-v1", LAKE_POLICY, env_seed=0, episodes=50, **QUIET)
    assert set(found.to_frame()["episodes"]) == {1} and "other seeds" in found.notes[1]


@pytest.mark.parametrize("baseline", [None, one])
def test_the_budget_holds(baseline):
    steps = []
    env = partial(Chain, 7, lambda env, step, action: steps.append(step) or action)
    ct.evaluate(env, zero, baseline=baseline, budget=2000, **QUIET)
    assert 1500 < len(steps) <= 2000


def test_results_read_back_and_pages_open_with_the_verdict(tmp_path):
    label = "<b>=1+1 | *x*"
    found = ct.evaluate(noisy(), zero, baseline=one, ending=lambda *_: label, **QUIET)
    for suffix in ("csv", "parquet", "json"):
        found.save(tmp_path / f"e.{suffix}")
        again = ct.Evaluation.load(tmp_path / f"e.{suffix}")
        pd.testing.assert_frame_equal(again.to_frame(), found.to_frame())
        assert (again.verdict, again.notes) == ("worse", found.notes)
    assert list(again.details.losses) == found.details.losses
    assert pickle.loads(pickle.dumps(found)).verdict == "worse"
    again.save(tmp_path / "e.md")
    again.save(tmp_path / "e.html")
    assert (tmp_path / "e.md").read_text().startswith("# Worse: it clearly loses at least")
    page = (tmp_path / "e.html").read_text()
    assert "<main>\n<h1>Worse:" in page and "&lt;b&gt;=1+1" in page and label not in page
    assert found.plot()._repr_png_().startswith(b"\x89PNG")
    pd.read_csv(tmp_path / "e.csv").drop(1).to_csv(tmp_path / "e.csv", index=False)
    with pytest.raises(ct.InputError, match="'failed'"):
        ct.Evaluation.load(tmp_path / "e.csv")


ENV = noisy()


@pytest.mark.parametrize(
    ("policy", "baseline", "episodes", "code"),
    [("zero", "one", 300, 3), ("one", "zero", 300, 0), ("one", "zero", 40, 4)],
)
def test_exit_codes(policy, baseline, episodes, code, monkeypatch, capsys, tmp_path):
    flags = [f"--policy={__name__}:{policy}", f"--baseline={__name__}:{baseline}"]
    flags += [f"--env={__name__}:ENV", f"--episodes={episodes}", f"--out={tmp_path / 'e.md'}"]
    monkeypatch.setattr(sys, "argv", ["", "evaluate", *flags])
    with pytest.raises(SystemExit) as stop:
        command_line.main()
    assert stop.value.code == code and (tmp_path / "e.md").exists()
    assert " random play in earlier episodes." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"failures": ["crashed"]}, "Choose among: terminated"),
        ({"ending": lambda *_: 3}, "must return a name"),
        ({"baseline": one, "tolerance": -1}, "at least 0"),
        ({"baseline": one, "failure_tolerance": 2}, "0.02 is 2 points"),
    ],
)
def test_wrong_input_is_named(options, message):
    with pytest.raises(ct.InputError, match=message):
        ct.evaluate(Counter, zero, **options, **QUIET)


def cliff():
    """Five steps of which the last decides. A random action there fails half of the time."""
    return Chain(5, lambda env, step, action: 10 * (step == 4 and not action) + (not action))


FAILING = {
    "ending": lambda o, reward, *_: "fine" if reward else "bad",
    "failures": ["bad"],
    **QUIET,
}


def test_pruning_reports_returns_and_failures_before_and_after():
    log = ct.collect(cliff, zero, episodes=200, **QUIET)
    curves = ct.prune(log, cliff, zero, methods=["random"], eval_episodes=200, **FAILING)
    table = curves.to_frame()
    assert table["failed_low"].iloc[0] < 0.5 < table["failed_high"].iloc[0]
    assert table["return_low"].iloc[0] < 7.5 < table["return_high"].iloc[0]
    summary = curves.summary().iloc[0]
    assert (summary["original_return"], summary["original_failed"]) == (15, 0)
    assert summary["mean_return"] == table.query("recovered >= 0.9")["mean_return"].iloc[0]


def test_a_gate_and_patches_report_their_failures():
    gate = ct.regularize(cliff, zero, budget=2000, eval_episodes=30, **FAILING)
    before, after = gate.chosen.before, gate.chosen.after
    assert (before.mean_return, before.failed, before.episodes) == (15, 0, 60)
    assert 14 < after.mean_return < 15 and after.failed < after.failed_high
    faults = ct.debug(cliff, lambda step: int(step == 4), budget=8000, **FAILING)
    assert "the failure rate from 100% (" in faults.notes[0] and ") to 0% (" in faults.notes[0]


@pytest.mark.slow
def test_a_study_has_one_figure_for_the_policys_return(tmp_path):
    env = noisy((0, 40, 0), 30)
    study = ct.run(env, zero, episodes=400, methods=["auto"], out=tmp_path, **QUIET)
    own = study.evaluation.performance()
    assert own.episodes > 1000 and own.return_low < 0 < own.return_high
    page = (tmp_path / "report.md").read_text()
    assert f"It returns {own.return_text}" in page
    starts = set(re.findall(r"the mean return goes from (\S+)", page))
    assert starts <= {own.return_text.split()[0]}
    gain = study.faults.return_after - study.faults.return_before
    assert float(re.search(r"The edits add (\S+)", page)[1]) == pytest.approx(gain, abs=0.5)
