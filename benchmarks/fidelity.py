"""The fidelity score of StateMask and RICE, for the gate and for random windows.

The window of l steps with the highest mean importance, in an episode of L steps, gets random
actions. With d the mean absolute change in return, the score is log(d / d_max) - log(l / L).
"""

import warnings

import gymnasium as gym
import numpy as np
import pandas as pd
from scipy import special

import causaltraj as ct
from benchmarks.agents import AGENTS, arguments

SHARES, EPISODES = (0.1, 0.2, 0.3, 0.4), 40


def play(env, policy, seed, window=range(0)):
    (observation, _), seen, total, done = env.reset(seed=seed), [], 0, False
    env.action_space.seed(seed)
    while not done:
        action = env.action_space.sample() if len(seen) in window else policy(observation)
        seen.append(observation)
        observation, reward, terminated, truncated, _ = env.step(action)
        total, done = total + reward, terminated or truncated
    return total, seen


def scores(name, folder, seed):
    """d_max is the gap between the policy's mean return and that of random play."""
    env_id, file, _ = AGENTS[name]
    env, policy, rng = gym.make(env_id), ct.load_policy(folder / file), np.random.default_rng(seed)
    gate = ct.regularize(env_id, policy, eval_episodes=2, seed=seed, progress=False)
    changes, gaps = [], []
    for episode in range(seed * EPISODES, (seed + 1) * EPISODES):
        own, seen = play(env, policy, episode)
        gaps.append(own - play(env, policy, episode, range(10**9))[0])
        importance = special.expit(gate.score(seen))
        for share in SHARES:
            length = max(1, round(share * len(seen)))
            means = np.convolve(importance, np.ones(length), "valid")
            for method, start in (("gate", means.argmax()), ("random", rng.integers(len(means)))):
                changed = play(env, policy, episode, range(start, start + length))[0]
                changes.append({"method": method, "share": share, "d": abs(own - changed)})
    d = pd.DataFrame(changes).pivot_table("d", "method", "share")
    return np.log(d / np.mean(gaps)) - np.log(SHARES)


def main():
    warnings.simplefilter("ignore", ct.CausalTrajWarning)  # The gate's own curves are not used.
    given = arguments(__doc__, ["cartpole", "pendulum", "lunarlander", "hopper"])
    for name in given.names:
        mean = sum(scores(name, given.folder, seed) for seed in given.seeds) / len(given.seeds)
        print(f"\n{name}\n{mean.round(2).to_string()}", flush=True)


if __name__ == "__main__":
    main()
