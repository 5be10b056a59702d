"""The one guard: what it takes for a failure, and what it lets through, in every verb."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import causaltraj as ct
from benchmarks.guard import (
    MENDS,
    SHAPINGS,
    Corridor,
    Course,
    ShapedCourse,
    bold,
    careful,
    confirms,
    passes,
    quick,
    stuck_at,
)
from causaltraj.rollout.outcomes import Outcomes, end_numbers
from causaltraj.rollout.service import Unfinished
from causaltraj.simulators.endings import Ending
from causaltraj.trials.result import TrialResult
from tests.helpers import Chain, Counter, zero

QUIET = {"progress": False}
evaluate = partial(ct.evaluate, **QUIET)


@pytest.mark.parametrize(
    "kind",
    [
        ("pay", "time limit", "ordinary", 0.0, 0.0),
        ("pay", "terminated", "ordinary", 0.3, 1.5),
        ("cost", "terminated", "penalty", 0.0, 1.5),
        ("cost", "time limit", "truncated", 0.3, 0.0),
        ("free", "bonus", "ordinary", 0.3, 0.0),
    ],
)
def test_six_points_of_unnamed_crashes_pass_neither_as_a_checkpoint_nor_as_a_patch(kind):
    env = partial(Course, *kind)
    assert evaluate(env, bold, baseline=careful, budget=100_000).verdict == "worse"
    faults = ct.debug(env, careful, budget=30_000, **QUIET)
    assert ct.PatchedPolicy(careful, faults)(2) == 0
    assert passes(env, careful, careful, 0)


@pytest.mark.slow
@pytest.mark.parametrize("shaping", SHAPINGS)
def test_a_crash_is_told_from_the_goal_amid_shaped_rewards(shaping):
    assert not passes(partial(ShapedCourse, shaping), bold, careful, 0)
    assert passes(partial(ShapedCourse, shaping), careful, careful, 0)


@pytest.mark.parametrize("cost", ["effort", "braking"])
def test_a_slightly_dearer_last_step_is_no_crash(cost):
    options, policy = MENDS[f"slow, with a cost of {cost}"]
    assert passes(partial(Corridor, **options), quick, policy, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("slow", "stuck at times", "always stuck, far door"),
        *("always stuck, with a bonus", "always stuck, free steps"),
    ],
)
def test_a_mend_passes_where_ending_early_is_the_goal(name):
    options, policy = MENDS[name]
    env = partial(Corridor, **options)
    assert passes(env, quick, policy, 0)
    assert "far" in name or confirms(env, policy, 0, 40_000)


def test_fewer_crashes_pass():
    for steps in ("pay", "cost"):
        env = partial(Course, steps, "time limit", "penalty", 0.3)
        assert evaluate(env, careful, baseline=bold, tolerance=4).verdict == "no worse"


def test_a_higher_last_reward_is_no_new_ending():
    env = partial(Chain, 3, lambda env, step, action: -2 + action * (step == 2))
    assert passes(env, lambda _: 1, zero, 0)


def test_the_result_says_what_it_took_for_a_failure_and_naming_changes_that():
    env = partial(Course, "cost", "terminated", "penalty")
    found = evaluate(env, bold, baseline=careful)
    assert "ends as “terminated with a penalty” in " in found.notes[0]
    assert "Taken for failures: “terminated with a penalty”" in str(found.notes)
    assert "--failure" in str(found.notes) and "Nobody said that this ending is" in str(found.notes)
    rise = found.to_frame().set_index(["policy", "measure"]).loc["difference"]
    assert rise["ci_low"]["terminated with a penalty"] > 0.02
    assert evaluate(env, bold, baseline=careful, failures=["timed out"]).verdict == "better"
    door = evaluate(Corridor, quick, baseline=stuck_at(5), failures=["timed out"])
    assert door.verdict == "better"


@pytest.mark.parametrize("failures", [["crash"], ["crash", "late"]])
def test_a_misspelled_failure_does_not_switch_the_guard_off(failures):
    def ending(observation, reward, terminated, truncated, info):
        return "crashed" if terminated else "late" if reward > 2.3 else "fine"

    env = partial(Course, noise=1.5)
    found = evaluate(env, bold, baseline=careful, ending=ending, failures=failures)
    assert found.verdict == "worse" and "Check the spelling" in str(found.notes)


class Outing(Counter):
    """At step 1, action 1 lingers to the time limit, 2 crashes and 0 goes on to the goal."""

    def __init__(self):
        super().__init__(gym.spaces.Discrete(3), 6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.lingers = False
        return int(self.np_random.integers(50)), {}

    def step(self, action):
        self.time += 1
        if self.time == 1 and action == 2:
            return 99, -1.0, True, False, {}
        self.lingers |= self.time == 1 and action == 1
        is_there = self.time == 3 and not self.lingers
        return 99, 5.0 * is_there, is_there, self.time == 6, {}


def test_a_crash_is_not_paid_for_by_fewer_time_outs():
    found = evaluate(Outing, lambda start: 2 * (start < 3), baseline=lambda start: int(start < 15))
    assert found.verdict == "worse" and "“terminated early” in " in found.notes[0]


class Cliffside(Counter):
    """Only those who keep walking reach the edge, so chance never falls."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.luck, self.stride = self.np_random.random(), 0
        return 0, {}

    def step(self, action):
        self.time += 1
        self.stride += action > 0
        has_fallen = self.stride == 12 and self.luck < 0.2 + 0.06 * (action == 2)
        return self.time, float(action > 0), has_fallen, self.time == 14, {}


