"""Published agents for tasks with floats and pixels. docs/results.md gives their sources.

They are not part of the project: pass the folder that holds them as ONNX files, and the
RL Zoo's archives under zoo/ALGORITHM/.
"""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np


def pong():
    env = gym.make("ale_py:ALE/Pong-v5", frameskip=1, repeat_action_probability=0)
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)


# By name: the environment, the file, and further options of the system.
AGENTS = {
    "cartpole": ("CartPole-v1", "cartpole-ppo.onnx", {}),
    "pendulum": ("Pendulum-v1", "pendulum-ppo.onnx", {}),
    "lunarlander": ("LunarLander-v3", "lunarlander-ppo.onnx", {}),
    "lunarlander-dqn": ("LunarLander-v3", "lunarlander-dqn.onnx", {}),
    "lunarlander-a2c": ("LunarLander-v3", "lunarlander-a2c.onnx", {}),
    "lunarlander-trpo": ("LunarLander-v3", "zoo/trpo/LunarLander-v2.zip", {}),
    "lunarlander-qrdqn": ("LunarLander-v3", "zoo/qrdqn/LunarLander-v2.zip", {}),
    "continuous-a2c": ("LunarLanderContinuous-v3", "zoo/a2c/LunarLanderContinuous-v2.zip", {}),
    "bipedalwalker": ("BipedalWalker-v3", "bipedalwalker-ppo.onnx", {}),
    "hopper": ("Hopper-v5", "hopper-ppo.onnx", {}),
    "pong": (pong, "pong-dqn.onnx", {"max_steps": 600}),
    "lava": ("MiniGrid-LavaCrossingS9N1-v0", "lava-crossing-ppo.onnx", {"stochastic": True}),
}


def arguments(description, default_names):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="the folder of the agents' ONNX files")
    parser.add_argument(
        "names", nargs="*", default=default_names, help=f"any of {', '.join(AGENTS)}"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    return parser.parse_args()


def plain_loop(env_id, policy, episodes):
    """The mean return and the share of failures, on seeds that no verb was given."""
    env = gym.make("minigrid:" * ("MiniGrid" in env_id) + env_id)
    returns = np.zeros(episodes)
    failures = 0
    for seed in range(episodes):
        observation, _ = env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            returns[seed] += reward
        if env_id.startswith(("LunarLander", "BipedalWalker")):
            failures += reward == -100
        else:
            failures += reward == 0 if "MiniGrid" in env_id else terminated
    return returns.mean(), failures / episodes
