"""A drone that must land on a pad in gusts, as a vector simulator, and two pilots for it."""

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

SECONDS, STEPS = 0.1, 80
PAD, SOFT = 0.5, 0.7  # the pad's half width in m, and the fastest safe touchdown in m/s


class Drone(VectorEnv):
    """It sees x, height, x_speed and climb, in m and m/s. It sets a sideways and an upward push."""

    def __init__(self, num_envs=64, wind=0.5):
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.num_envs = num_envs
        self.wind = wind
        self.single_observation_space = gym.spaces.Box(-np.inf, np.inf, (4,))
        self.single_action_space = gym.spaces.Box(-1, 1, (2,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self._starts()
        self.time = np.zeros(self.num_envs, int)
        self.is_over = np.zeros(self.num_envs, bool)
        return self.seen(), {}

    def step(self, actions):
        gusts = self.np_random.normal(0, 3 * self.wind, (self.num_envs, 2))
        self.state[:, 2:] += SECONDS * (3 * np.clip(actions, -1, 1) + gusts)
        self.state[:, :2] += SECONDS * self.state[:, 2:]
        self.state[self.is_over] = self._starts()[self.is_over]
        self.time = np.where(self.is_over, 0, self.time + 1)

        x, height, _, climb = self.state.T
        is_down = height <= 0
        has_landed = is_down & (np.abs(x) < PAD) & (climb > -SOFT)
        is_late = ~is_down & (self.time == STEPS)
        rewards = np.where(self.is_over, 0, 100 * has_landed - 0.2)
        self.is_over = is_down | is_late
        return self.seen(), rewards, is_down, is_late, {"success": has_landed}

    def seen(self):
        return self.state.astype(np.float32)

    def _starts(self):
        return self.np_random.uniform([-2, 3, -1, 0], [2, 5, 1, 0], (self.num_envs, 4))


class Port(Drone):
    """The same drone in a second simulator, whose author had other conventions."""

    def step(self, actions):
        return super().step(np.asarray(actions) * [-1, 1])

    def seen(self):
        return (self.state * [1, 1, 100, 100]).astype(np.float32)


def one_drone():
    """With one lane, episodes have seeds and can be replayed."""
    return Drone(num_envs=1)


def flying(touchdown):
    def act(observations):
        x, height, x_speed, climb = observations.T
        wanted = -np.minimum(touchdown + 0.6 * height, 1.5)
        return np.column_stack([-1.2 * x - 1.1 * x_speed, 1.5 * (wanted - climb)]).clip(-1, 1)

    act.batched = True
    return act


pilot = flying(touchdown=0.4)
hasty = flying(touchdown=0.5)
