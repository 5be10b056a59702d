"""What the rollout service guarantees to every verb."""

import ast
import sys
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from itertools import combinations

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import causaltraj as ct
from causaltraj import cli as command_line
from causaltraj.core import progress
from causaltraj.logs.streams import EpisodeSeed, Purpose
from tests.helpers import ROOT, Chain, Counter, zero

QUIET = {"progress": False}
CHOOSING = [Purpose.LOG, Purpose.PILOT, Purpose.LEARNING, Purpose.SEARCH, Purpose.SHAPLEY]
CHOOSING += [Purpose.TUNING]
JUDGING = [Purpose.EVALUATION, Purpose.CONFIRMATION, Purpose.MEASUREMENT, Purpose.PAIRS]


@pytest.mark.parametrize("by_parity", [False, True])
def test_choosing_and_judging_never_share_a_seed(by_parity, monkeypatch):
    """Each stream is given the same few random words, so that any possible overlap shows."""
    monkeypatch.setattr(
        EpisodeSeed, "_sequence", lambda self, stream: np.random.SeedSequence(self.episode)
    )
    resets = {
        purpose: {s.reset_seed() for s in EpisodeSeed(0, purpose, 0, None, by_parity).episodes(500)}
        for purpose in Purpose
    }
    for choosing in CHOOSING:
        assert not any(resets[choosing] & resets[judging] for judging in JUDGING)
    assert not resets[Purpose.CONFIRMATION] & resets[Purpose.MEASUREMENT]
    assert resets[Purpose.LOG] == resets[Purpose.SEARCH]


def test_streams_of_one_seed_are_different_episodes():
    firsts = [EpisodeSeed(0, purpose, 0).reset_seed() for purpose in Purpose]
    assert all(a != b for a, b in combinations(firsts, 2))


def test_only_the_engine_and_the_recorders_step_an_environment():
    allowed = {"simulators", "rollout", "recording"}
    for path in (ROOT / "causaltraj").rglob("*.py"):
        calls = [n.func for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.Call)]
        names = {getattr(call, "attr", getattr(call, "id", "")) for call in calls}
        assert path.relative_to(ROOT).parts[1] in allowed or not names & {
            "step",
            "make_env",
            "Simulator",
        }, path


class Tally(gym.Wrapper):
    steps = 0

    def step(self, action):
        Tally.steps += 1
        return super().step(action)


@pytest.mark.parametrize(
    ("verb", "options"),
    [(ct.debug, {"abstraction": "bins:3"}), (ct.debug, {}), (ct.explain, {"max_steps": 40})],
)
def test_budgets_hold_with_their_pilots(verb, options):
    Tally.steps = 0

    def env():
        return Tally(gym.make("CartPole-v1"))

    verb(env, "causaltraj.agents:cartpole", budget=1000, **options, **QUIET)
    assert 300 < Tally.steps <= 1000


def test_regularize_says_what_comes_on_top_before_it_starts(capsys):
    def pay(env, step, action):
        raise RuntimeError

    with pytest.raises(ct.EpisodeError):
        ct.regularize(partial(Chain, 3, pay), zero, budget=500)
    assert "comes on top: about 1,500 steps" in capsys.readouterr().err


class SixteenWorkers(Executor):
    """Notes the steps of each task, and whether 16 were ever waiting together with it."""

    _max_workers = 16

    def __init__(self):
        self.steps = {}
        self.waiting = set()
        self.wide = set()

    def submit(self, work):
        before = Tally.steps
        future = Future()
        found = work()
        future.result = lambda: self.waiting.remove(future) or found
        self.steps[future] = Tally.steps - before
        self.waiting.add(future)
        if len(self.waiting) >= 16:
            self.wide |= self.waiting
        return future


def noisy_chain():
    def pay(env, step, action):
        return (action == (step == 3)) + env.np_random.normal(0, 0.5)

    return Tally(Chain(6, pay))


