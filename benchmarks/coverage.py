"""Do 95% intervals cover the exact effect, and are they no wider than they need to be?"""

import argparse
from functools import cache

import numpy as np
import pandas as pd
import statsmodels.api as sm
from loky import ProcessPoolExecutor

import causaltraj as ct
from benchmarks.cases import lava_case, simulated_state_truth, state_design_truth, toy_case

SIZES = (30, 60, 120, 250, 500, 1000)
BRANCH_SIZES = (8, 15, 30, 60, 120, 250)
CLASSES = pd.IntervalIndex.from_breaks([1, 2, 5, 10, 30, np.inf], closed="left")
CLASS_NAMES = ["1", "2-4", "5-9", "10-29", "30+"]
RATE = 0.2
STUDIES = [
    *((name, design) for name in ("FrozenLake-v1", "Taxi-v4") for design in ("state", "step")),
    *((name, "branch") for name in ("FrozenLake-v1", "Taxi-v4", "lava layout")),
]


def case_of(name):
    if name == "lava layout":
        return lava_case(abstraction="minigrid-pose", env_seed=0)
    return toy_case(name)


@cache
def truth(name, design, simulated_episodes=4_000_000):
    case = case_of(name)
    if design != "state":
        return case.task.one_step_effects(case.table, RATE if design == "step" else 0)
    if name == "Taxi-v4":
        return simulated_state_truth(case, RATE, simulated_episodes, seed=0)
    return state_design_truth(case, RATE)


def cluster_robust_widths(log, states):
    steps = log.steps.assign(onward=log.steps[::-1].groupby("episode")["reward"].cumsum())
    drawn = steps[steps["propensity"].between(0, 1, "neither") & steps["state"].isin(states)]
    widths = {}
    for state, rows in drawn.groupby("state"):
        fit = sm.OLS(rows["onward"], sm.add_constant(rows["followed_policy"] * 1.0)).fit(
            cov_type="cluster", cov_kwds={"groups": rows["episode"]}
        )
        widths[state] = np.ptp(fit.conf_int().loc["followed_policy"])
    return widths


def one_log(name, design, exact, episodes, seed):
    log = case_of(name).collect(episodes, seed, design=design, mutation_rate=RATE)
    table = ct.estimate(log, seed=seed).to_frame().query("status == 'ok'")
    true, smaller = table["state"].map(exact), table[["n_policy", "n_default"]].min(axis=1)
    large = [] if design == "branch" else table["state"][smaller >= 100]
    return pd.DataFrame(
        {
            "log": seed,
            "smaller_arm": smaller,
            "error": table["effect"] - true,
            "covered": (table["ci_low"] - 1e-9 <= true) & (true <= table["ci_high"] + 1e-9),
            "width": table["ci_high"] - table["ci_low"],
            "robust_width": table["state"].map(cluster_robust_widths(log, large)),
        }
    )


def study(name, design, logs, exact, sizes=SIZES, run=map):
    episodes = [sizes[seed % len(sizes)] for seed in range(logs)]
    arguments = [name] * logs, [design] * logs, [exact] * logs, episodes, range(logs)
    found = pd.concat(run(one_log, *arguments), ignore_index=True)
    classes = pd.cut(found["smaller_arm"], CLASSES).cat.rename_categories(CLASS_NAMES)
    return found.assign(size_class=classes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=504)
    parser.add_argument("--only", default="", help="part of a study's name, such as 'Taxi-v4 step'")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(2) as pool:
        for name, design in (s for s in STUDIES if arguments.only in " ".join(s)):
            # Taxi's states are many, so it takes a few large logs to give any 100 episodes an arm.
            sizes = (*SIZES, *SIZES, *SIZES, 4000) if name == "Taxi-v4" else SIZES
            sizes = BRANCH_SIZES if design == "branch" else sizes
            found = study(name, design, arguments.logs, truth(name, design), sizes, pool.map)
            large = found.dropna(subset="robust_width")
            by_class = found.groupby("size_class")["covered"].agg(["mean", "size"])
            by_log = found.groupby("log")["error"].mean()
            print(
                f"{name}, {design}: coverage {found['covered'].mean():.3f};",
                *(f"{k}: {c:.3f} (n={n})" for k, c, n in by_class.itertuples()),
                f"; width ratio {large['width'].mean() / large['robust_width'].mean():.3f}",
                f"(n={len(large)}); bias {by_log.mean():.4f} +- {by_log.sem():.4f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
