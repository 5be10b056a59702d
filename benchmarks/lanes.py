"""Vector simulators: CPU time beside a bare loop, and the error rates of what lanes give."""

import argparse
import time
from functools import partial

import gymnasium as gym
import numpy as np

import causaltraj as ct

LANES = 4096


def lean(observations):
    return 1 * (observations[:, 2] + 0.1 * observations[:, 3] > 0)


lean.batched = True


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


def cartpole(given):
    make = partial(gym.make_vec, "CartPole-v1", LANES)
    ct.evaluate(make, lean, episodes=2, progress=False)  # for its imports
    ours = partial(ct.evaluate, make, lean, progress=False)
    compare("evaluate on native CartPole", lambda: first_returns(make(), lean), ours)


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
    """The poles fall after 20 to 70 steps, so lanes end at different times."""

    def act(observations):
        return 1 * (observations[:, 2] > 0)

    act.batched = True
    truth = first_returns(gym.make_vec("CartPole-v1", 400_000), act).mean()
    envs = gym.make_vec("CartPole-v1", 64)
    runs = [ct.evaluate(envs, act, episodes=100, seed=s, progress=False) for s in range(given.runs)]
    found = [run.performance() for run in runs]
    covered = np.mean([own.return_low <= truth <= own.return_high for own in found])
    bias = np.mean([own.mean_return for own in found]) - truth
    slowed = sum("One lane" in " ".join(run.notes) for run in runs)
    print(f"coverage {covered:.1%}, bias {bias:.2f} of {truth:.1f}, false alarms {slowed}")


def main():
    parts = {part.__name__: part for part in (cartpole, go1, coverage)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--go1", help="the Go1's ONNX file")
    parser.add_argument("--runs", type=int, default=400)
    given = parser.parse_args()
    for name in given.parts:
        parts[name](given)


if __name__ == "__main__":
    main()
