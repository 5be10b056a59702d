"""A shop's stockroom over four weeks, as a vector simulator, and a reordering rule with a flaw."""

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

DAYS, SHELF = 28, 60
FEATURES = ["weekday", "stock", "temperature"]
ACTIONS = ["wait", "order a box", "order a pallet"]
ORDERS = np.array([0, 10, 25])
DEMAND = np.array([5, 5, 5, 5, 6, 22, 6])  # from Monday, which is 0


class Stockroom(VectorEnv):
    """Orders arrive overnight. The temperature affects nothing."""

    def __init__(self, num_envs=1024):
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.num_envs = num_envs
        self.single_observation_space = gym.spaces.Box(-SHELF, SHELF, (len(FEATURES),))
        self.single_action_space = gym.spaces.Discrete(len(ACTIONS))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = 0
        self.stock = self.np_random.integers(5, 20, self.num_envs)
        return self._observations(), {}

    def step(self, actions):
        no = np.zeros(self.num_envs, bool)
        if self.day == DAYS:
            return self.reset()[0], np.zeros(self.num_envs), no, no, {}
        demand = self.np_random.poisson(DEMAND[self.day % 7], self.num_envs)
        sold = np.minimum(demand, self.stock)
        ordered = ORDERS[np.asarray(actions)]
        self.stock = np.minimum(self.stock - sold + ordered, SHELF)
        self.day += 1
        profit = 3 * sold - ordered - 2 * (ordered > 0) - 0.2 * self.stock
        return self._observations(), profit, no, no | (self.day == DAYS), {}

    def _observations(self):
        weekday = np.full(self.num_envs, self.day % 7)
        temperature = self.np_random.normal(15, 5, self.num_envs)
        return np.column_stack([weekday, self.stock, temperature]).astype(np.float32)


def reorder(observations):
    """It takes no notice of Saturday's rush."""
    return 1 * (observations[:, 1] < 12)


reorder.batched = True
