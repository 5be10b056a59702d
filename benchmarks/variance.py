"""How much of `ipw`'s variance does `aipw` keep? Measured across independent logs."""

import argparse

import numpy as np
import pandas as pd

from benchmarks.cases import OWN_AGENT, lava_case, toy_case
from causaltraj.effects.catalogue import fit_estimator
from causaltraj.effects.fit import Options

MIN_EPISODES = 20


def across_logs(case, logs, episodes, design="state"):
    """The ratio of variances and the mean difference with its error, in well-visited states."""
    effects = {"ipw": [], "aipw": []}
    for seed in range(logs):
        log = case.collect(episodes, seed, design=design)
        for name, found in effects.items():
            fit = fit_estimator(log, name, Options(seed=seed))
            enough = np.minimum(fit.n_policy, fit.n_default) >= MIN_EPISODES
            found.append(pd.Series(fit.effect, log.rows.keys)[enough])
    plain, adjusted = (pd.DataFrame(found).dropna(axis="columns") for found in effects.values())
    gaps = (adjusted - plain).mean(axis=1)
    return adjusted.var().sum() / plain.var().sum(), gaps.mean(), gaps.sem(), plain.shape[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agent", default=OWN_AGENT, help="an ONNX agent for the lava crossing")
    parser.add_argument("--logs", type=int, default=20)
    arguments = parser.parse_args()
    cases = {name: toy_case(name) for name in ("Taxi-v4", "FrozenLake8x8-v1")}
    for name, case in (cases | {"lava": lava_case(arguments.agent)}).items():
        ratio, gap, error, states = across_logs(case, arguments.logs, 2000)
        print(
            f"{name}: {ratio:.2f} in {states} states; difference {gap:.4f} +- {error:.4f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
