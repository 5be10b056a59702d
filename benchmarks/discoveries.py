"""How often does a log with no effect show q < 0.05, and how many real effects are found?"""

import argparse

import gymnasium as gym
import numpy as np

import causaltraj as ct
from benchmarks.cases import LAVA, OWN_AGENT, toy_case
from causaltraj.logs.designs import first_visits

ESTIMATORS = ("ipw", "aipw", "markov")


class Autopilot(gym.Wrapper):
    """Takes the competent policy's action whatever it is told, so both arms are that policy."""

    def __init__(self, env_id):
        super().__init__(gym.make(env_id))
        self.policy = toy_case(env_id).policy

    def step(self, action):
        return self.env.step(self.policy(self.unwrapped.s))


def discoveries(log, **options):
    return int(
        (
            ct.estimate(log, resamples=100, progress=False, **options).to_frame()["q_value"] < 0.05
        ).sum()
    )


def autopilot_log(env_id, design, episodes, seed):
    policy = toy_case(env_id).policy
    options = {
        "design": design,
        "mutation_rate": 0.2,
        "episodes": episodes,
        "seed": seed,
        "progress": False,
    }
    return ct.collect(lambda: Autopilot(env_id), policy, **options)


def redrawn(log, seed):
    """The same episodes with new coins, one per state and episode."""
    steps = log.steps[["episode", "step", "state", "reward", "terminated"]]
    first = first_visits(steps["episode"].to_numpy(), steps["state"].factorize()[0])
    coins = np.random.default_rng(seed).random(len(steps))[first] >= 0.2
    return ct.convert(steps.assign(followed_policy=coins), design="state", mutation_rate=0.2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agent", default=OWN_AGENT, help="an ONNX agent for the lava crossing")
    parser.add_argument("--logs", type=int, default=200)
    arguments = parser.parse_args()
    seeds = range(arguments.logs)

    def tell(name, logs):
        found = [[discoveries(log, estimator=e) > 0 for e in ESTIMATORS] for log in logs]
        print(f"{name}: any q < 0.05 {ESTIMATORS}: {np.mean(found, axis=0)}", flush=True)

    for env_id in ("FrozenLake-v1", "Taxi-v4"):
        for design in ("state", "step"):
            tell(f"{env_id}, {design}", (autopilot_log(env_id, design, 300, s) for s in seeds))
    options = {"stochastic": True, "mutation_rate": 0.2, "progress": False}
    lava = ct.collect(LAVA, arguments.agent, episodes=2000, **options)
    tell("lava, coins redrawn", (redrawn(lava, seed) for seed in seeds[::4]))
    real = ct.collect(LAVA, arguments.agent, episodes=5000, **options)
    found = {estimator: discoveries(real, estimator=estimator) for estimator in ESTIMATORS}
    print(f"lava, 5,000 real episodes: {found} discoveries")


if __name__ == "__main__":
    main()
