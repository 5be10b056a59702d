"""With 12 rules and 500 episodes: how many effects are clear, and how good is the ranking?"""

import pandas as pd

import causaltraj as ct
from benchmarks.agents import AGENTS, arguments
from causaltraj.ranking.catalogue import SBFL_METHODS

METHODS = ("auto", "elimination", "frequency", *SBFL_METHODS)
EVAL_EPISODES = 16


def one_log(name, folder, seed):
    env, file, options = AGENTS[name]
    log = ct.collect(env, folder / file, episodes=500, seed=seed, progress=False, **options)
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
    areas = curves.summary().set_index("method")["area"]
    return {
        "rate": log.settings["mutation_rate"],
        "states": log.n_states,
        "clear": effects["clear"].sum(),
        "clear by ipw": ct.estimate(log, progress=False).to_frame()["clear"].sum(),
        "explained": log.settings["rules"]["explained"],
        **{
            method: areas[ranking.method] for method, ranking in zip(METHODS, rankings, strict=True)
        },
    }


def main():
    given = arguments(__doc__, ["cartpole", "pendulum", "lunarlander"])
    for name in given.names:
        table = pd.DataFrame(
            [one_log(name, given.folder, seed) for seed in given.seeds], given.seeds
        )
        best = table[list(SBFL_METHODS)].mean().idxmax()
        table = table.drop(columns=[method for method in SBFL_METHODS if method != best])
        table = pd.concat([table, table.agg(["mean"])])
        print(f"\n{name}\n{table.round(3).to_string()}", flush=True)


if __name__ == "__main__":
    main()
