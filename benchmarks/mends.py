"""What `debug` makes of published agents' own faults, judged by a plain loop."""

import time

import gymnasium as gym
import pandas as pd

import causaltraj as ct
from benchmarks.agents import AGENTS, arguments, plain_loop

EPISODES = {"BipedalWalker-v3": 100, "Hopper-v5": 60}


def main():
    given = arguments(__doc__, ["lunarlander-dqn", "lunarlander-a2c", "bipedalwalker", "hopper"])
    for name in given.names:
        env_id, file, _ = AGENTS[name]
        policy = ct.load_policy(given.folder / file, action_space=gym.make(env_id).action_space)
        episodes = EPISODES.get(env_id, 300)
        rows = []
        for seed in given.seeds:
            start = time.perf_counter()
            faults = ct.debug(
                env_id, str(given.folder / file), seed=seed, workers=1, progress=False
            )
            seconds = time.perf_counter() - start
            changes = list(faults.confirmed_rows["change"])
            after = plain_loop(env_id, ct.PatchedPolicy(policy, faults), episodes)
            rows.append([*after, len(changes), seconds])
            print(name, seed, rows[-1], *changes, *faults.notes, sep="\n  ", flush=True)
        table = pd.DataFrame(rows, given.seeds, ["return", "failed", "edits", "seconds"])
        print(name, "as it is:", plain_loop(env_id, policy, episodes), flush=True)
        print(pd.concat([table, table.agg(["mean"])]).round(3).to_string(), flush=True)


if __name__ == "__main__":
    main()
