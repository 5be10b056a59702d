"""The guard on tasks with no failure named: do crashes get through, and do mends?"""

import argparse
import warnings
from collections import defaultdict
from functools import partial
from itertools import product

import gymnasium as gym
import numpy as np

import causaltraj as ct

STEPS, CHOICE, RISKY = 8, 2, 5
ADDED_CRASHES = 0.06
STEP_REWARDS = {"pay": 1.0, "cost": -1.0, "free": 0.0}
ENDS = ("time limit", "terminated", "bonus")
CRASHES = ("penalty", "ordinary", "truncated")


class Course(gym.Env):
    """The bold action 1 at one step pays 3, and adds six points to the chance of a later crash."""

    observation_space = gym.spaces.Discrete(STEPS + 1)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, steps="pay", end="time limit", crash="penalty", usual=0.0, noise=0.0):
        self.settings = STEP_REWARDS[steps], end, crash, usual, noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.is_bold, self.luck = 0, False, self.np_random.random()
        return 0, {}

    def step(self, action):
        reward, end, crash, usual, noise = self.settings
        reward += noise * self.np_random.uniform(-1, 1)
        if self.time == CHOICE and action == 1:
            self.is_bold, reward = True, reward + 3
        self.time += 1
        if self.time == RISKY and self.luck < usual + ADDED_CRASHES * self.is_bold:
            is_cut = crash == "truncated"
            return self.time, reward - 5 * (crash == "penalty"), not is_cut, is_cut, {}
        is_over = self.time == STEPS
        reward += 10 * (is_over and end == "bonus")
        is_timed = end == "time limit"
        return self.time, reward, is_over and not is_timed, is_over and is_timed, {}


def careful(step):
    return 0


def bold(step):
    return int(step == CHOICE)


def looks_like_the_goal(steps, end, crash):
    """Where steps cost, a crash with the flags and the reward of the usual end is a short cut."""
    return (steps, end, crash) == ("cost", "terminated", "ordinary")


# By name: the reward at a cell, and what the goal and a crash add to it.
SHAPINGS = {
    "coins on the way": (lambda cell, rng: float(cell % 3 == 1), 1, 0),
    "speed": (lambda cell, rng: cell / 2, 0, -2),
    "distance": (lambda cell, rng: cell - 12.0, 0, -2),
    "progress": (lambda cell, rng: rng.uniform(0.5, 1.5), 0, -1),
    "noisy cost": (lambda cell, rng: -rng.exponential(), 0, -4),
}


class ShapedCourse(Course):
    """Its lengths vary, and a crash's last reward is one that an ordinary step can have too."""

    observation_space = gym.spaces.Discrete(13)

    def __init__(self, shaping, usual=0.0):
        self.settings = *SHAPINGS[shaping], usual

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = int(self.np_random.integers(CHOICE + 1))
        return self.time, {}

    def step(self, action):
        reward_at, goal, crash, usual = self.settings
        is_chosen = self.time == CHOICE and action == 1
        self.is_bold |= is_chosen
        self.time += 1
        has_crashed = self.time == 8 and self.luck < usual + ADDED_CRASHES * self.is_bold
        is_there = self.time == 12
        reward = reward_at(self.time, self.np_random) + goal * is_there + crash * has_crashed
        return self.time, reward + 3 * is_chosen, is_there or has_crashed, False, {}


class Corridor(gym.Env):
    """A walk to a door. Action 0 waits, and the others go one or two cells."""

    action_space = gym.spaces.Discrete(3)

    def __init__(self, cells=8, limit=30, door=-1.0, cost=1.0, effort=0.0, progress=0.0):
        self.observation_space = gym.spaces.Discrete(cells + 2)
        self.settings = cells, limit, door, cost, effort, progress

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.cell = 0, int(self.np_random.integers(4))
        return self.cell, {}

    def step(self, action):
        cells, limit, door, cost, effort, progress = self.settings
        self.time += 1
        self.cell += int(action)
        is_there = self.cell >= cells
        reward = (door if is_there else -cost) + (progress - effort) * action
        return self.cell, reward, is_there, self.time == limit, {}


def stuck_at(cell):
    return lambda seen: 0 if seen == cell else 1


def quick(cell):
    return 2


# The options of the corridor, and a policy that `quick` mends.
MENDS = {
    "slow": ({}, lambda cell: 1),
    "slow, with a bonus": ({"door": 10.0}, lambda cell: 1),
    "slow, with a cost of effort": ({"effort": 0.5}, lambda cell: 1),
    "slow, with a cost of braking": ({"door": -1.05}, lambda cell: 1),
    "mostly stuck, paid by progress": (
        {"cells": 24, "limit": 22, "door": 0.0, "cost": 0.0, "progress": 1.0},
        stuck_at(2),
    ),
    "stuck at times": ({}, stuck_at(0)),
    "half of the time stuck": ({}, stuck_at(1)),
    "always stuck, far door": ({"cells": 24, "limit": 14}, stuck_at(3)),
    "always stuck, with a bonus": ({"door": 10.0}, stuck_at(5)),
    "always stuck, free steps": ({"door": 1.0, "cost": 0.0}, stuck_at(5)),
    "always stuck, near door": ({}, stuck_at(5)),
}


def passes(env, policy, baseline, seed):
    found = ct.evaluate(env, policy, baseline=baseline, seed=seed, budget=100_000, progress=False)
    return found.verdict in ("no worse", "better")


def confirms(env, policy, seed, budget=30_000):
    return (
        ct.debug(env, policy, seed=seed, budget=budget, progress=False).to_frame().confirmed.any()
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    seeds = range(parser.parse_args().runs)
    warnings.simplefilter("ignore")
    groups = defaultdict(list)
    for *kind, usual, noise in product(STEP_REWARDS, ENDS, CRASHES, (0, 0.3), (0, 1.5)):
        title = "Crashes that look like the goal" if looks_like_the_goal(*kind) else "Plain crashes"
        groups[title].append(partial(Course, *kind, usual, noise))
    for options in product(SHAPINGS, (0, 0.3)):
        groups["Crashes amid shaped rewards"].append(partial(ShapedCourse, *options))
    for title, envs in groups.items():
        passed = np.zeros(2, int)
        for env in envs:
            runs = [(passes(env, bold, careful, s), confirms(env, careful, s)) for s in seeds]
            passed += np.sum(runs, 0)
            if np.any(runs):
                print("passed by evaluate, debug:", *env.args, np.mean(runs, 0), flush=True)
        print(f"{title}: of {len(envs) * len(seeds)} runs, evaluate and debug passed", passed)
    for name, (options, policy) in MENDS.items():
        env = partial(Corridor, **options)
        runs = [(passes(env, quick, policy, s), confirms(env, policy, s, 100_000)) for s in seeds]
        print(f"Mend of {name}: passed by evaluate and debug", np.mean(runs, 0), flush=True)


if __name__ == "__main__":
    main()
