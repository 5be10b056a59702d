import gc
import multiprocessing
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

import causaltraj as ct
from tests.helpers import ROOT, Counter


def play(env, seed=None):
    env.reset(seed=seed)
    while not env.step(0)[2]:
        pass


class Spoiled(Counter):
    """The fourth episode has a NaN reward."""

    episodes = 0

    def step(self, action):
        self.episodes += self.time == 0
        observation, reward, *rest = super().step(action)
        return observation, np.nan if (self.episodes, self.time) == (4, 2) else reward, *rest


def test_a_nan_reward_costs_only_its_own_episode(tmp_path):
    with ct.Recorder(Spoiled(), tmp_path) as env:
        for _ in range(3):
            play(env)
        with pytest.raises(ct.InputError, match=r"reward nan.*episode 3, step 1"):
            play(env)
        assert ct.read_log(tmp_path).n_episodes == 3
        play(env)
    assert list(ct.read_log(tmp_path).steps.groupby("episode").size()) == [5] * 4


@pytest.mark.parametrize(
    "ending",
    [
        "record()",
        "record(); raise KeyError",
        "import multiprocessing as mp; mp.get_context('fork').Process(target=record).start()",
    ],
)
def test_finished_episodes_survive_a_script_without_close(tmp_path, ending):
    script = (
        "import sys, gymnasium as gym, causaltraj as ct\n"
        "def record():\n"
        "    global env\n"
        "    env = ct.Recorder(gym.make('FrozenLake-v1', max_episode_steps=1), sys.argv[1])\n"
        "    for _ in range(7): env.reset(); env.step(0)\n"
    )
    subprocess.run([sys.executable, "-c", script + ending, tmp_path], cwd=ROOT, capture_output=True)
    assert ct.read_log(tmp_path).n_episodes == 7


def test_a_dropped_recorder_writes_and_frees_its_folder(tmp_path):
    for _ in range(2):
        play(ct.Recorder(Counter(), tmp_path))
        gc.collect()
    assert ct.read_log(tmp_path).n_episodes == 2


def test_recorders_throw_their_own_coins_unless_seeded_alike(tmp_path):
    def coins(name, **options):
        with ct.Recorder(Counter(), tmp_path / name, mutation_rate=0.5, **options) as env:
            for _ in range(12):
                play(env)
        return list(ct.read_log(tmp_path / name).steps["followed_policy"])

    first = coins("a")
    assert first != coins("b")
    assert first == coins("c", seed=ct.read_log(tmp_path / "a").settings["seed"])


@pytest.mark.parametrize("seed", [2**63 - 1, 2**64 - 1, 2**127 + 1])
def test_any_reset_seed_is_kept_exactly(tmp_path, seed):
    for seeds in ([5], [seed, None]):
        with ct.Recorder(gym.make("FrozenLake-v1", max_episode_steps=1), tmp_path) as env:
            for given in seeds:
                env.reset(seed=given)
                env.step(0)
    assert list(ct.read_log(tmp_path).episodes["seed"]) == [5, seed, None]
    assert ct.prune(tmp_path, "FrozenLake-v1", lambda _: 0, methods=["random"], eval_episodes=2)


def test_a_recorder_goes_on_after_close_and_in_a_fork(tmp_path):
    env = ct.Recorder(Counter(), tmp_path)
    play(env)
    env.close()
    child = multiprocessing.get_context("fork").Process(target=play, args=[env])
    child.start()
    child.join()
    play(env)
    env.close()
    assert ct.read_log(tmp_path).n_episodes == 3