@pytest.mark.slow
@pytest.mark.parametrize(
    "verb",
    [
        *("collect", "prune", "interact", "evaluate", "explain", "regularize"),
        *(pytest.param(verb, marks=pytest.mark.slow) for verb in ("debug", "simplify")),
    ],
)
def test_sixteen_workers_get_sixteen_tasks_and_change_nothing(verb):
    system = noisy_chain, zero
    log = ct.collect(*system, episodes=100, **QUIET)
    call = {
        "collect": partial(ct.collect, *system),
        "prune": partial(ct.prune, log, *system, methods=["auto"], eval_episodes=60),
        "interact": partial(ct.interact, log, *system, eval_episodes=40),
        "evaluate": partial(ct.evaluate, *system, baseline=lambda step: 1),
        "debug": partial(ct.debug, *system),
        "simplify": partial(ct.simplify, *system, budget=200_000),
        "explain": partial(ct.explain, *system, budget=15_000),
        "regularize": partial(ct.regularize, *system, budget=3000, eval_episodes=20),
    }[verb]
    alone = call(**QUIET).to_frame()
    workers = SixteenWorkers()
    with pytest.MonkeyPatch.context() as patch:  # so that the workers count on the same tally
        patch.setattr("causaltraj.rollout.workers.is_users_module", lambda *module: False)
        spread = call(executor=workers, **QUIET).to_frame()
    pd.testing.assert_frame_equal(spread, alone, check_exact=True)
    assert sum(map(workers.steps.get, workers.wide)) > 0.8 * sum(workers.steps.values()) > 0


class Pusher:
    def act_batch(self, observations, *, rngs, memories):
        return [1] * len(observations)


class Copy(Counter):
    """The last reward is the number of the episode's own pushes."""

    open_now = most_open = 0

    def __init__(self):
        super().__init__(gym.spaces.Discrete(2))
        self.world = self.make_world()
        Copy.open_now += 1
        Copy.most_open = max(Copy.most_open, Copy.open_now)

    def make_world(self):
        return [0]

    def reset(self, *, seed=None, options=None):
        self.world[0] = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.world[0] += action
        observation, _, ended, *rest = super().step(action)
        return observation, float(ended * self.world[0]), ended, *rest

    def close(self):
        Copy.open_now -= 1


ONE_WORLD = [0]


class SharedSimulator(Copy):
    def make_world(self):
        return ONE_WORLD


class OnlyOneOpen(Copy):
    def make_world(self):
        if Copy.open_now:
            raise OSError("The port is in use.")
        return [0]


@pytest.mark.parametrize(
    ("env", "options", "most_open"),
    [
        (Copy, {}, 32),
        (Copy, {"max_copies": 3}, 3),
        (Copy, {"max_copies": 1}, 1),
        (SharedSimulator, {}, 2),  # in the probe
        (OnlyOneOpen, {}, 1),
    ],
)
def test_each_kind_of_copies_gives_true_returns(env, options, most_open):
    Copy.open_now = Copy.most_open = 0
    log = ct.collect(env, Pusher(), episodes=60, mutation_rate=0.2, **options, **QUIET)
    totals = log.steps.groupby("episode")[["action", "reward"]].sum()
    assert (totals["action"] == totals["reward"]).all() and log.settings["reproducible"]["env"]
    assert (Copy.most_open, Copy.open_now) == (most_open, 0)


@pytest.mark.parametrize("env", [SharedSimulator, OnlyOneOpen])
def test_threads_take_turns_with_a_simulator_that_they_share(env, monkeypatch):
    monkeypatch.setattr("causaltraj.rollout.workers.is_users_module", lambda *module: False)
    Copy.open_now = 0
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            log = ct.collect(env, lambda _: 1, episodes=400, executor=threads, **QUIET)
    finally:
        sys.setswitchinterval(interval)
    totals = log.steps.groupby("episode")[["action", "reward"]].sum()
    assert (totals["action"] == totals["reward"]).all()


@pytest.mark.slow
def test_every_verb_reports_our_own_step_limit():
    system = partial(Chain, 1200, lambda env, step, action: action == 0), zero
    with pytest.warns(ct.CausalTrajWarning, match="no time limit"):
        log = ct.collect(*system, episodes=2, abstraction=lambda step: step % 2, **QUIET)
    logged = {"abstraction": lambda step: step % 2, "eval_episodes": 2, **QUIET}
    results = [
        ct.estimate(log, resamples=20),
        ct.rank(log, method="frequency"),
        ct.interact(log),
        ct.prune(log, *system, methods=["frequency"], **logged),
        ct.regularize(*system, budget=300, **logged),
        ct.debug(*system, budget=8000, **QUIET),
        ct.evaluate(*system, episodes=2, **QUIET),
        ct.explain(*system, budget=20_000, episode_seed=0, **QUIET),
    ]
    for result in results:
        assert "cut short after 1,000 steps" in str(result.notes), result
    assert "cut short" not in str(ct.debug(*system, budget=2000, max_steps=20, **QUIET).notes)


