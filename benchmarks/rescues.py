"""Plant a run of bad actions in an episode, and see whether `explain` names its stretch."""

import time
from dataclasses import dataclass
from functools import cached_property

import gymnasium as gym
import numpy as np

import causaltraj as ct
from benchmarks.agents import AGENTS, arguments
from causaltraj.policies.actors import actor_for

# The range of the run's first step, and of its length.
PLANTINGS = {
    "cartpole": (20, 300, 6, 14),
    "lunarlander": (20, 160, 25, 60),
    "hopper": (40, 300, 8, 25),
}
MIN_LOSS = 0.25  # of the episode's return without the run


@dataclass
class Planted:
    """Takes one action at these steps of every episode."""

    policy: object
    steps: range
    action: object

    @cached_property
    def actor(self):
        return actor_for(self.policy, None, False)

    def act_batch(self, observations, *, rngs, memories):
        actions = list(self.actor.outputs(observations, []))
        for index, memory in enumerate(memories):
            memory["step"] = memory.get("step", -1) + 1
            if memory["step"] in self.steps:
                actions[index] = self.action
        return actions


def episode_return(env, policy, seed):
    observation, _ = env.reset(seed=seed)
    memory = {}
    total = 0
    done = False
    while not done:
        (action,) = policy.act_batch([observation], rngs=[None], memories=[memory])
        observation, reward, terminated, truncated, _ = env.step(action)
        total += reward
        done = terminated or truncated
    return total


def planted(name, agent, seed):
    """Drawn until the run costs enough."""
    env = gym.make(AGENTS[name][0])
    env.action_space.seed(seed)
    rng = np.random.default_rng(seed)
    earliest, latest, shortest, longest = PLANTINGS[name]
    clean = episode_return(env, Planted(agent, range(0), None), seed)
    while True:
        start = int(rng.integers(earliest, latest))
        steps = range(start, start + int(rng.integers(shortest, longest)))
        policy = Planted(agent, steps, env.action_space.sample())
        if episode_return(env, policy, seed) < clean - MIN_LOSS * abs(clean):
            return policy


def main():
    given = arguments(__doc__, list(PLANTINGS))
    for name in given.names:
        env_id, file, _ = AGENTS[name]
        agent = ct.load_policy(given.folder / file)
        overlaps = rescues = 0
        for seed in given.seeds:
            policy = planted(name, agent, seed)
            start = time.perf_counter()
            found = ct.explain(
                env_id, policy, episode_seed=seed, seed=seed, workers=1, progress=False
            )
            first, last = found.lost or (-1, -1)
            overlaps += first < policy.steps.stop and last >= policy.steps.start
            rescues += found.rescue is not None
            seconds = time.perf_counter() - start
            print(
                name,
                seed,
                policy.steps,
                repr(found),
                f"{seconds:.0f} s",
                found.notes[1],
                flush=True,
            )
        print(f"{name}: {overlaps} overlap and {rescues} have a rescue, of {len(given.seeds)}")


if __name__ == "__main__":
    main()
