"""Each verb from the shell: beside another release's time, and with two workers beside one."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.agents import AGENTS

HERE = Path(__file__).parents[1]
# Smaller than the defaults, so that a round of all takes minutes.
SIZES = {
    "evaluate": "--budget 150000",
    "collect": "--episodes 200 --out {out}",
    "prune": "{out} --eval-episodes 10",
    "debug": "--budget 200000",
    "simplify": "--budget 200000",
    "explain": "--budget 100000",
    "regularize": "--budget 40000",
}
PLAIN = "def act(seen):\n    return int(seen[2] + 0.1 * seen[3] > 0)\n"
REMEMBERING = f"{PLAIN}\n\nact.reset = lambda: None\n"


def seconds(source, verb, arguments, folder):
    command = [sys.executable, "-m", "causaltraj", verb, *arguments]
    start = time.perf_counter()
    environment = {**os.environ, "PYTHONPATH": str(source)}
    subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
    return time.perf_counter() - start


def system(name, agents, folder):
    """`function` is a plain function on CartPole, and `memory` one that must play alone."""
    if name in ("function", "memory"):
        Path(folder, "policy.py").write_text(PLAIN if name == "function" else REMEMBERING)
        return ["--env", "CartPole-v1", "--policy", "policy.py:act"]
    env_id, file, _ = AGENTS[name]
    return ["--env", env_id, "--policy", str(agents.absolute() / file)]


def releases(given):
    for name in given.names:
        with tempfile.TemporaryDirectory() as folder:
            named = [*system(name, given.agents, folder), "--workers", "1"]
            for verb in given.verbs or SIZES:
                theirs, ours = (
                    seconds(source, verb, [*SIZES[verb].format(out=out).split(), *named], folder)
                    for source, out in ((given.release.absolute(), "theirs"), (HERE, "ours"))
                )
                print(f"{name}, {verb}: {ours / theirs:.2f} times {theirs:.1f} s", flush=True)


def workers(given):
    """At the default budgets. Starting the workers counts."""
    for name in given.names:
        for verb in given.verbs or ("evaluate", "debug", "simplify", "explain"):
            with tempfile.TemporaryDirectory() as folder:
                named = system(name, given.agents, folder)
                one, two = (
                    seconds(HERE, verb, [*named, "--workers", n, "--out", f"{n}.csv"], folder)
                    for n in "12"
                )
                is_same = len({Path(folder, f"{n}.csv").read_text() for n in "12"}) == 1
            print(f"{name}, {verb}: {one / two:.2f} times as fast as {one:.0f} s", end=", ")
            print("the same result" if is_same else "ANOTHER RESULT", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", type=Path, help="the folder of the agents' ONNX files")
    parser.add_argument("names", nargs="+", choices=[*AGENTS, "function", "memory"])
    parser.add_argument("--release", type=Path, help="its source; without it, workers are timed")
    parser.add_argument("--verbs", nargs="+", choices=list(SIZES))
    given = parser.parse_args()
    (releases if given.release else workers)(given)


if __name__ == "__main__":
    main()
