"""The programs that `simplify` finds at its default budget, judged by a plain loop."""

import time

import gymnasium as gym
import pandas as pd

import causaltraj as ct
from benchmarks.agents import AGENTS, arguments, plain_loop

EPISODES = {"cartpole": 50, "hopper": 40, "bipedalwalker": 40, "lava": 500}


def ends(name, folder):
    """The plain loop's episodes, and in those the returns of the policy and of random play."""
    env_id, file, options = AGENTS[name]
    episodes = EPISODES.get(name, 200)
    space = gym.make("minigrid:" * (name == "lava") + env_id).action_space
    space.seed(0)
    policy = plain_loop(env_id, ct.load_policy(folder / file, **options), episodes)
    return episodes, policy, plain_loop(env_id, lambda _: space.sample(), min(episodes, 100))[0]


def main():
    given = arguments(__doc__, ["cartpole", "pendulum", "lunarlander", "hopper", "lava"])
    for name in given.names:
        env_id, file, options = AGENTS[name]
        episodes, (own, own_failed), random = ends(name, given.folder)
        rows = []
        for seed in given.seeds:
            start = time.perf_counter()
            program = ct.simplify(env_id, given.folder / file, seed=seed, progress=False, **options)
            seconds = time.perf_counter() - start
            mean, failed = plain_loop(env_id, program, episodes)
            recovered = (mean - random) / (own - random)
            rows.append(
                [program.leaves, program.chosen_row.weights, mean, recovered, failed, seconds]
            )
            print(name, seed, rows[-1], program, *program.notes[:2], sep="\n", flush=True)
        columns = ["leaves", "weights", "return", "recovered", "failed", "seconds"]
        table = pd.DataFrame(rows, given.seeds, columns)
        print(f"{name}: the policy returns {own:.4g} and fails in {own_failed:.1%}")
        print(pd.concat([table, table.agg(["median"])]).round(3).to_string(), flush=True)


if __name__ == "__main__":
    main()