def test_a_crash_that_only_a_trained_policy_reaches_is_still_guarded():
    assert evaluate(Cliffside, lambda _: 2, baseline=lambda _: 1).verdict == "worse"


def with_failures(failed):
    count = len(failed)
    ends = np.array([end_numbers(Ending("end", bool(one)), False, False) for one in failed])
    steps = np.zeros((1, count)), np.ones((1, count), bool), np.ones(count, int)
    return Outcomes.of_steps(*steps, ends, np.full(count, "end", object))


@pytest.mark.parametrize(("pairs", "discordant"), [(40, 0), (60, 0), (100, 0.02), (400, 0.1)])
def test_a_trial_of_fixed_size_seldom_clears_six_more_points(pairs, discordant):
    chances = [discordant, 0.94 - 2 * discordant, discordant + 0.06]
    draws = np.random.default_rng(0).choice([-1, 0, 1], (300, pairs), p=chances)
    results = [TrialResult(with_failures(d < 0), with_failures(d > 0)) for d in draws]
    assert np.mean([result.clears_guard for result in results]) <= 0.05
    equal = with_failures(np.zeros(pairs))
    assert TrialResult(equal, equal).clears_guard == (pairs > 51)
    assert not TrialResult(equal, equal, unfinished=Unfinished(0, 1000)).clears_guard


def test_a_patch_that_gains_waits_for_enough_episodes_to_clear_the_guard():
    env = partial(Chain, 100, lambda env, step, action: action * (step == 0))
    options = {"abstraction": lambda step: step == 0, **QUIET}
    faults = ct.debug(env, zero, budget=20_000, **options)
    assert faults.to_frame()["stage"][0] == "uncleared" and ct.PatchedPolicy(zero, faults)(0) == 0
    assert "cannot rule out a rise of 5 percentage points" in str(faults.notes)
    assert ct.debug(env, zero, budget=100_000, **options).to_frame()["confirmed"][0]


class Berth(gym.Env):
    """A wrong action at the last of ten steps ends the episode with no reward for that step."""

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Discrete(2)

    def look(self):
        self.seen = np.float32([self.np_random.uniform(-1, 1), self.time == 9])
        return self.seen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        is_right = bool(action == moor(self.seen))
        self.time += 1
        is_last = self.time == 10
        return self.look(), float(is_right), is_last and not is_right, is_last and is_right, {}


def moor(seen):
    return int(seen[1] > 0.5 and seen[0] > 0.7)


def test_a_program_is_enough_only_if_the_guard_shows_it():
    stump = ct.simplify(Berth, moor, leaves=1, budget=40_000, **QUIET)
    assert stump.to_frame()["recovered"].item() > 0.95 and stump.notes[0].startswith("No program")
    assert "it ends as “terminated” in 1" in stump.notes[0]
    few = ct.simplify(Berth, moor, leaves=1, recovered=0.5, max_steps=9, budget=10_000, **QUIET)
    assert few.notes[0].startswith("No program was shown") and "cannot rule out" in few.notes[0]
    whole = ct.simplify(Berth, moor, leaves=4, budget=60_000, **QUIET)
    assert whole.notes[0].startswith("A program of") and whole([0.9, 1]) == 1


def test_regularized_and_pruned_policies_are_guarded_too():
    env = partial(Chain, 4, lambda env, step, action: (action == 0) * (10 if step == 0 else 0.1))
    options = {"ending": lambda seen, reward, *_: "fine" if reward else "slip", **QUIET}
    gate = ct.regularize(env, zero, budget=3000, eval_episodes=50, **options)
    log = ct.collect(env, zero, episodes=200, **QUIET)
    curves = ct.prune(log, env, zero, methods=["auto"], **options)
    for result in (gate, curves):
        assert "clearly fails more often: it ends as “slip”" in str(result.notes)


