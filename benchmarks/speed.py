"""Speed and memory, each as a ratio to a baseline measured in the same run. Use an idle machine."""

import argparse
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import statsmodels.api as sm

import causaltraj as ct
from benchmarks.agents import AGENTS
from benchmarks.cases import LAVA, OWN_AGENT, balance_pole, grid_walk
from causaltraj.effects.decisions import decisions_of
from causaltraj.effects.fit import Options
from causaltraj.logs.settings import SystemOptions
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.opening import open_rollouts
from causaltraj.rollout.system import build_system
from causaltraj.verbs.prune.pruning import Pruning
from causaltraj.verbs.regularize.learn import learn_gate

PEAK = "import re; print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])"


def timed(function, *arguments, **options):
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def plain_rate(env_id, act, steps):
    env, seeds = gym.make(env_id), count()
    start, (observation, _) = time.perf_counter(), env.reset(seed=next(seeds))
    for _ in range(steps):
        observation, _, terminated, truncated, _ = env.step(act(observation))
        if terminated or truncated:
            observation, _ = env.reset(seed=next(seeds))
    return steps / (time.perf_counter() - start)


def onnx_actor(agent):
    """Random on most steps, so that episodes are long and resets as rare as in a log."""
    options, rng = onnxruntime.SessionOptions(), np.random.default_rng(0)
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(agent, options)

    def act(observation):
        logits = session.run(None, {"image": observation["image"][None]})[0][0]
        return int(np.argmax(logits * (rng.random() < 0.2) + rng.gumbel(size=7)))

    return act


def in_fresh_process(code):
    """What the code prints, then its peak memory in MB (Linux only)."""
    script = f"import time, causaltraj as ct\n{code}\n{PEAK}"
    *printed, peak = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    return *map(float, printed), int(peak) / 1024


def rollouts(agent, folder):
    ct.collect(LAVA, agent, episodes=2, progress=False)  # imports
    plain = plain_rate(LAVA, onnx_actor(agent), 20_000)
    options = {"stochastic": True, "episodes": 5000, "mutation_rate": 0.2, "progress": False}
    seconds, log = timed(ct.collect, LAVA, agent, out=folder / "usual", **options)
    rate = len(log.steps) / seconds
    print(f"collect, lava: {rate:,.0f} steps/s, {rate / plain:.1f}x the plain loop's {plain:,.0f}")

    trials, measure = [], Pruning.measure
    Pruning.measure = lambda self, *arguments: (trials.append(self), measure(self, *arguments))
    rankings = [ct.rank(log, method=m) for m in ("auto", "frequency", "ochiai:kept", "random")]
    seconds, _ = timed(ct.prune, log, LAVA, agent, rankings=rankings, progress=False)
    asked = sum(outcomes.steps.sum() for outcomes in trials[0].outcomes.values()) / seconds
    stepped = trials[0].rollouts.budget.spent / seconds
    print(
        f"prune, lava: {asked / plain:.1f}x by steps evaluated, {stepped / plain:.1f}x by steps run"
    )

    plain = plain_rate("CartPole-v1", balance_pole, 300_000)
    seconds, pole = timed(
        ct.collect,
        "CartPole-v1",
        balance_pole,
        episodes=2000,
        out=folder / "pole",
        abstraction="bins:6",
        mutation_rate=0.2,
    )
    print(
        f"collect, CartPole: {len(pole.steps) / seconds / plain:.2f}x the bare loop's {plain:,.0f}"
    )


def estimation(agent, folder):
    log = ct.collect(
        LAVA, agent, stochastic=True, episodes=5000, mutation_rate=0.2, out=folder / "usual"
    )
    ct.estimate(log, resamples=20)  # imports
    seconds = {e: timed(ct.estimate, folder / "usual", estimator=e)[0] for e in ("ipw", "aipw")}

    def statsmodels_loop():
        frame = decisions_of(ct.read_log(folder / "usual"), Options()).frame
        for _, rows in frame.groupby("state", observed=True):
            if rows["followed_policy"].nunique() == 2 and len(rows) > 2:
                model = sm.OLS(rows["outcome"], sm.add_constant(rows["followed_policy"] * 1.0))
                model.fit(cov_type="cluster", cov_kwds={"groups": rows["episode"]}).conf_int()

    theirs, _ = timed(statsmodels_loop)
    for name, ours in seconds.items():
        print(f"{name}: {ours:.1f} s, {theirs / ours:.1f}x a statsmodels loop ({theirs:.1f} s)")


