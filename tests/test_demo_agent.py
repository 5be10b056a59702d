import gymnasium as gym
import numpy as np

import causaltraj as ct
from benchmarks.cases import LAVA
from causaltraj.agents.__init__ import lava
from causaltraj.core.caches import BoundedCache
from causaltraj.tasks.minigrid_cache import install_view_cache


def test_the_packaged_agent_is_small_and_competent():
    env, policy, returns = gym.make(LAVA), ct.load_policy(lava, stochastic=True), []
    install_view_cache(env, BoundedCache())
    for seed in range(500):
        (observation, _), done = env.reset(seed=seed), False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            done = terminated or truncated
        returns.append(reward)
    assert np.mean(returns) >= 0.8
    assert lava.stat().st_size < 500_000