@pytest.mark.parametrize("verb", [ct.collect, ct.debug, ct.explain, ct.regularize])
def test_every_verb_refuses_a_reward_that_is_not_finite(verb):
    with pytest.raises(ct.InputError, match=r"reward inf.*step 2"):
        verb(partial(Chain, 4, lambda env, step, action: [0, 0, np.inf, 0][step]), zero, **QUIET)


def interrupted_after(steps):
    left = iter(range(steps))

    def pay(env, step, action):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return (action == (step == 1)) + env.np_random.normal(0, 0.1)

    return partial(Chain, 3, pay)


def test_an_interrupted_search_keeps_its_leads_unconfirmed(tmp_path, monkeypatch):
    with pytest.warns(ct.CausalTrajWarning, match="interrupted"):
        table = ct.debug(interrupted_after(5000), zero, budget=20_000, **QUIET).to_frame()
    assert table["state"][0] == "1" and table["gain"][0] > 0.9 and not table["confirmed"].any()
    steps = ct.explain(interrupted_after(1500), zero, budget=20_000, **QUIET)
    assert steps.to_frame()["outlook"].notna().any() and "interrupted" in str(steps.notes)

    monkeypatch.setattr(sys.modules[__name__], "ENV", interrupted_after(5000), raising=False)
    system = ["--env", f"{__name__}:ENV", "--policy", "tests.helpers:zero", "--budget", "20000"]
    monkeypatch.setattr(sys, "argv", ["", "debug", *system, "--out", str(tmp_path / "f.csv")])
    with pytest.raises(SystemExit, match="130"):
        command_line.main()
    assert len(ct.Faults.load(tmp_path / "f.csv").to_frame()) == len(table)


def test_progress_lines_tell_the_time_left(monkeypatch, capsys):
    clock = [0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    with progress.progress_bar("Work", 100, done=20) as advance:
        clock[0] = 30
        advance(20)
    assert "40/100, about 0:01:30 left" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="Not even root can write to Linux's /proc.")
@pytest.mark.parametrize("verb", ["collect", "run", "debug"])
def test_an_unwritable_out_is_refused_before_the_work(verb, monkeypatch, capsys):
    system = ["--env", "no.such:env", "--policy", "no.such:policy"]
    monkeypatch.setattr(sys, "argv", ["", verb, *system, "--out", "/proc/results/out.csv"])
    with pytest.raises(SystemExit, match="2"):
        command_line.main()
    assert "Cannot write to /proc" in capsys.readouterr().err


@pytest.mark.slow
def test_a_late_error_in_run_loses_no_finished_result(tmp_path, monkeypatch):
    def fail(*arguments):
        raise ct.EpisodeError("Your code raised.")

    monkeypatch.setattr("causaltraj.verbs.debug.debug.search_states", fail)
    options = {"episodes": 60, "eval_episodes": 10, "methods": ["auto"], "resamples": 20, **QUIET}
    with pytest.raises(ct.EpisodeError, match="--debug-budget 0"):
        ct.run(Counter, lambda _: 2, out=tmp_path, **options)
    study = ct.run(Counter, lambda _: 2, out=tmp_path, debug_budget=0, **options)
    for name in ("effects", "ranking", "curves"):
        result = getattr(study, name)
        kept = type(result).load(tmp_path / "unfinished-1" / f"{name}.csv")
        pd.testing.assert_frame_equal(kept.to_frame(), result.to_frame())


def test_an_option_that_can_have_no_effect_is_refused(lake, lake_log):
    calls = {
        "max_steps": partial(ct.interact, lake_log, max_steps=3),
        "eval_episodes": partial(ct.interact, lake_log, eval_episodes=30),
        "pass_threshold": partial(ct.rank, lake_log, method="frequency", pass_threshold=1),
        "discount": partial(ct.rank, lake_log, method="ochiai", discount=0.9),
        "tolerance": partial(ct.evaluate, lake.env, lake.policy, tolerance=1),
    }
    for option, call in calls.items():
        with pytest.raises(ct.InputError, match=f"option {option} can have no effect"):
            call(**QUIET)
    assert ct.interact(lake_log, fast_path=True, wrappers=[], stochastic=False, **QUIET)
