"""Analyses that need no simulator: rules from a log, sampled and large logs."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import causaltraj as ct
from benchmarks.agents import AGENTS
from benchmarks.parts import run_parts
from causaltraj.policies.actors import actor_for

STATES, ACTIONS, HORIZON = 6, 3, 5


class SmallWorld:
    """A random task whose state includes the step, with a logger that mostly takes one action."""

    def __init__(self, seed, epsilon):
        rng = np.random.default_rng(seed)
        self.moves = rng.dirichlet(np.full(STATES, 0.5), (STATES, ACTIONS))
        self.chances = rng.beta(0.5, 1.5, (STATES, ACTIONS))  # of a reward of 1
        self.greedy = rng.integers(ACTIONS, size=STATES)
        self.logger = epsilon / ACTIONS + (1 - epsilon) * np.eye(ACTIONS)[self.greedy]

    def table(self, episodes, rng):
        def draw(probabilities):
            return (rng.random((episodes, 1)) > probabilities.cumsum(axis=1)[:, :-1]).sum(axis=1)

        place = rng.integers(STATES, size=episodes)
        steps = []
        for step in range(HORIZON):
            action = draw(self.logger[place])
            columns = {"episode": np.arange(episodes), "step": step, "state": step * STATES + place}
            columns |= {"action": action, "action_probability": self.logger[place, action]}
            columns["policy_action"] = self.greedy[place]
            columns["reward"] = 1.0 * (rng.random(episodes) < self.chances[place, action])
            steps.append(pd.DataFrame(columns))
            place = draw(self.moves[place, action])
        return pd.concat(steps, ignore_index=True)

    def effects(self, is_greedy):
        """By dynamic programming, of the greedy action or of the logger against a uniform one."""
        policy = np.eye(ACTIONS)[self.greedy] if is_greedy else self.logger
        values = np.zeros(STATES)
        effects = []
        for _ in range(HORIZON):
            action_values = self.chances + self.moves @ values
            effects.insert(0, (policy * action_values).sum(axis=1) - action_values.mean(axis=1))
            values = (self.logger * action_values).sum(axis=1)
        return np.concatenate(effects)


def sampled_results(seed, episodes, epsilon, is_greedy):
    world = SmallWorld(seed, epsilon)
    table = world.table(episodes, np.random.default_rng([seed, episodes]))
    table = table if is_greedy else table.drop(columns="policy_action")
    found = ct.estimate(ct.convert(table, actions=ACTIONS), resamples=400, seed=seed).to_frame()
    truth = world.effects(is_greedy)[found["state"].astype(int)]
    covers = (found["ci_low"] <= truth) & (truth <= found["ci_high"])
    is_wrong = found["clear"] & (found["effect"] * truth <= 0)
    return found.assign(covers=covers, wrong=is_wrong)


def sampled(given):
    for episodes in (200, 1000, 10_000):
        for epsilon in (0.05, 0.3):
            for is_greedy in (False, True):
                table = pd.concat(
                    sampled_results(s, episodes, epsilon, is_greedy) for s in range(40)
                )
                known = table[table["status"] == "ok"]
                print(
                    f"{episodes} episodes, epsilon {epsilon}, greedy {is_greedy}: "
                    f"{len(known) / len(table):.0%} estimated, "
                    f"{known['covers'].mean():.1%} covered, "
                    f"{table['wrong'].sum()} wrong of {table['clear'].sum()} clear",
                    flush=True,
                )


def region_table(episodes, seed, size=1.0):
    """The policy's action 0 helps where x > 0.5. Action 2 is better where x + y < -0.8."""
    rng = np.random.default_rng(seed)
    n = 10 * episodes
    x, y, noise = rng.uniform(-1, 1, (3, n))
    mutated = rng.random(n) < 0.3
    action = mutated * rng.integers(3, size=n)
    reward = size * (1.5 * (x > 0.5) * (action == 0) + 3 * (x + y < -0.8) * (action == 2))
    columns = {"episode": np.arange(n) // 10, "step": np.arange(n) % 10, "x": x, "y": y}
    columns |= {"noise": noise, "mutated": mutated, "propensity": 0.7, "action": action}
    truth = size * (1.0 * (x > 0.5) - (x + y < -0.8))
    return pd.DataFrame(columns | {"reward": reward + rng.normal(0, 0.5, n), "truth": truth})


def region_results(seed, size, episodes=3000):
    table = region_table(episodes, seed, size)
    log = ct.convert(table, features=["x", "y", "noise"], abstraction="rules")
    effects = ct.estimate(log, resamples=400)
    found = effects.to_frame().set_index("state")
    found["truth"] = log.steps.groupby("state")["truth"].mean()
    verdict = log.steps["state"].map(np.sign(found["effect"]) * found["clear"])
    return found, (verdict == np.sign(log.steps["truth"])).mean(), effects.notes


def regions(given):
    for size in (1, 0):
        runs = [region_results(seed, size) for seed in range(20)]
        table = pd.concat(found for found, _, _ in runs)
        covers = (table["ci_low"] <= table["truth"]) & (table["truth"] <= table["ci_high"])
        right = np.mean([right for _, right, _ in runs])
        n_clear = sum(found["clear"].any() for found, _, _ in runs)
        n_suspects = sum("Suspect" in str(notes) for _, _, notes in runs)
        print(
            f"effects of {size}: the right verdict in {right:.1%} of the steps, "
            f"{covers.mean():.1%} covered, {n_clear} logs with a clear rule, "
            f"{n_suspects} with a suspect"
        )


def steps_for_90(name, agents, seed):
    """By ranking, with rules from 600,000 recorded steps."""
    env_id, file, _ = AGENTS[name]
    actor = actor_for(ct.load_policy(agents / file), None, False)
    with tempfile.TemporaryDirectory() as folder:
        copies = gym.make_vec(env_id, 32, vectorization_mode="sync")
        with ct.VectorRecorder(copies, folder, design="step", mutation_rate=0.4, seed=seed) as envs:
            seen, _ = envs.reset(seed=32 * seed)
            for _ in range(600_000 // 32):
                seen = envs.step(actor.outputs(seen, []))[0]
        log = ct.convert(folder, abstraction="rules")
    options = {"methods": ["auto", "random"], "eval_episodes": 30, "progress": False}
    curves = ct.prune(log, env_id, agents / file, seed=seed, **options)
    return {"rules": log.n_states, **curves.summary().set_index("method")["steps_for_90"]}


def pruning(given):
    for name in ("cartpole", "lunarlander"):
        table = pd.DataFrame([steps_for_90(name, given.agents, seed) for seed in range(3)])
        table = pd.concat([table, table.agg(["mean"])])
        print(f"\n{name}\n{table.round(3).to_string()}", flush=True)


def size(given):
    """2,000 states that follow each other at random, which is the hardest case for the ranking."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "steps.parquet")
        rng = np.random.default_rng(0)
        writer = None
        for start in range(0, given.rows, 1_000_000):
            row = np.arange(start, start + 1_000_000)
            state = rng.integers(2000, size=len(row))
            followed = rng.random(len(row)) < 0.8
            columns = {"episode": row // 50, "step": row % 50, "state": state}
            columns |= {"followed_policy": followed, "propensity": np.full(len(row), 0.8)}
            columns |= {"reward": 1.0 * followed * (state < 100), "terminated": row % 50 == 49}
            writer = writer or pq.ParquetWriter(path, pa.table(columns).schema)
            writer.write_table(pa.table(columns))
        writer.close()
        sources = {"Parquet": path, "folder": Path(folder, "log")}
        jobs = {"convert": ["convert", path, "--out", sources["folder"]]}
        if given.no_folder:
            del sources["folder"], jobs["convert"]
        for kind, source in sources.items():
            jobs[f"ipw, {kind}"] = ["estimate", source]
            jobs[f"aipw, {kind}"] = ["estimate", source, "--estimator", "aipw"]
            jobs[f"rank, {kind}"] = ["rank", source]
        start = time.process_time()
        for _ in pq.ParquetFile(path).iter_batches(use_threads=False):
            pass
        print(f"reading the file: {time.process_time() - start:.1f} CPU seconds")
        for name, words in jobs.items():
            command = [sys.executable, "-m", "causaltraj", *map(str, words)]
            child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            _, status, usage = os.wait4(child.pid, 0)
            seconds = usage.ru_utime + usage.ru_stime
            print(
                f"{name}: {seconds:.0f} CPU seconds, {usage.ru_maxrss / 1e6:.2f} GB, exit {status}",
                flush=True,
            )


def main():
    options = {
        "--rows": {"type": int, "default": 10_000_000},
        "--no-folder": {"action": "store_true", "help": "size reads only the Parquet file"},
    }
    run_parts(__doc__, [regions, pruning, sampled, size], options)


if __name__ == "__main__":
    main()
