"""Worlds with planted interactions, whose true values come from trying every combination."""

from itertools import combinations, permutations, product

import gymnasium as gym
import numpy as np
import pandas as pd

import causaltraj as ct

N_STATES = 6
# The return, from whether the policy acted in each state. State 2 adds 0.5, and 3 to 5 are idle.
PAYOFFS = {
    "either": lambda x: 1.0 * (x[0] | x[1]) + 0.5 * x[2],
    "both": lambda x: 1.0 * (x[0] & x[1]) + 0.5 * x[2],
    "xor": lambda x: 1.0 * (x[0] ^ x[1]) + 0.5 * x[2],
    "additive": lambda x: 1.0 * x[0] + 0.7 * x[1] + 0.5 * x[2],
    # State 1 is reached only by following the policy in state 0.
    "gated": lambda x: 1.0 * x[0] * (0.5 + x[1]) + 0.5 * x[2],
}
TRUE_EDGES = {
    world: {("coin:0", "outcome"), ("coin:1", "outcome"), ("coin:2", "outcome")}
    for world in PAYOFFS
}
TRUE_EDGES["gated"] = {
    ("coin:0", "visit:1"),
    ("visit:1", "outcome"),
    ("coin:1", "outcome"),
    ("coin:2", "outcome"),
}


def planted_log(world, episodes, seed, rate=0.2, noise=0.5, n_states=N_STATES):
    rng = np.random.default_rng(seed)
    followed = rng.random((episodes, n_states)) >= rate
    outcome = PAYOFFS[world](followed.T) + rng.normal(0, noise, episodes)
    episode, state = np.divmod(np.arange(followed.size), n_states)
    reward = np.where(state == n_states - 1, outcome[episode], 0)
    table = pd.DataFrame({"episode": episode, "state": state, "reward": reward})
    table = table.assign(followed_policy=followed.ravel(), propensity=1 - rate)
    if world == "gated":
        table = table[(state != 1) | followed[episode, 0]]
    return ct.convert(table.assign(step=table.groupby("episode").cumcount()))


def true_interactions(world, rate=0.2):
    """By the set of two keys."""
    coins = np.array(list(product([False, True], repeat=N_STATES))).T
    chance, returns = np.where(coins, 1 - rate, rate).prod(axis=0), PAYOFFS[world](coins)
    signed = np.where(coins, 1 / (1 - rate), -1 / rate)
    return {
        frozenset((str(a), str(b))): np.sum(chance * returns * signed[a] * signed[b])
        for a, b in combinations(range(N_STATES), 2)
    }


def true_shapley(world):
    values, orders = np.zeros(N_STATES), list(permutations(range(N_STATES)))
    for order in orders:
        kept = np.tril(np.ones((N_STATES + 1, N_STATES), bool), -1)[:, np.argsort(order)]
        values[list(order)] += np.diff(PAYOFFS[world](kept.T)) / len(orders)
    return values


class Planted(gym.Env):
    """Action 1 is the policy's. Use it with the default action 0."""

    observation_space, action_space = gym.spaces.Discrete(N_STATES + 1), gym.spaces.Discrete(2)

    def __init__(self, world):
        self.world = world

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.acted = 0, np.zeros(N_STATES, bool)
        return 0, {}

    def step(self, action):
        self.acted[self.state] = action
        self.state += 1 + int(self.world == "gated" and self.state == 0 and not action)
        done = self.state == N_STATES
        reward = PAYOFFS[self.world](self.acted) + self.np_random.normal(0, 0.5) if done else 0.0
        return self.state, reward, done, False, {}
