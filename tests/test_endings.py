"""Flags of success, stock tasks under wrappers, and episode monitors."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import causaltraj as ct
from tests.helpers import Chain, Counter, zero

QUIET = {"progress": False}
evaluate = partial(ct.evaluate, **QUIET)


def values(evaluation, side="policy"):
    return evaluation.to_frame().query("policy == @side").set_index("measure")["value"].to_dict()


class Shot(Counter):
    """It succeeds if the action is the start, and `report` makes the info of that."""

    def __init__(self, report):
        super().__init__(gym.spaces.Discrete(5))
        self.report = report

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start = int(self.np_random.integers(4))
        return self.start, {}

    def step(self, action):
        return 0, 0.0, True, False, self.report(action == self.start)


def in_a_vector(report):
    """Its vector wrapper keeps the single copy from being taken out."""
    same_step = gym.vector.AutoresetMode.SAME_STEP
    envs = gym.vector.SyncVectorEnv([partial(Shot, report)], autoreset_mode=same_step)
    return gym.vector.VectorWrapper(envs)


REPORTS = {
    "always": lambda hit: {"is_success": hit},
    "only on success": lambda hit: {"is_success": True} if hit else {},
    "as a float": lambda hit: {"success": float(hit)},
    "in the final info": lambda hit: {"success": False, "final_info": {"success": np.array([hit])}},
}


@pytest.mark.parametrize("make", [Shot, in_a_vector])
@pytest.mark.parametrize("report", REPORTS)
@pytest.mark.parametrize("failures", [None, ["did not succeed"], ["terminated"]])
def test_an_absent_flag_is_no_success(make, report, failures):
    found = evaluate(partial(make, REPORTS[report]), zero, episodes=60, failures=failures)
    starts = [Shot(None).reset(seed=seed)[0] for seed in found.failed_seeds]
    assert values(found)["failed"] == len(starts) / 60 == pytest.approx(0.75, abs=0.15)
    assert 0 not in starts and values(found)["succeeded"] == pytest.approx(1 - len(starts) / 60)


def test_a_policy_that_never_sees_the_flag_fails_always():
    found = evaluate(partial(Shot, REPORTS["only on success"]), lambda _: 4, baseline=zero)
    assert (found.verdict, values(found)["failed"]) == ("worse", 1)


def changing(change):
    class Changed(gym.Wrapper):
        def step(self, action):
            observation, reward, terminated, truncated, info = self.env.step(action)
            return observation, *change(reward, terminated, truncated), info

    return Changed


@pytest.mark.parametrize(
    ("env", "action", "change", "ending", "failed"),
    [
        ("CliffWalking-v1", 1, lambda r, *_: (r, r < -10, False), "terminated", np.nan),
        ("CartPole-v1", 0, lambda r, *_: (r, False, True), "truncated", np.nan),
        ("CartPole-v1", 0, lambda r, ended, cut: (r, False, cut), "timed out", np.nan),
        ("CartPole-v1", 0, lambda r, *flags: (2 * r, *flags), "fell", 1),
        ("Blackjack-v1", 1, lambda r, *flags: (r + 2, *flags), "lost", 1),
        ("MiniGrid-Empty-5x5-v0", 0, lambda r, *_: (1.0, True, False), "terminated", np.nan),
        ("Taxi-v4", 0, lambda *signals: signals, "timed out", 1),
    ],
)
@pytest.mark.filterwarnings("ignore:.*already returned terminated")
def test_a_stock_ending_is_named_only_if_the_task_caused_it(env, action, change, ending, failed):
    found = values(evaluate(env, lambda _: action, wrappers=[changing(change)], episodes=3))
    del found["return"]
    np.testing.assert_equal(found, {"failed": failed, ending: 1})


def paying():
    return Chain(4, lambda env, step, action: 2 + 3 * action + env.np_random.random())


class Reporting(gym.Wrapper):
    """A monitor of the user's own, which also clips."""

    def reset(self, **options):
        self.total = 0
        return self.env.reset(**options)

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.total += reward
        info = {"episode": {"r": self.total}} if terminated else {}
        return (
            observation,
            min(reward, 1),
            terminated,
            truncated or (action == 1 and self.cuts),
            info,
        )

    cuts = False


def clipped():
    return gym.wrappers.ClipReward(gym.wrappers.RecordEpisodeStatistics(paying()), -1, 1)


@pytest.mark.parametrize("env", [clipped, lambda: Reporting(paying())])
def test_a_monitors_return_is_the_one_that_counts(env):
    found = evaluate(env, zero, baseline=lambda _: 1, budget=20_000)
    assert found.verdict == "worse" and "episode monitor" in str(found.notes)
    assert values(found, "difference")["return"] == pytest.approx(-12)
    faults = ct.debug(env, zero, budget=10_000, **QUIET)
    assert faults.return_after - faults.return_before == pytest.approx(12)


def test_a_monitor_also_counts_where_the_step_limit_comes_first():
    assert values(evaluate(clipped, zero, max_steps=2))["return"] == pytest.approx(5, abs=0.1)
    plain = evaluate(lambda: gym.wrappers.RecordEpisodeStatistics(paying()), zero, episodes=40)
    assert "monitor" not in str(plain.notes)


def test_returns_with_and_without_a_monitors_word_are_not_mixed():
    cutting = type("Cutting", (Reporting,), {"cuts": True})
    with pytest.raises(ct.InputError, match="some episodes end without it"):
        evaluate(lambda: cutting(paying()), zero, baseline=lambda _: 1)


def test_a_recorded_log_is_pruned_by_the_rewards_that_it_holds(tmp_path):
    with ct.Recorder(clipped(), tmp_path) as env:
        for _ in range(20):
            env.reset()
            while not env.step(1)[2]:
                pass
    curves = ct.prune(tmp_path, clipped, lambda _: 1, methods=["random"], eval_episodes=5, **QUIET)
    assert set(curves.to_frame()["original_return"]) == {4}
