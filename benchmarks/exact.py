"""Exact values by dynamic programming, for tasks small enough to tabulate.

These are the references that tests and benchmarks hold the estimators and rankings to.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from causaltraj.core.types import Array


@dataclass(frozen=True, eq=False)
class Task:
    """A finite task. A policy for it is a [states, actions] array of probabilities."""

    moves: sparse.csr_array  # [states * actions, states]; a row's missing mass ends the episode
    rewards: Array  # [states, actions]
    start: Array  # [states]
    reward_scale: Array  # [step limit]; MiniGrid pays less as time passes
    observations: Sequence[Any]
    keys: Array  # [states] abstract keys

    @property
    def uniform(self) -> Array:
        return np.full(self.rewards.shape, 1 / self.rewards.shape[1])

    def transitions(self, policy: Array) -> sparse.csr_array:
        """[states, states]"""
        n_states, n_actions = policy.shape
        layout = (np.arange(policy.size), np.arange(n_states + 1) * n_actions)
        return sparse.csr_array((policy.ravel(), *layout)) @ self.moves

    def occupancy(self, policy: Array) -> Array:
        """[step limit, states] The chance of being in each state at each step."""
        forward = self.transitions(policy).T.tocsr()
        chances = [self.start]
        for _ in self.reward_scale[1:]:
            chances.append(forward @ chances[-1])
        return np.array(chances)

    def action_values(self, policy: Array, discount: float = 1.0) -> Array:
        """[step limit, states, actions] The return from each step on."""
        later, values = np.zeros(len(self.start)), []
        for scale in self.reward_scale[::-1]:
            onward = (self.moves @ later).reshape(policy.shape)
            values.append(scale * self.rewards + discount * onward)
            later = (policy * values[-1]).sum(axis=1)
        return np.array(values[::-1])

    def value(self, policy: Array) -> float:
        return self.pruned(policy, np.ones(len(self.start), bool))[0]

    def pruned(self, policy: Array, kept: Array) -> tuple[float, float]:
        """The return and the share of steps on policy, given each state's chance to be `kept`."""
        mixed = self.uniform + kept[:, None] * (policy - self.uniform)
        chances = self.occupancy(mixed)
        visits = chances.sum(axis=0)
        value = self.reward_scale @ chances @ (mixed * self.rewards).sum(axis=1)
        return float(value), float(visits @ kept / visits.sum())

    def one_step_effects(
        self, policy: Array, mutation_rate: float, discount: float = 1.0
    ) -> dict[str, float]:
        """By key, the mean effect over all visits: `step`'s estimand, or `branch`'s at rate 0."""
        behaviour = (1 - mutation_rate) * policy + mutation_rate * self.uniform
        gains = (self.action_values(behaviour, discount) * (policy - self.uniform)).sum(axis=2)
        chances = self.occupancy(behaviour)
        return self.by_key((chances * gains).sum(axis=0), chances.sum(axis=0))

    def endless_effects(
        self, policy: Array, discount: float, visits: Array, rewards: Array | None = None
    ) -> dict[str, float]:
        """By key, the on-policy effect with no step limit: `markov`'s estimand."""
        rewards = self.rewards if rewards is None else rewards
        system = sparse.eye_array(len(self.start)) - discount * self.transitions(policy)
        values = spsolve(system.tocsc(), (policy * rewards).sum(axis=1))
        action_values = rewards + discount * (self.moves @ values).reshape(policy.shape)
        return self.by_key(visits * (action_values * (policy - self.uniform)).sum(axis=1), visits)

    def by_key(self, totals: Array, weights: Array) -> dict[str, float]:
        names, key = np.unique(self.keys, return_inverse=True)
        sums = zip(names, np.bincount(key, totals), np.bincount(key, weights), strict=True)
        return {str(name): float(total / weight) for name, total, weight in sums if weight > 0}

    def greedy_policy(self, discount: float = 0.99) -> Array:
        """The value-iteration policy. Ties go to the lowest action."""
        values = np.zeros(len(self.start))
        for _ in range(int(np.log(1e-12) / np.log(discount))):
            gains = self.rewards + discount * (self.moves @ values).reshape(self.rewards.shape)
            values = gains.max(axis=1)
        return np.eye(gains.shape[1])[gains.round(9).argmax(axis=1)]


def toy_text_task(env: Any) -> Task:
    """Tabulate FrozenLake or Taxi from the table that the environment itself steps by."""
    table, n_actions = env.unwrapped.P, int(env.action_space.n)
    rewards = np.zeros((len(table), n_actions))
    moves = sparse.lil_array((rewards.size, len(table)))
    for state, action in np.ndindex(rewards.shape):
        for chance, following, reward, ends in table[state][action]:
            rewards[state, action] += chance * reward
            moves[state * n_actions + action, following] += chance * (not ends)
    states = range(len(table))
    start, scale = env.unwrapped.initial_state_distrib, np.ones(env.spec.max_episode_steps)
    return Task(moves.tocsr(), rewards, start, scale, states, np.array(list(map(str, states))))


def minigrid_task(env_id: str, seeds: Iterable[int], key: Callable[[Any, Any, Any], str]) -> Task:
    """Tabulate a MiniGrid task in which nothing but the agent moves, by stepping every pose.

    Layouts are weighted by how many of `seeds` give them.
    """
    env: Any = gym.make(f"minigrid:{env_id}").unwrapped
    n_actions = int(env.action_space.n)
    layouts: dict[str, list[int]] = {}
    for seed in seeds:
        env.reset(seed=seed)
        layouts.setdefault(env.hash(), []).append(seed)

    keys: list[str] = []
    rewards: list[float] = []
    observations, start, links = [], [], []
    for layout_seeds in layouts.values():
        env.reset(seed=layout_seeds[0])
        offset, poses = len(keys), [(tuple(env.agent_pos), env.agent_dir)]
        for pose in poses:
            env.agent_pos, env.agent_dir = pose
            observations.append(env.gen_obs())
            keys.append(key(observations[-1], env, {}))
            start.append(len(layout_seeds) if pose == poses[0] else 0)
            env.gen_obs = dict  # Drawing is nearly all of a step's cost, and is not needed here.
            for action in range(n_actions):
                env.agent_pos, env.agent_dir = pose
                _, reward, terminated, _, _ = env.step(action)
                following, env.step_count = (tuple(env.agent_pos), env.agent_dir), 0
                if not terminated:
                    if following not in poses:
                        poses.append(following)
                    links.append((len(rewards), offset + poses.index(following)))
                rewards.append(float(reward > 0))
            del env.gen_obs
    moves = sparse.csr_array((np.ones(len(links)), np.transpose(links)), (len(rewards), len(keys)))
    scale = 1 - 0.9 * np.arange(1, env.max_steps + 1) / env.max_steps
    return Task(
        moves,
        np.reshape(rewards, (-1, n_actions)),
        np.array(start) / sum(start),
        scale,
        observations,
        np.array(keys),
    )
