import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import causaltraj as ct
from benchmarks.cases import balance_pole
from tests.helpers import Counter, Turns


class Uneven(Counter):
    """Half of the episodes take 2 steps and half take 40. The reward tells the step and action."""

    def reset(self, *, seed=None, options=None):
        found = super().reset(seed=seed)
        self.length = self.np_random.choice([2, 40])
        return found

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, 10 * observation + reward, *rest


def drive(envs, steps, mode=None, act=lambda seen: np.ones(len(seen), int)):
    seen, _ = envs.reset(seed=0)
    for _ in range(steps):
        seen, _, terminated, truncated, _ = envs.step(act(seen))
        if mode is AutoresetMode.DISABLED and (ended := terminated | truncated).any():
            seen, _ = envs.reset(options={"reset_mask": ended})


def assert_rows_are_true(log):
    steps = log.steps
    assert (steps["reward"] == 10 * (steps["step"] + 1) + steps["action"]).all()
    assert (steps["state"] == steps["step"].astype(str)).all() and (
        steps["policy_action"] == 1
    ).all()
    assert set(steps.groupby("episode").size()) == {2, 40}
    assert steps["terminated"].sum() == log.n_episodes
    assert steps["followed_policy"].mean() == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_autoreset_mode_gives_whole_episodes_with_no_bias(mode, tmp_path):
    copies = SyncVectorEnv([Uneven] * 1000, autoreset_mode=mode)
    envs = ct.VectorRecorder(copies, tmp_path, design="step", seed=0)
    drive(envs, 70, mode)
    with pytest.warns(ct.CausalTrajWarning, match="kept apart"):
        envs.close()
    log = ct.read_log(tmp_path)
    assert_rows_are_true(log)
    left_over = pd.read_parquet(tmp_path / "left-over")
    everything = (len(log.steps) + len(left_over)) / (
        log.n_episodes + left_over["episode"].nunique()
    )
    # About 2,000 episodes give the mean length a standard error of 0.5.
    assert len(log.steps) / log.n_episodes == pytest.approx(21, abs=1.5)
    assert everything < 17


@pytest.mark.sb3
def test_a_stable_baselines_vec_env_stays_one(tmp_path):
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    with ct.VectorRecorder(
        vec_env.DummyVecEnv([Uneven] * 20), tmp_path, design="step", seed=0
    ) as envs:
        assert isinstance(envs, vec_env.VecEnv)
        envs.seed(0)
        envs.reset()
        for _ in range(200):
            _, rewards, _, infos = envs.step(np.ones(20, int))
            assert [info["action"] for info in infos] == list(rewards % 10)
    assert_rows_are_true(ct.read_log(tmp_path))


def test_state_coins_hold_for_an_episode_and_masks_are_kept(tmp_path):
    copies = SyncVectorEnv([lambda: Turns(length=6)] * 8, autoreset_mode=AutoresetMode.SAME_STEP)
    options = {"action_mask": True, "abstraction": lambda step: step % 2, "mutation_rate": 0.5}
    for _ in range(2):
        with ct.VectorRecorder(copies, tmp_path, **options, seed=0) as envs:
            drive(envs, 120, act=lambda seen: seen % 3)
    steps = ct.read_log(tmp_path).steps
    coins = steps.groupby(["episode", "state"])["followed_policy"]
    assert steps["episode"].nunique() == 320 and coins.nunique().max() == 1
    assert (steps["propensity"].eq(0.5) == (steps["step"] < 2)).all()
    assert coins.first().mean() == pytest.approx(0.5, abs=0.08)


def test_a_bad_reward_costs_only_its_own_episode(tmp_path):
    class Broken(Counter):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, np.nan if observation == 2 else reward, *rest

    with ct.VectorRecorder(SyncVectorEnv([Counter, Broken]), tmp_path) as envs:
        drive(envs, 1)
        with pytest.raises(ct.InputError, match="Copy 1"):
            envs.step([1, 1])
        with pytest.raises(ct.InputError, match="one for each"):
            envs.step([1, 7])
        for _ in range(3):
            envs.step([1, 1])
    assert len(ct.read_log(tmp_path).steps) == 5


@pytest.mark.slow
def test_side_by_side_recordings_give_rules_that_prune_in_the_simulator(tmp_path):
    for name in "ab":
        with ct.VectorRecorder(
            gym.make_vec("CartPole-v1", 64),
            tmp_path / name,
            design="step",
            mutation_rate=0.6,
            seed=ord(name),
        ) as envs:
            drive(envs, 900, act=lambda seen: np.array(list(map(balance_pole, seen))))
    joined = ct.read_log([tmp_path / "a", tmp_path / "b"])
    keys = ct.collect(
        "CartPole-v1", balance_pole, episodes=1, abstraction_from=joined, design="step"
    )
    assert keys.steps["state"][0] in set(joined.states["state"])
    log = ct.convert(joined, abstraction="rules:6")
    curves = ct.prune(log, "CartPole-v1", balance_pole, methods=["auto"], eval_episodes=5)
    assert "pole_" in log.states["state"][0]
    # Half of the steps, picked at random, would keep about a fifth of the lead.
    assert curves.to_frame().query("steps_fraction < 0.5")["recovered"].max() > 0.4


def test_the_plain_recorder_points_to_the_vector_recorder(tmp_path):
    with pytest.raises(ct.InputError, match="VectorRecorder"):
        ct.Recorder(gym.make_vec("CartPole-v1", 2), tmp_path / "log")
