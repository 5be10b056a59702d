"""Plant faults at random, and count what `debug` confirms and mends."""

import argparse
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd

import causaltraj as ct
from benchmarks.agents import AGENTS
from benchmarks.cases import TablePolicy, toy_case
from benchmarks.exact import toy_text_task
from causaltraj.policies.actors import actor_for

CHECK_EPISODES = 60


def value_of(case, policy):
    return case.task.value(np.eye(case.table.shape[1])[[policy(s) for s in case.task.observations]])


def planted_table(case, rng, count):
    """A policy with `count` wrong actions, and what each alone costs. Every other is a detour."""
    actions, costs = case.table.argmax(axis=1), {}
    visits = case.task.occupancy(case.table).sum(axis=0)
    best, faulty = case.task.value(case.table), actions.copy()
    while len(costs) < count:
        state = int(rng.choice(len(visits), p=visits / visits.sum()))
        changed = np.where(
            np.arange(len(actions)) == state, rng.integers(case.table.shape[1]), actions
        )
        cost = best - value_of(case, TablePolicy(changed))
        is_detour = cost < 10 * visits[state]
        if state not in costs and cost > 1e-9 and (is_detour or len(costs) % 2):
            costs[state], faulty[state] = cost, changed[state]
    return TablePolicy(faulty), costs


def taxi(given):
    case, faults, runs = toy_case("Taxi-v4"), [], []
    for seed in given.seeds:
        policy, costs = planted_table(case, np.random.default_rng(seed), 3)
        found = ct.debug(case.env, policy, seed=seed, progress=False)
        confirmed = set(found.to_frame().query("confirmed")["state"].astype(int))
        faults += [{"cost": cost, "found": state in confirmed} for state, cost in costs.items()]
        shortfall = case.ends[1] - value_of(case, ct.PatchedPolicy(policy, found))
        runs.append(
            {
                "optimal": shortfall < 1e-9,
                "shortfall": shortfall,
                "others": len(confirmed - set(costs)),
                "missable": found.missable,
            }
        )
    table = pd.DataFrame(faults)
    print(
        table.groupby(pd.cut(table["cost"], [0, 0.1, 0.5, np.inf], right=False))["found"].agg(
            ["sum", "size"]
        )
    )
    print(pd.DataFrame(runs).agg(["mean", "max"]).to_string())


def optimal(given):
    """The policies are optimal at a discount of almost 1, and episodes hardly ever time out."""
    tasks = [
        ("Taxi-v4", {}),
        ("Taxi-v4", {"is_rainy": True}),
        ("FrozenLake-v1", {}),
        ("FrozenLake8x8-v1", {}),
    ]
    for name, options in tasks:
        policy = TablePolicy(
            toy_text_task(gym.make(name, **options)).greedy_policy(0.9995).argmax(axis=1)
        )
        runs = [
            ct.debug(
                name,
                policy,
                env_kwargs=options,
                max_steps=1000,
                budget=150_000,
                seed=seed,
                progress=False,
            )
            for seed in given.seeds
        ]
        print(
            name,
            options,
            sum(run.to_frame()["confirmed"].any() for run in runs),
            "of",
            len(runs),
            flush=True,
        )


@dataclass
class Planted:
    """Takes one fixed action inside a box over two features."""

    policy: object
    features: np.ndarray
    signs: np.ndarray
    thresholds: np.ndarray
    action: int
    pure = True

    def inside(self, observations):
        return (
            self.signs * (np.asarray(observations)[..., self.features] - self.thresholds) > 0
        ).all(axis=-1)

    def act_batch(self, observations, *, rngs, memories):
        own = actor_for(self.policy, None, False).outputs(observations, [])
        return np.where(self.inside(observations), self.action, own).tolist()

    def __call__(self, observation):
        return self.action if self.inside(observation) else self.policy(observation)


def play(env, policy, episodes=CHECK_EPISODES):
    """The mean return, the observations, and whether each action was the inner policy's own."""
    total, seen, followed = 0, [], []
    for seed in range(episodes):
        (observation, _), done = env.reset(seed=seed), False
        while not done:
            seen.append(observation)
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            total, done = total + reward, terminated or truncated
            followed.append(getattr(policy, "followed", True))
    return total / episodes, np.array(seen), np.array(followed)


def regions(given, name):
    """A planting counts if it costs 15% to 80% of the gap between the policy and random play."""
    env_id, file, _ = AGENTS[name]
    env, agent, rows = gym.make(env_id), ct.load_policy(given.agents / file), []
    own, seen, _ = play(env, agent)
    env.action_space.seed(0)
    gap = own - play(env, lambda _: env.action_space.sample())[0]
    for seed in given.seeds:
        rng, loss = np.random.default_rng(seed), 0
        while not 0.15 * gap < loss < 0.8 * gap:
            features = rng.choice(min(6, seen.shape[1]), 2, replace=False)
            thresholds = np.array(
                [np.quantile(seen[:, f], rng.uniform(0.1, 0.9)) for f in features]
            )
            policy = Planted(
                agent,
                features,
                rng.choice([-1, 1], 2),
                thresholds,
                int(rng.integers(env.action_space.n)),
            )
            loss = own - play(env, policy, 12)[0]
        found = ct.debug(env_id, policy, seed=seed, progress=False)
        before = play(env, policy)[0]
        after, visited, followed = play(env, ct.PatchedPolicy(policy, found))
        inside = policy.inside(visited[~followed]).mean() if not followed.all() else np.nan
        rows.append(
            {
                "loss": own - before,
                "regained": (after - before) / (own - before),
                "rules": found.to_frame()["confirmed"].sum(),
                "inside": inside,
            }
        )
    table = pd.DataFrame(rows, given.seeds)
    print(pd.concat([table, table.agg(["mean"])]).round(2).to_string())


def stalling_driver(observation):
    """Pushes with the motion, but brakes on its way up the right slope. It never sees the goal."""
    position, velocity = observation
    return 0 if velocity < 0 or (position > -0.3 and velocity > 0) else 2


def mountaincar(given):
    for seed in given.seeds:
        found = ct.debug("MountainCar-v0", stalling_driver, seed=seed, progress=False)
        env = gym.make("MountainCar-v0")
        returns = [
            play(env, p)[0] for p in (stalling_driver, ct.PatchedPolicy(stalling_driver, found))
        ]
        print(seed, returns, *found.confirmed_rows["change"], flush=True)


def main():
    parts = {"taxi": taxi, "optimal": optimal, "mountaincar": mountaincar}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=[*parts, "cartpole", "lunarlander"])
    parser.add_argument("--agents", type=Path, help="the folder of the published agents")
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    given = parser.parse_args()
    given.seeds = range(given.first_seed, given.first_seed + given.runs)
    for name in given.parts:
        print(f"\n{name}", flush=True)
        parts[name](given) if name in parts else regions(given, name)


if __name__ == "__main__":
    main()
