"""How do the rankings compare? Pruned policies are valued exactly wherever the task allows."""

import argparse

import numpy as np
import pandas as pd

import causaltraj as ct
from benchmarks.cases import OWN_AGENT, lava_case, toy_case
from causaltraj.ranking.catalogue import SBFL_METHODS

METHODS = ("auto", "impact", "effect", "frequency", "random", *SBFL_METHODS)
SHARES = np.r_[0, 0.02, 0.05, 0.075, np.arange(0.1, 0.4, 0.05), np.arange(0.4, 1.01, 0.1)]
CASES = ("lava", "lava-500", "Taxi-v4", "FrozenLake8x8-v1")


def exact_summary(case, order):
    recovered, _ = case.curve(order, SHARES)
    summary = {"area": np.trapezoid(recovered, SHARES)}
    if recovered.max() >= 0.9:
        first = np.argmax(recovered >= 0.9)
        low, high = SHARES[first - 1], SHARES[first]
        for _ in range(5):
            middle = (low + high) / 2
            low, high = (low, middle) if case.curve(order, [middle])[0] >= 0.9 else (middle, high)
        summary |= {"states_for_90": high, "steps_for_90": case.curve(order, [high])[1][0]}
    return summary


def one_log(name, agent, threshold, seed):
    case = lava_case(agent) if name.startswith("lava") else toy_case(name)
    log = case.collect(500 if name == "lava-500" else 5000, seed)
    orders = {
        method: ct.rank(log, method=method, pass_threshold=threshold, seed=seed).states
        for method in METHODS
    }
    return pd.DataFrame({"method": m} | exact_summary(case, order) for m, order in orders.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=f"any of {', '.join(CASES)}")
    parser.add_argument("--agent", default=OWN_AGENT, help="an ONNX agent for the lava crossing")
    parser.add_argument("--logs", type=int, default=5)
    parser.add_argument("--pass-threshold", type=float, help="SBFL's, in the exactly valued cases")
    arguments = parser.parse_args()
    for name in arguments.cases:
        found = pd.concat(
            one_log(name, arguments.agent, arguments.pass_threshold, seed)
            for seed in range(arguments.logs)
        )
        means = found.groupby("method")[["area", "states_for_90", "steps_for_90"]].mean(
            skipna=False
        )
        print(f"\n{name}\n{means.sort_values('area', ascending=False).round(3)}", flush=True)


if __name__ == "__main__":
    main()
