"""Vector simulators: CPU time beside a bare loop, and the error rates of what lanes give."""

import argparse
import runpy
import tempfile
import time
import tracemalloc
from functools import partial
from itertools import product

import gymnasium as gym
import numpy as np
import pyarrow.dataset as ds

import causaltraj as ct

LANES = 4096


def lean(observations):
    return 1 * (observations[:, 2] + 0.1 * observations[:, 3] > 0)


def falling(observations):
    """The poles fall after 20 to 70 steps, so lanes end at different times."""
    return 1 * (observations[:, 2] > 0)


lean.batched = falling.batched = True


def cpu_time(work):
    start = time.process_time()
    return work(), time.process_time() - start


def first_returns(envs, act, seed=0):
    """A bare loop over each lane's first episode."""
    seen, _ = envs.reset(seed=seed)
    returns, is_playing = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    while is_playing.any():
        seen, rewards, terminated, truncated, _ = envs.step(act(seen))
        returns += rewards * is_playing
        is_playing &= ~(terminated | truncated)
    return returns


def compare(title, bare, ours):
    (_, base), (_, own) = cpu_time(bare), cpu_time(ours)
    print(f"{title}: {own:.1f} s, {own / base:.1f} times the bare loop", flush=True)


class Counted(gym.vector.VectorWrapper):
    calls = 0

    def step(self, actions):
        self.calls += 1
        return self.env.step(actions)


def seconds_per_call(envs, act, calls=2000):
    def loop():
        seen, _ = envs.reset(seed=0)
        for _ in range(calls):
            seen = envs.step(act(seen))[0]

    return cpu_time(loop)[1] / calls


def beside_bare(title, verb, make, act, **options):
    """The bare loop takes as many steps of the simulator, the probe's and idle lanes' included."""
    envs = Counted(make())
    before = seconds_per_call(make(), act)
    result, seconds = cpu_time(partial(verb, envs, act, progress=False, **options))
    bare = envs.calls * (before + seconds_per_call(make(), act)) / 2
    steps = envs.calls * envs.num_envs / 1e6
    print(f"{title}: {seconds:.1f} s for {steps:.0f} million steps, {seconds / bare:.1f} times")
    print(f"  {result!r}", flush=True)
    return result, seconds


def native_cartpole():
    return gym.make_vec("CartPole-v1", LANES)


def cartpole(given):
    ct.evaluate(native_cartpole, lean, episodes=2, progress=False)  # for its imports
    beside_bare("evaluate on native CartPole", ct.evaluate, native_cartpole, lean)


def battery(given):
    module = runpy.run_path(given.battery)
    make, act = module["Battery"], module["rule"]
    act.batched = True
    ct.evaluate(make, act, episodes=2, progress=False)
    beside_bare("evaluate on the battery", ct.evaluate, make, act)
    for seed in given.seeds:
        faults, _ = beside_bare("debug", ct.debug, make, act, seed=seed)
        returns = (first_returns(make(16_384), own) for own in (act, ct.PatchedPolicy(act, faults)))
        print("  in a plain loop, from {:.1f} to {:.1f}".format(*map(np.mean, returns)))
        beside_bare("simplify", ct.simplify, make, act, seed=seed)
        beside_bare("stress", ct.stress, make, act, seed=seed)


def logging(given):
    """Steps that are logged with their features in a CPU second, writing included."""
    bare = LANES / seconds_per_call(native_cartpole(), lean)

    def recorded(folder, design):
        with ct.VectorRecorder(native_cartpole(), folder, design=design, seed=0) as envs:
            seconds_per_call(envs, lean, 3000)

    def collected(folder, design):
        options = {"design": design, "features": "observation", "progress": False}
        ct.collect(
            native_cartpole, lean, episodes=40_000, abstraction="bins:6", out=folder, **options
        )

    for work, design in product((recorded, collected), ("state", "step")):
        with tempfile.TemporaryDirectory() as folder:
            seconds = cpu_time(partial(work, folder, design))[1]
            rate = ds.dataset(f"{folder}/steps").count_rows() / seconds
        print(f"{work.__name__}, {design}: {rate:,.0f} steps a second, {rate / bare:.2f} of bare")


def memory(given):
    """The peak of Python's and NumPy's allocations, at two budgets."""
    for episodes in (20_000, 200_000):
        tracemalloc.start()
        ct.evaluate(native_cartpole, falling, episodes=episodes, progress=False)
        print(f"{episodes:,} episodes: {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB")
        tracemalloc.stop()


def go1(given):
    import envpool
    import onnxruntime

    task, episodes = "Go1JoystickFlatTerrain-v1", 64
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(given.go1, options)
    name = session.get_inputs()[0].name

    def act(seen):
        rows = seen["state"].astype(np.float32)[:, None]
        return np.concatenate([session.run(None, {name: row})[0] for row in rows]).astype(float)

    def bare():
        envs = envpool.make_gymnasium(task, num_envs=16)
        return [first_returns(envs, act, None) for _ in range(episodes // 16)]

    ours = partial(ct.evaluate, f"envpool:{task}", given.go1, episodes=episodes, progress=False)
    compare("evaluate of the Go1", bare, ours)


def coverage(given):
    truth = first_returns(gym.make_vec("CartPole-v1", 1_000_000), falling).mean()
    for lanes, episodes in ((64, 100), (256, 1000)):
        envs = gym.make_vec("CartPole-v1", lanes)
        evaluate = partial(ct.evaluate, envs, falling, episodes=episodes, progress=False)
        runs = [evaluate(seed=seed) for seed in range(given.runs)]
        show_coverage(runs, truth)


def show_coverage(runs, truth):
    found = [run.performance() for run in runs]
    covered = np.mean([own.return_low <= truth <= own.return_high for own in found])
    bias = np.mean([own.mean_return for own in found]) - truth
    slowed = sum("One lane" in " ".join(run.notes) for run in runs)
    print(f"coverage {covered:.1%}, bias {bias:.2f} of {truth:.1f}, false alarms {slowed}")


def main():
    parts = {part.__name__: part for part in (cartpole, battery, logging, memory, go1, coverage)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--go1", help="the Go1's ONNX file")
    parser.add_argument("--battery", help="a file with the simulator `Battery` and its `rule`")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--runs", type=int, default=400)
    given = parser.parse_args()
    for name in given.parts:
        parts[name](given)


if __name__ == "__main__":
    main()
