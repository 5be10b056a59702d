from functools import partial

import gymnasium as gym
import minigrid.wrappers as wrappers
import numpy as np
import pandas as pd
import pytest
from minigrid.core.world_object import Ball
from minigrid.envs import EmptyEnv
from minigrid.minigrid_env import MiniGridEnv

import causaltraj as ct
from benchmarks.cases import LAVA, OWN_AGENT
from causaltraj.core import caches
from causaltraj.tasks.minigrid_cache import install_view_cache


def one_id_per_family():
    """Wave-function-collapse levels are left out: MiniGrid's wheel lacks their pattern files."""
    specs = [spec for spec in gym.registry.values() if str(spec.entry_point).startswith("minigrid")]
    return list(
        {s.entry_point: s.id for s in reversed(specs) if "wfc" not in s.entry_point}.values()
    )


def assert_same_logs(env, episodes=2, **options):
    def busy(observation):
        return int(np.frombuffer(str(caches.fingerprint(observation)).encode(), np.uint8).sum() % 3)

    options |= {"abstraction": "exact", "design": "step", "mutation_rate": 0.7, "max_steps": 40}
    fast, plain = (
        ct.collect(env, busy, episodes=episodes, fast_path=fast, progress=False, **options)
        for fast in (True, False)
    )
    pd.testing.assert_frame_equal(fast.steps, plain.steps)


@pytest.mark.parametrize("env_id", one_id_per_family())
def test_every_family_gives_the_plain_table(env_id):
    assert_same_logs(env_id)


@pytest.mark.parametrize(
    "wrapper",
    [
        wrappers.ImgObsWrapper,
        wrappers.FullyObsWrapper,
        wrappers.OneHotPartialObsWrapper,
        wrappers.RGBImgPartialObsWrapper,
        wrappers.SymbolicObsWrapper,
        partial(wrappers.ViewSizeWrapper, agent_view_size=5),
    ],
)
def test_observation_wrappers(wrapper):
    assert_same_logs("MiniGrid-DoorKey-5x5-v0", wrappers=[wrapper])


class Repainting(EmptyEnv):
    def step(self, action):
        self.grid.get(0, 1).color = ["red", "grey"][self.step_count % 2]
        return super().step(action)


class Blinking(Ball):
    def encode(self):
        self.blinks = getattr(self, "blinks", 0) + 1
        return 6, self.blinks % 2, 0


class OwnObject(EmptyEnv):
    def _gen_grid(self, width, height):
        super()._gen_grid(width, height)
        self.put_obj(Blinking(), 2, 2)


class OwnDrawing(EmptyEnv):
    def gen_obs(self):
        observation = super().gen_obs()
        observation["image"][0, 0, 0] = self.step_count
        return observation


class Scribbling(gym.ObservationWrapper):
    def observation(self, observation):
        observation["image"] += 1
        return observation


@pytest.mark.parametrize(
    "env", [Repainting, OwnObject, OwnDrawing, lambda size: Scribbling(EmptyEnv(size))]
)
def test_users_own_environments(env):
    assert_same_logs(lambda: env(size=5), episodes=4)


def test_doors_and_carried_keys_are_drawn_right():
    env, rng, seen = gym.make("MiniGrid-DoorKey-5x5-v0"), np.random.default_rng(0), set()
    install_view_cache(env, caches.BoundedCache())
    core = env.unwrapped
    for seed in range(15):
        env.reset(seed=seed)
        door = next(cell for cell in core.grid.grid if cell and cell.type == "door")
        for action in rng.integers(6, size=200):
            observation, _, done, _, _ = env.step(action)
            assert np.array_equal(observation["image"], MiniGridEnv.gen_obs(core)["image"])
            seen.add((door.encode()[2], core.carrying is not None))
            if done:
                break
    assert len(seen) == 6  # locked, closed and open, each with and without the key in hand


def test_views_are_drawn_once_and_tiny_caches_change_nothing(monkeypatch):
    options = {"episodes": 25, "stochastic": True, "env_seed": 0, "progress": False}
    plain = ct.collect(LAVA, OWN_AGENT, fast_path=False, **options).steps
    drawn, draw = [], MiniGridEnv.gen_obs_grid
    monkeypatch.setattr(MiniGridEnv, "gen_obs_grid", lambda env: drawn.append(1) or draw(env))
    pd.testing.assert_frame_equal(ct.collect(LAVA, OWN_AGENT, **options).steps, plain)
    assert len(drawn) <= 49 * 4 < len(plain)

    monkeypatch.setattr(caches, "MAX_ENTRIES", 3)
    pd.testing.assert_frame_equal(ct.collect(LAVA, OWN_AGENT, **options).steps, plain)
    cache = caches.BoundedCache()
    assert [cache.remember(n, n) for n in range(10)] == list(range(10)) and len(cache) <= 3
