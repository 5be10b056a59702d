"""With 12 rules and the default log: the share of steps that 90% of the lead takes, by ranking."""

import pandas as pd

import causaltraj as ct
from benchmarks.agents import AGENTS, arguments

METHODS = ("auto", "frequency")
EVAL_EPISODES = 30


def one_log(name, folder, seed):
    env, file, options = AGENTS[name]
    log = ct.collect(env, folder / file, seed=seed, progress=False, **options)
    effects = ct.estimate(log, estimator="aipw", progress=False).to_frame()
    rankings = [ct.rank(log, method=method, seed=seed) for method in METHODS]
    curves = ct.prune(
        log,
        env,
        folder / file,
        rankings=rankings,
        eval_episodes=EVAL_EPISODES,
        seed=seed,
        progress=False,
    )
    return {
        "rules": log.n_states,
        "clear": effects["clear"].sum(),
        "explained": log.settings["rules"]["explained"],
        **curves.summary().set_index("method")["steps_for_90"],
    }


def main():
    given = arguments(__doc__, ["cartpole", "pendulum", "lunarlander"])
    for name in given.names:
        rows = [one_log(name, given.folder, seed) for seed in given.seeds]
        table = pd.DataFrame(rows, given.seeds)
        table = pd.concat([table, table.agg(["mean"])])
        print(f"\n{name}\n{table.round(3).to_string()}", flush=True)


if __name__ == "__main__":
    main()