def grids(agent, folder):
    for side in (5, 8, 9, 12):
        log = grid_walk(side)
        ranking, markov = timed(ct.rank, log)[0], timed(ct.estimate, log, estimator="markov")[0]
        print(
            f"4-D grid, {log.n_states:,} states: rank {ranking:.1f} s, markov {markov:.0f} s",
            flush=True,
        )


def limit(agent, folder):
    code = (
        "import numpy as np, pandas as pd; n = np.arange(999_000)\n"
        "table = pd.DataFrame(dict(episode=n // 100, step=n % 100, state=n % 499_500, reward=n % 7,"
        " followed_policy=n < 499_500, propensity=0.5))\n"
        "log = ct.convert(table); start = time.time(); ct.estimate(log); print(time.time() - start)"
    )
    seconds, peak = in_fresh_process(code)
    print(f"estimate, 499,500 states x 1,000 resamples: {seconds:.0f} s, {peak:.0f} MB")


def scale(agent, folder):
    found = []
    for name, episodes in (("small", 5000), ("large", 50_000)):
        out = str(folder / name)
        options = f"stochastic=True, episodes={episodes}, mutation_rate=0.2, out={out!r}"
        (collecting,) = in_fresh_process(f"ct.collect({LAVA!r}, {agent!r}, {options})")
        seconds, analysing = in_fresh_process(
            "import causaltraj.effects.estimators.ipw\n"
            "verbs = ct.estimate, ct.rank; start = time.time()\n"
            f"log = ct.read_log({out!r}); [verb(log) for verb in verbs]; print(time.time() - start)"
        )
        found.append((collecting, seconds, analysing))
    (memory, seconds, _), (more_memory, more_seconds, peak) = found
    print(f"collect, 10x the episodes: {more_memory / memory:.2f}x the memory ({memory:.0f} MB)")
    print(f"analysis, 10x the log: {more_seconds / seconds:.1f}x {seconds:.1f} s, {peak:.0f} MB")


def bare_batched_seconds(env_id, agent, steps, copies=32):
    """Of a loop that plays many episodes at once, a fifth at random, and keeps nothing."""
    options, rng = onnxruntime.SessionOptions(), np.random.default_rng(0)
    options.intra_op_num_threads = 1
    session, start = onnxruntime.InferenceSession(agent, options), time.perf_counter()
    envs = [gym.make(env_id, disable_env_checker=True) for _ in range(copies)]
    seen = np.array([env.reset(seed=n)[0] for n, env in enumerate(envs)])
    for _ in range(steps // copies):
        logits = session.run(None, {"obs": seen})[0]
        drawn = rng.integers(logits.shape[1], size=copies)
        actions = np.where(rng.random(copies) < 0.2, drawn, logits.argmax(axis=1)).tolist()
        for n, env in enumerate(envs):
            seen[n], _, terminated, truncated, _ = env.step(actions[n])
            if terminated or truncated:
                seen[n] = env.reset()[0]
    return time.perf_counter() - start


def gate(agent, folder):
    env, file, _ = AGENTS["lunarlander"]
    system = build_system(env, Path(agent).with_name(file), SystemOptions())

    def learn(steps):
        with open_rollouts(system, EpisodeSeed(0, Purpose.PILOT, 0), None, steps) as rollouts:
            learn_gate(rollouts, 0)

    learn(2000)  # imports
    bare = bare_batched_seconds(env, Path(agent).with_name(file), 250_000)
    seconds, _ = timed(learn, 250_000)
    print(f"learning a gate, LunarLander: {seconds / bare:.2f}x a bare batched loop's {bare:.0f} s")


def pixels(agent, folder):
    code = (
        "from benchmarks.agents import pong; ct.regularize(pong, {!r}, max_steps=100, budget={}, "
        "eval_episodes=2, progress=False)"
    )
    file = str(Path(agent).with_name(AGENTS["pong"][1]))
    (few,), (many,) = (in_fresh_process(code.format(file, steps)) for steps in (6000, 30_000))
    print(f"regularize, Pong, 5x the frames: {many / few:.2f}x the memory ({few:.0f} MB)")


def explanation(agent, folder):
    bare = 600_000 / plain_rate("CartPole-v1", balance_pole, 300_000)
    seconds, _ = timed(ct.explain, "CartPole-v1", "causaltraj.agents:cartpole", progress=False)
    print(f"explain, 500 CartPole steps: {seconds:.0f} s, {seconds / bare:.1f}x a bare loop")


def main():
    listed = (rollouts, estimation, grids, limit, scale, gate, pixels, explanation)
    parts = {part.__name__: part for part in listed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}")
    parser.add_argument(
        "--agent", default=OWN_AGENT, help="a lava agent; gate and pixels need the others beside it"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.parts:
            parts[name](arguments.agent, Path(folder))


if __name__ == "__main__":
    main()
