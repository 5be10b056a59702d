"""Each estimator against the exact value of the quantity that it claims to estimate."""

import argparse

import numpy as np
import pandas as pd

import causaltraj as ct
from benchmarks.cases import lava_case, toy_case

RATE = 0.2


def markov_truth(case, discount):
    """The on-policy effect with no step limit, averaged over the log's kind of visits to a key."""
    task = case.task
    chances = task.occupancy((1 - RATE) * case.table + RATE * task.uniform)
    visits = chances.sum(axis=0)
    # MiniGrid pays less as time passes; the model sees the mean payment at each state.
    payment = task.reward_scale @ chances / np.maximum(visits, 1e-300)
    return task.endless_effects(case.table, discount, visits, task.rewards * payment[:, None])


def measure(case, log, estimator, seed):
    result = ct.estimate(log, estimator=estimator, seed=seed, resamples=400)
    table = result.to_frame().query("status == 'ok'")
    if estimator == "markov":
        exact = markov_truth(case, table["discount"].iloc[0])
    else:
        exact = case.task.one_step_effects(case.table, 0 if estimator == "paired" else RATE)
    true = table["state"].map(exact)
    covered = (table["ci_low"] - 1e-9 <= true) & (true <= table["ci_high"] + 1e-9)
    return pd.DataFrame(
        {
            "estimator": estimator,
            "episodes": log.n_episodes,
            "log": seed,
            "error": table["effect"] - true,
            "covered": covered.astype(float).where(table["ci_low"].notna()),
            "width": table["ci_high"] - table["ci_low"],
            "well_visited": table[["n_policy", "n_default"]].min(axis=1) >= 30,
            "flagged": any("not Markov" in note for note in result.notes),
        }
    )


def summarize(rows):
    return pd.Series(
        {
            "states": len(rows) / rows["log"].nunique(),
            "bias": rows["error"].mean(),
            "rmse": np.sqrt((rows["error"] ** 2).mean()),
            "coverage": rows["covered"].mean(),
            "coverage_30+": rows["covered"][rows["well_visited"]].mean(),
            "width": rows["width"].mean(),
            "not_markov": rows.groupby("log")["flagged"].first().mean(),
        }
    )


def show(title, found):
    table = pd.concat(found).groupby(["estimator", "episodes"], sort=False).apply(summarize)
    print(f"\n{title}\n{table.sort_index().round(4).to_string()}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=20)
    seeds = range(parser.parse_args().logs)
    lake, found = toy_case("FrozenLake-v1"), []
    for episodes in (100, 400, 1600):
        for seed in seeds:
            log = lake.collect(episodes, seed, design="step")
            slow = ("forest", "dowhy:propensity_score_weighting") if seed < len(seeds) / 4 else ()
            found += [measure(lake, log, e, seed) for e in ("ipw", "regression", "markov", *slow)]
            found.append(
                measure(lake, lake.collect(episodes // 4, seed, design="branch"), "paired", seed)
            )
    show("FrozenLake, step design (branch for paired)", found)
    for title, case in (("Taxi", toy_case("Taxi-v4")), ("Lava, view", lava_case())):
        logs = [(case.collect(n, s, design="step"), s) for n in (500, 5000) for s in seeds[:3]]
        show(f"{title}, step design", [measure(case, log, "markov", seed) for log, seed in logs])


if __name__ == "__main__":
    main()
