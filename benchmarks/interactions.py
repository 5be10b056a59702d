"""Coverage and discoveries of `interact` and of `compare` on two logs, and the graphs' edges."""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd

import causaltraj as ct
from benchmarks.agents import AGENTS
from benchmarks.cases import toy_case
from benchmarks.worlds import PAYOFFS, TRUE_EDGES, planted_log, true_interactions


def scored_pairs(world, episodes, seed, **options):
    """Each pair's row, with its true value."""
    table = ct.interact(planted_log(world, episodes, seed, **options), seed=seed).to_frame()
    truth = true_interactions(world, options.get("rate", 0.2))
    table["truth"] = [truth.get(frozenset(pair), 0) for pair in table[["state", "other"]].values]
    covers = (table["ci_low"] <= table["truth"]) & (table["truth"] <= table["ci_high"])
    return table.assign(covers=covers, is_real=table["truth"].abs() > 1e-9, log=seed)


def pairs(given):
    rows = {}
    for world, episodes in ((w, n) for w in PAYOFFS for n in (300, 2000)):
        table = pd.concat(scored_pairs(world, episodes, seed) for seed in range(given.logs))
        real, is_false = table[table["is_real"]], (table["kind"] != "") & ~table["is_real"]
        rows[world, episodes] = {
            "coverage": table["covers"].mean(),
            "of the real pair": real["covers"].mean(),
            "bias": (real["interaction"] - real["truth"]).mean(),
            "found": (real["kind"] != "").mean(),
            "logs with a false one": is_false.groupby(table["log"]).any().mean(),
        }
    print(pd.DataFrame(rows).T.round(3).to_string())
    hidden = [scored_pairs("xor", 2000, s, rate=0.5, n_states=100) for s in range(given.logs // 4)]
    found = np.mean([(table["is_real"] & (table["kind"] != "")).any() for table in hidden])
    print(f"An exclusive-or with no single effect, among 100 states: found in {found:.0%}")


def graphs(given):
    for method in ("pc", "fci", "ges"):
        counts, slowest = np.zeros(3), 0
        for world, seed in ((w, s) for w in PAYOFFS for s in range(given.logs // 40)):
            start = time.perf_counter()
            graph = ct.interact(planted_log(world, 2000, seed), graph=method, progress=False).graph
            slowest = max(slowest, time.perf_counter() - start)
            found = set(map(frozenset, graph[["source", "target"]].values))
            true = set(map(frozenset, TRUE_EDGES[world]))
            counts += len(found & true), len(found), len(true)
        print(
            f"{method}: precision {counts[0] / counts[1]:.2f}, recall "
            f"{counts[0] / counts[2]:.2f}, at most {slowest:.0f} s"
        )


def checkpoints(given):
    for name, episodes in (("FrozenLake-v1", 1000), ("Taxi-v4", 300)):
        case, count = toy_case(name), given.logs // (1 if name.startswith("Frozen") else 4)
        logs = [case.collect(episodes, seed) for seed in range(2 * count)]
        overall = [
            ct.compare(*logs[n : n + 2], resamples=400, progress=False).select("overall")
            for n in range(0, len(logs), 2)
        ]
        share = (pd.concat(overall)["p_value"] < 0.05).mean()
        print(
            f"{name}, {count} pairs of logs of one policy: a discovery in {share:.1%}", flush=True
        )


def real(given):
    env, file, _ = AGENTS["cartpole"]
    log = ct.collect(env, given.agents / file, episodes=2000, progress=False)
    found = ct.interact(log, env, given.agents / file, graph="pc", progress=False)
    print(found, *found.notes, sep="\n")
    for table in (found.to_frame().head(6), found.shapley, found.graph):
        print(table.round(3).to_string())


def main():
    parts = {part.__name__: part for part in (pairs, graphs, checkpoints, real)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--logs", type=int, default=200)
    parser.add_argument("--agents", type=Path, help="the folder of the published agents")
    given = parser.parse_args()
    for name in given.parts:
        parts[name](given)


if __name__ == "__main__":
    main()
