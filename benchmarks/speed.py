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

import causaltraj as ct
from benchmarks.cases import LAVA, OWN_AGENT, balance_pole
from causaltraj.effects.causal_model import decision_graph, identify
from causaltraj.effects.decisions import decisions_of
from causaltraj.effects.fit import Options
from causaltraj.evaluation.pruning import Pruning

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
    options = {"stochastic": True, "episodes": 5000, "progress": False}
    seconds, log = timed(ct.collect, LAVA, agent, out=folder / "usual", **options)
    rate = len(log.steps) / seconds
    print(f"collect, lava: {rate:,.0f} steps/s, {rate / plain:.1f}x the plain loop's {plain:,.0f}")

    trials, measure = [], Pruning.measure
    Pruning.measure = lambda self, *arguments: (trials.append(self), measure(self, *arguments))
    rankings = [ct.rank(log, method=m) for m in ("auto", "frequency", "ochiai:kept", "random")]
    seconds, _ = timed(ct.prune, log, LAVA, agent, rankings=rankings, progress=False)
    asked = sum(outcomes.steps.sum() for outcomes in trials[0].outcomes.values()) / seconds
    stepped = trials[0].trials.simulated_steps / seconds
    print(
        f"prune, lava: {asked / plain:.1f}x by steps evaluated, {stepped / plain:.1f}x by steps run"
    )

    plain = plain_rate("CartPole-v1", balance_pole, 300_000)
    seconds, pole = timed(
        ct.collect, "CartPole-v1", balance_pole, episodes=2000, out=folder / "pole"
    )
    print(
        f"collect, CartPole: {len(pole.steps) / seconds / plain:.2f}x the bare loop's {plain:,.0f}"
    )


def workers(agent, folder):
    options = {"stochastic": True, "episodes": 15_000, "progress": False}
    one, two = (
        timed(ct.collect, LAVA, agent, out=folder / f"w{n}", workers=n, **options)[0]
        for n in (1, 2)
    )
    print(f"collect, 2 workers: {one / two:.2f}x ({one:.0f} s with 1)")


def dowhy(agent, folder):
    log = ct.collect(LAVA, agent, stochastic=True, episodes=5000, out=folder / "usual")
    ours, effects = timed(ct.estimate, folder / "usual")
    table, frame = (
        effects.to_frame().query("status == 'ok'"),
        decisions_of(log, Options()).frame,
    )
    usable = table["state"][table[["n_policy", "n_default"]].min(axis=1) >= 10]

    def theirs(state):
        rows = frame[frame["state"] == state].assign(state=0.0)
        model, estimand = identify(rows, decision_graph())
        method = "backdoor.propensity_score_weighting"
        model.estimate_effect(
            estimand,
            method,
            confidence_intervals="bootstrap",
            effect_modifiers=[],
            method_params={"num_simulations": 1000},
        )

    scaled = np.mean([timed(theirs, s)[0] for s in usable.sample(5, random_state=0)]) * len(table)
    print(
        f"estimate: {ours:.2f} s, {scaled / ours:,.0f}x DoWhy (5 states scaled to {len(table):,})"
    )


def scale(agent, folder):
    found = []
    for name, episodes in (("small", 5000), ("large", 50_000)):
        out = str(folder / name)
        options = f"stochastic=True, episodes={episodes}, out={out!r}, progress=False"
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


def main():
    parts = {part.__name__: part for part in (rollouts, workers, dowhy, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}")
    parser.add_argument("--agent", default=OWN_AGENT, help="an ONNX agent for the lava crossing")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.parts:
            parts[name](arguments.agent, Path(folder))


if __name__ == "__main__":
    main()
