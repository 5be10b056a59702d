"""Environments whose episodes do not follow from their seeds, and forks of those that do."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import causaltraj as ct
from tests.helpers import Chain, Counter, zero

QUIET = {"progress": False}
evaluate = partial(ct.evaluate, **QUIET)


class Jobs(Counter):
    """One step, which succeeds unless the job is hard and the action is 1. The job is hidden."""

    def __init__(self, is_hard):
        super().__init__(gym.spaces.Discrete(2))
        self.is_hard = is_hard
        self.resets = self.steps = 0
        self.rng = np.random.default_rng(42)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets += 1
        self.job = self.is_hard(self)
        return 0, {}

    def step(self, action):
        self.steps += 1
        is_done = not (self.job and action == 1)
        return 0, float(is_done), True, False, {"is_success": is_done}


class Hasty:
    """It takes batches, and so would be played in many copies."""

    def act_batch(self, observations, *, rngs, memories):
        return [1] * len(observations)


SCHEDULES = {
    "in turn": lambda env: env.resets % 10 > 0,
    "every other": lambda env: env.resets % 2 == 0,
    "in blocks": lambda env: env.resets // 100 % 4 == 2,
    "seeded once": lambda env: env.rng.random() < 0.5,
    "seeded once, and seldom": lambda env: env.rng.random() < 0.06 and env.np_random_seed % 7 == 0,
    "unseeded": lambda env: np.random.default_rng().random() < 0.5 or env.resets % 4 == 1,
}


def plain_loop(env, episodes):
    failures = 0
    for seed in range(episodes):
        env.reset(seed=seed)
        failures += not env.step(1)[4]["is_success"]
    return failures / episodes


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_rates_are_those_of_a_plain_loop_and_no_seed_is_offered(schedule):
    env = partial(Jobs, SCHEDULES[schedule])
    with ThreadPoolExecutor(2) as workers:
        workers.shutdown()  # It must not be used.
        found = evaluate(env, Hasty(), episodes=4000, executor=workers)
    rate = plain_loop(env(), 4000)
    assert found.performance().failed == pytest.approx(rate, abs=6 * (rate / 4000) ** 0.5)
    assert "made once and reset again and again" in str(found.notes)
    assert not found.failed_seeds and "(seed" not in str(found.notes)


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["in turn", "every other", "in blocks", "seeded once"])
def test_no_cycle_of_starts_favours_one_policy(schedule):
    env = partial(Jobs, SCHEDULES[schedule])
    found = evaluate(env, Hasty(), baseline=zero, budget=20_000)
    assert found.verdict == "worse" and not found.details.lost_episodes
    assert found.performance().failed == pytest.approx(plain_loop(env(), 2000), abs=0.06)
    same = evaluate(env, Hasty(), baseline=Hasty(), failure_tolerance=0.1, tolerance=0.1)
    assert same.verdict == "no worse"


def test_a_patch_is_judged_in_a_plain_loop_too():
    env = partial(Jobs, SCHEDULES["every other"])
    faults = ct.debug(env, lambda _: 1, budget=10_000, **QUIET)
    row = faults.to_frame().query("confirmed").iloc[0]
    assert row["ci_low"] < 0.5 < row["ci_high"] and faults.to_frame()["episode_seed"].isna().all()
    with pytest.raises(ct.InputError, match="cannot be reproduced"):
        ct.explain(env, zero, **QUIET)


def test_wear_that_shows_only_late_is_refused_with_its_remedy():
    env = partial(Jobs, lambda env: env.steps >= 1500)

    def worn(env=env):
        return gym.wrappers.TransformReward(made := env(), lambda reward: reward - made.job)

    with pytest.raises(ct.InputError, match="--plain-loop"):
        evaluate(worn, Hasty())
    assert evaluate(worn, Hasty(), plain_loop=True).performance().failed == pytest.approx(
        0.25, 0.01
    )


def test_seeds_that_do_not_show_their_failures_are_not_offered():
    def is_hard(env):
        return env.np_random_seed % 50 == 0 and np.random.default_rng().random() < 0.1

    found = evaluate(partial(Jobs, is_hard), lambda _: 1, episodes=10_000)
    assert found.performance().failed > 0 and not found.failed_seeds
    assert "no seed is offered" in str(found.notes)


class Trek(Jobs):
    """A fifth of its episodes take 300 steps, and the others one."""

    def step(self, action):
        self.time += 1
        return 0, 1.0, self.time == (300 if self.job else 1), False, {}


def test_a_long_episode_is_not_traded_for_a_short_one():
    env = partial(Trek, lambda env: env.resets % 5 == 0)
    found = evaluate(env, zero, episodes=50, budget=4000, max_steps=1000)
    assert found.performance().mean_return == (300 + 4) / 5


def test_episodes_that_all_go_alike_are_said_to():
    assert "copies of one" in str(evaluate(Counter, zero, episodes=50).notes)
    noisy = partial(Chain, 2, lambda env, step, action: env.np_random.random())
    assert "copies of one" not in str(evaluate(noisy, zero, episodes=50).notes)


class MovingHole(gym.Wrapper):
    """Each seed sets whether the cell below the start is a hole, in the table of moves."""

    def reset(self, *, seed=None, options=None):
        rows = ["SFG", "HFF" if seed % 2 else "FFF"]
        self.unwrapped.P = gym.make("FrozenLake-v1", desc=rows, is_slippery=False).unwrapped.P
        return self.env.reset(seed=seed, options=options)


@pytest.mark.parametrize(("seed", "effect"), [(0, 0), (1, 0.25)])
def test_a_fork_is_of_the_episode_that_it_claims_to_be(seed, effect):
    options = {"env_kwargs": {"desc": ["SFG", "FFF"], "is_slippery": False}, "budget": 3000}
    route = np.array([2, 2, 2, 3, 3, 3])
    found = ct.explain(
        "FrozenLake-v1", route, wrappers=[MovingHole], episode_seed=seed, **options, **QUIET
    )
    assert found.to_frame()["effect"][0] == effect


def test_a_counter_that_changes_nothing_costs_no_pairing():
    found = evaluate(partial(Jobs, lambda env: env.np_random.random() < 0.3), Hasty())
    assert found.failed_seeds and "made once" not in str(found.notes)


class Curriculum(Jobs):
    """After 1,500 episodes a third of the jobs are hard, which no attribute shows."""

    def step(self, action):
        is_done = self.resets <= 1500 or self.np_random.random() > 1 / 3 or action != 1
        return 0, 0.0, True, False, {"is_success": is_done}


@pytest.mark.slow
@pytest.mark.parametrize("baseline", [None, zero])
def test_an_environment_that_counts_is_played_in_one_copy(baseline):
    env = partial(Curriculum, bool)
    with ThreadPoolExecutor(2) as workers:
        workers.shutdown()  # It must not be used.
        options = {"baseline": baseline, "failure_tolerance": baseline and 0, "executor": workers}
        found = evaluate(env, Hasty(), episodes=3000, **options)
    assert "goes on counting" in str(found.notes) and not found.failed_seeds
    if baseline:
        assert found.verdict == "worse"
    else:
        assert found.performance().failed == pytest.approx(plain_loop(env(), 3000), abs=0.02)
