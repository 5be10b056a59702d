"""Agents and tasks with exact values, shared by the benchmarks and the tests."""

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd

import causaltraj as ct
from benchmarks.exact import Task, minigrid_task, toy_text_task
from causaltraj.policies.actors import actor_for
from causaltraj.states.catalogue import built_in

LAVA = "MiniGrid-LavaCrossingS9N1-v0"
OWN_AGENT = str(Path(ct.__file__).parent / "agents" / "lava-crossing.onnx")


class TablePolicy:
    pure = True

    def __init__(self, actions):
        self.actions = [int(action) for action in actions]

    def __call__(self, state):
        return self.actions[state]


@dataclass(frozen=True, eq=False)
class Case:
    env: str
    policy: object
    options: dict
    task: Task
    table: np.ndarray  # the policy as [states, actions] probabilities

    def collect(self, episodes, seed, **options):
        options = {"mutation_rate": 0.2} | self.options | options
        return ct.collect(
            self.env, self.policy, episodes=episodes, seed=seed, progress=False, **options
        )

    @cached_property
    def ends(self):
        """The returns of the default everywhere and of the policy everywhere."""
        return self.task.value(self.task.uniform), self.task.value(self.table)

    def curve(self, order, shares):
        """Exact (recovered, steps on policy) when the first `shares` of `order` are kept."""
        place = {key: index for index, key in enumerate(order)}
        rank = np.array([place.get(key, len(order)) for key in self.task.keys])
        points = [self.task.pruned(self.table, rank < round(s * len(order))) for s in shares]
        values, steps = np.transpose(points)
        return (values - self.ends[0]) / (self.ends[1] - self.ends[0]), steps


@cache
def toy_case(env_id):
    task = toy_text_task(gym.make(env_id))
    table = task.greedy_policy(0.99)
    return Case(env_id, TablePolicy(table.argmax(axis=1)), {}, task, table)


@cache
def lava_case(agent=OWN_AGENT, abstraction="minigrid-view", env_seed=None, stochastic=True):
    seeds = range(20_000) if env_seed is None else [env_seed]
    task = minigrid_task(LAVA, seeds, built_in(abstraction).key_function())
    actor = actor_for(ct.load_policy(agent), None, stochastic)
    outputs = actor.outputs(task.observations, [])
    table = np.diff(outputs, prepend=0, append=1) if stochastic else np.eye(7)[outputs]
    options = {"stochastic": stochastic, "abstraction": abstraction, "env_seed": env_seed}
    return Case(LAVA, agent, options, task, table)


def balance_pole(observation):
    return int(observation[2] + 0.5 * observation[3] + 0.05 * observation[1] > 0)


def state_design_truth(case, mutation_rate):
    """By key, the `state` design's estimand, summed over every way that the coins can fall."""
    task = case.task
    live = np.flatnonzero(task.occupancy(task.uniform).sum(axis=0) > 0)
    moves = task.moves.toarray().reshape(*case.table.shape, -1)[live][:, :, live]
    coins = np.array(list(product([False, True], repeat=len(live))))
    chance = np.where(coins, 1 - mutation_rate, mutation_rate).prod(axis=1)
    policies = np.where(coins[:, :, None], case.table[live], task.uniform[live])
    step = np.einsum("csa,sat->cst", policies, moves)
    reward = (policies * task.rewards[live]).sum(axis=2)
    values = [np.zeros(coins.shape)]
    for _ in task.reward_scale:
        values.append(reward + np.einsum("cst,ct->cs", step, values[-1]))
    # arriving[c, target, s]: the chance of being in s without having visited the target before
    arriving = np.tile(task.start[live], (len(coins), len(live), 1))
    diagonal, reached, gained = np.arange(len(live)), 0, 0
    for value in values[:0:-1]:
        first = arriving[:, diagonal, diagonal] * chance[:, None]
        reached, gained = reached + first, gained + first * value
        arriving[:, diagonal, diagonal] = 0
        arriving = arriving @ step
    policy, default = ((gained * arm).sum(0) / (reached * arm).sum(0) for arm in (coins, ~coins))
    return dict(zip(task.keys[live].tolist(), policy - default, strict=True))


def simulated_state_truth(case, mutation_rate, episodes, seed):
    """The same by simulation, for tasks with deterministic moves and too many states."""
    task, rng, batch = case.task, np.random.default_rng(seed), 20_000
    n_actions, (names, key_of_state) = (
        case.table.shape[1],
        np.unique(task.keys, return_inverse=True),
    )
    next_state = np.full(task.rewards.size, -1)
    next_state[task.moves.tocoo().row] = task.moves.tocoo().col
    cuts, sums, counts = case.table.cumsum(axis=1)[:, :-1], 0, 0
    for _ in range(episodes // batch):
        arm = np.zeros((batch, len(names)), np.int8)  # 1 for the policy, 2 for the default
        alive, total, first_visits = np.arange(batch), np.zeros(batch), []
        state = rng.choice(len(task.start), batch, p=task.start)
        for scale in task.reward_scale:
            key = key_of_state[state]
            new = arm[alive, key] == 0
            where = alive[new], key[new]
            arm[where] = 1 + (rng.random(new.sum()) < mutation_rate)
            first_visits.append((alive[new], 2 * key[new] + arm[where] - 1, total[alive[new]]))
            draw = rng.random(len(alive))
            chosen = (cuts[state] < draw[:, None]).sum(axis=1)
            action = np.where(arm[alive, key] == 1, chosen, (draw * n_actions).astype(int))
            total[alive] += scale * task.rewards[state, action]
            state = next_state[state * n_actions + action]
            alive, state = alive[state >= 0], state[state >= 0]
        episode, cell, before = map(np.concatenate, zip(*first_visits, strict=True))
        sums = sums + np.bincount(cell, total[episode] - before, 2 * len(names)).reshape(-1, 2)
        counts = counts + np.bincount(cell, minlength=2 * len(names)).reshape(-1, 2)
    seen = counts.min(axis=1) > 0
    means = sums[seen] / counts[seen]
    return dict(zip(names[seen].tolist(), means[:, 0] - means[:, 1], strict=True))


def grid_walk(side, episodes=1500, length=200):
    """A log of random walks on a 4-D grid, whose Markov model fills in badly when factorized."""
    rng, places = np.random.default_rng(0), []
    place = rng.integers(side, size=(episodes, 4))
    for _ in range(length):
        places.append(np.ravel_multi_index(place.T, [side] * 4))
        move = np.eye(4, dtype=int)[rng.integers(4, size=episodes)]
        place = np.clip(place + move * rng.choice([-1, 1], (episodes, 1)), 0, side - 1)
    state = np.transpose(places).ravel()
    followed = rng.random(len(state)) < 0.8
    episode, step = np.divmod(np.arange(len(state)), length)
    table = pd.DataFrame({"episode": episode, "step": step, "state": state, "propensity": 0.8})
    return ct.convert(
        table.assign(followed_policy=followed, reward=followed * (state % 7 == 0) * 1.0)
    )
