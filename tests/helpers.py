import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import pandas as pd
from onnx import TensorProto, helper, numpy_helper

ROOT = Path(__file__).parents[1]
LAKE_POLICY = f"{ROOT / 'data' / 'frozen_lake_policy.py'}:act"
LAKE = ["--env", "FrozenLake-v1", "--policy", LAKE_POLICY]
CLI = [sys.executable, "-m", "causaltraj"]


def cli(*arguments, **options):
    return subprocess.run([*CLI, *map(str, arguments)], capture_output=True, text=True, **options)


def one_step_table(state, followed, reward, propensity=0.5, **columns):
    """Episodes of a single decision each."""
    core = {"state": state, "followed_policy": followed, "propensity": propensity, "reward": reward}
    return pd.DataFrame({"episode": np.arange(len(followed)), "step": 0} | core | columns)


def by_state(result):
    return result.to_frame().set_index("state").sort_index()


def linear_onnx(path, weights, output="logits", input_name="obs", batch="batch"):
    weights = np.asarray(weights, np.float32)
    graph = helper.make_graph(
        [helper.make_node("MatMul", [input_name, "weights"], [output])],
        "linear",
        [helper.make_tensor_value_info(input_name, TensorProto.FLOAT, [batch, len(weights)])],
        [helper.make_tensor_value_info(output, TensorProto.FLOAT, [batch, weights.shape[1]])],
        [numpy_helper.from_array(weights, "weights")],
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path
    )
    return path


class Counter(gym.Env):
    """Observes the step number, and pays the sum of the action."""

    observation_space = gym.spaces.Discrete(100)

    def __init__(self, action_space=None, length=5):
        self.action_space, self.length = action_space or gym.spaces.Discrete(3), length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return 0, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        return self.time, float(np.sum(action)), self.time == self.length, False, {}


class Unseeded(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.random.default_rng().random(), *rest


class Turns(Counter):
    """Only the action that has the step's number, modulo 3, and the next are legal."""

    def action_masks(self):
        return np.arange(3) != (self.time + 2) % 3

    def step(self, action):
        assert self.action_masks()[action]
        return super().step(action)


class Road(Counter):
    """Action 0 cashes 1 and ends it. Action 1 starts a road that pays a little, then `end`."""

    observation_space = gym.spaces.Discrete(2)

    def __init__(self, length, end):
        super().__init__(gym.spaces.Discrete(2), length)
        self.end = end

    def step(self, action):
        if not self.time and not action:
            return 0, 1.0, True, False, {}
        self.time += 1
        done = self.time == self.length
        return 1, self.end if done else 0.1, done, False, {}


class Chain(Counter):
    """Observes the step number. Of its two actions, `pay(env, step, action)` is the reward."""

    def __init__(self, length, pay):
        super().__init__(gym.spaces.Discrete(2), length)
        self.observation_space = gym.spaces.Discrete(length + 1)
        self.pay = pay

    def step(self, action):
        reward = float(self.pay(self, self.time, action))
        self.time += 1
        return self.time, reward, self.time == self.length, False, {}


def zero(observation):
    return 0


def quarter_of(seed):
    """Streams that choose draw from quarters 0 and 1, confirmations from 2, measurements from 3."""
    return (seed * 0x9E3779B97F4A7C15 >> 62) & 3