@pytest.mark.slow
def test_nothing_passes_where_our_own_limit_ended_the_episodes(monkeypatch):
    monkeypatch.setattr("causaltraj.simulators.environments.FALLBACK_STEP_LIMIT", 5)
    env = partial(Chain, 8, lambda env, step, action: action * (step == 1) + (step == 0))
    for limit, is_passed in (({}, False), ({"max_steps": 5}, True)):
        verdict = evaluate(env, lambda _: 1, baseline=zero, **limit)
        faults = ct.debug(env, zero, budget=10_000, **limit, **QUIET)
        program = ct.simplify(env, lambda _: 1, budget=20_000, **limit, **QUIET)
        assert verdict.verdict == ("better" if is_passed else "undecided")
        assert faults.to_frame()["confirmed"].any() == is_passed
        assert program.notes[0].startswith("A program of") == is_passed
        for result in (verdict, faults, program):
            assert ("Nothing passes until" in str(result.notes)) != is_passed


class Maze(Counter):
    """From one start in forty, action 1 never gets out."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start = int(self.np_random.integers(40))
        return self.start, {}

    def step(self, action):
        is_out = self.start > 0 or action != 1
        return self.start, float(is_out), is_out, False, {"is_success": is_out}


def test_an_episode_that_the_budget_cut_off_is_named_and_blocks_a_pass():
    options = {"max_steps": 500_000, "budget": 20_000}
    alone = evaluate(Maze, lambda _: 1, **options)
    seed = int(alone.notes[0].partition("(seed ")[2].partition(")")[0])
    assert Maze().reset(seed=seed)[0] == 0 and "could still be as high" not in alone.notes[0]
    both = evaluate(Maze, lambda _: 1, baseline=zero, tolerance=1, failure_tolerance=1, **options)
    assert both.verdict == "undecided" and f"(seed {seed}) was still running" in str(both.notes)


def test_the_default_tolerance_is_small_beside_the_baselines_own_return():
    """Random play returns about -330, the baseline 10, and the policy 8."""

    class Harsh(Counter):
        def step(self, action):
            return 0, [10.0, 8.0, -1000.0][action], True, False, {}

    found = evaluate(Harsh, lambda _: 1, baseline=zero)
    assert (found.verdict, found.details.tolerance) == ("worse", 0.5)
    assert "5% of the baseline's return" in found.notes[1]


def test_every_pass_says_how_rare_a_loss_it_could_have_missed():
    found = evaluate(Course, careful, baseline=careful)
    assert found.verdict == "no worse" and "rarer than 1 in 85 episodes" in str(found.notes)


class Road(gym.Env):
    """A drive to a goal at a cost of 1 a step. Action 1 is twice as fast, and each has its risk."""

    observation_space = gym.spaces.Discrete(21)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, risks):
        self.risks = risks

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = int(self.np_random.integers(3))
        return self.place, {}

    def step(self, action):
        self.place += 1 + int(action)
        has_crashed = self.np_random.random() < self.risks[action]
        has_arrived = self.place >= 12 and not has_crashed
        return self.place, -1 + 3 * has_arrived, has_crashed or has_arrived, False, {}


@pytest.mark.parametrize(("risk", "verdict"), [(0.25, "worse"), (0.045, "better")])
def test_a_weak_baselines_usual_crash_is_not_taken_for_the_goal(risk, verdict):
    """It crashes in 65% of episodes, and the fast policy in 81% or in 23%."""
    road = partial(Road, (0.09, risk))
    found = ct.evaluate(road, lambda _: 1, baseline=lambda _: 0, budget=60_000, progress=False)
    assert found.verdict == verdict


class Run(Road):
    """Paid for its speed, and terminated after 15 steps or by a crash."""

    def step(self, action):
        self.place += 1
        has_ended = self.place >= 15 or self.np_random.random() < self.risks[action]
        return self.place, (1 + action) * self.np_random.uniform(0.7, 1.3), has_ended, False, {}


@pytest.mark.parametrize(("risk", "verdict"), [(0.025, "worse"), (0.001, "better")])
def test_steps_that_all_pay_more_make_no_new_ending(risk, verdict):
    run = partial(Run, (0.002, risk))
    found = ct.evaluate(run, lambda _: 1, baseline=lambda _: 0, budget=100_000, progress=False)
    assert found.verdict == verdict
