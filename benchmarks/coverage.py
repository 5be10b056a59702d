"""Do 95% intervals cover the exact effect, and are the clear findings true?"""

import argparse
from functools import cache, partial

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
LAVA_SIZES = (250, 1000, 4000)
NULL_ON_LAVA = 0.01  # A smaller true effect counts as none.
STUDIES = [
    *(
        (name, design)
        for name in ("FrozenLake-v1", "Taxi-v4", "lava")
        for design in ("state", "step")
    ),
    *((name, "branch") for name in ("FrozenLake-v1", "Taxi-v4", "lava layout")),
]


def case_of(name):
    if name == "lava layout":
        return lava_case(abstraction="minigrid-pose", env_seed=0)
    return lava_case() if name == "lava" else toy_case(name)


@cache
def truth(name, design, simulated_episodes=2_000_000):
    case = case_of(name)
    if design != "state":
        return case.task.one_step_effects(case.table, RATE if design == "step" else 0)
    if name != "FrozenLake-v1":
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


def one_log(name, design, exact, estimators, episodes, seed):
    log = case_of(name).collect(episodes, seed, design=design, mutation_rate=RATE)
    found, robust = [], None
    for estimator in estimators:
        table = ct.estimate(log, estimator=estimator, seed=seed, progress=False).to_frame()
        table = table[(table["status"] == "ok") & table["state"].isin(list(exact))]
        true, smaller = table["state"].map(exact), table[["n_policy", "n_default"]].min(axis=1)
        large = [] if design == "branch" else table["state"][smaller >= 100]
        robust = cluster_robust_widths(log, large) if robust is None else robust
        least = NULL_ON_LAVA if name == "lava" else 1e-9
        columns = {
            "log": seed,
            "estimator": table["estimator"],
            "smaller_arm": smaller,
            "error": table["effect"] - true,
            "covered": (table["ci_low"] - 1e-9 <= true) & (true <= table["ci_high"] + 1e-9),
            "width": table["ci_high"] - table["ci_low"],
            "robust_width": table["state"].map(robust),
            "clear": table["clear"],
            "wrong": table["clear"] & (true * np.sign(table["effect"]) < least),
        }
        found.append(pd.DataFrame(columns))
    return pd.concat(found)


def study(name, design, logs, exact, sizes=SIZES, run=map, estimators=(None,)):
    episodes = [sizes[seed % len(sizes)] for seed in range(logs)]
    task = partial(one_log, name, design, exact, estimators)
    found = pd.concat(run(task, episodes, range(logs)), ignore_index=True)
    classes = pd.cut(found["smaller_arm"], CLASSES).cat.rename_categories(CLASS_NAMES)
    return found.assign(size_class=classes)


def tell(title, found):
    large, by_log = found.dropna(subset="robust_width"), found.groupby("log")["error"].mean()
    by_class = found.groupby("size_class")["covered"].agg(["mean", "size"])
    print(
        f"{title}, {len(by_log)} logs: coverage {found['covered'].mean():.3f};",
        *(f"{k}: {c:.3f} (n={n})" for k, c, n in by_class.itertuples()),
        f"; width ratio {large['width'].mean() / large['robust_width'].mean():.3f}",
        f"(n={len(large)}); bias {by_log.mean():.4f} +- {by_log.sem():.4f};",
        f"{found['wrong'].sum()} of {found['clear'].sum()} clear findings wrong or null",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=252, help="fewer for slow studies")
    parser.add_argument("--only", default="", help="part of a study's name, such as 'Taxi-v4 step'")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    with ProcessPoolExecutor(arguments.workers) as pool:
        for name, design in (s for s in STUDIES if arguments.only in " ".join(s)):
            sizes, logs, estimators = SIZES, arguments.logs, ("ipw", "aipw")
            if design == "branch":
                sizes, logs, estimators = BRANCH_SIZES, logs // 4, ("paired",)
            elif name == "lava":
                sizes, logs = LAVA_SIZES, logs // 12
            elif name == "Taxi-v4":  # Only a few large logs give any state 100 episodes an arm.
                sizes, logs = (*SIZES, *SIZES, *SIZES, 4000), logs // 2
            found = study(name, design, logs, truth(name, design), sizes, pool.map, estimators)
            for estimator, own in found.groupby("estimator"):
                tell(f"{name}, {design}, {estimator}", own)


if __name__ == "__main__":
    main()
