"""Better actions and patches from a log alone, held to plain loops and to dynamic programming."""

import tempfile
import time
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd

import causaltraj as ct
from benchmarks.agents import AGENTS
from benchmarks.cases import toy_case
from benchmarks.logs_alone import ACTIONS, HORIZON, SmallWorld
from benchmarks.parts import run_parts
from causaltraj.policies.actors import actor_for
from data.stockroom import Stockroom, reorder

RATE = 0.1


def batched(function):
    def act(observations):
        return function(observations)

    act.batched = True
    return act


def mean_return(envs, act, episodes):
    """A plain loop, over each lane's first episode."""
    returns = []
    for seed in range(10_000, 10_000 + episodes, envs.num_envs):
        seen, _ = envs.reset(seed=seed)
        total, is_playing = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
        while is_playing.any():
            seen, reward, terminated, truncated, _ = envs.step(np.asarray(act(seen)))
            total += reward * is_playing
            is_playing &= ~(terminated | truncated)
        returns.append(total)
    return float(np.mean(returns))


def record(envs, act, folder, steps, seed, rate=RATE, **names):
    options = {"design": "step", "mutation_rate": rate, "abstraction": "bins:2", **names}
    with ct.VectorRecorder(envs, folder, seed=seed, **options) as recorder:
        seen, _ = recorder.reset(seed=seed * envs.num_envs)
        for _ in range(steps):
            seen = recorder.step(act(seen))[0]
    return ct.read_log(folder)


def mended(make, act, steps, seed, episodes, rate=RATE):
    with tempfile.TemporaryDirectory() as folder:
        log = record(make(), act, folder, steps, seed, rate)
        start = time.process_time()
        faults = ct.debug(log, progress=False)
        seconds = time.process_time() - start
    own = mean_return(make(), act, episodes)
    count = faults.to_frame()["confirmed"].sum()
    after = mean_return(make(), ct.PatchedPolicy(act, faults), episodes) if count else own
    before, (low, high) = faults.search.before, faults.search.gain_interval
    return {
        "episodes": log.n_episodes,
        "seconds": seconds,
        "own": own,
        "estimate": before.mean_return,
        "own_low": before.return_low,
        "own_high": before.return_high,
        "patches": count,
        "gain": after - own,
        "promise": faults.return_after - faults.return_before,
        "low": low,
        "high": high,
        "first": faults.to_frame().query("confirmed")["change"].head(1).sum(),
    }


def show(name, rows):
    print(f"\n{name}\n{pd.DataFrame(rows).round(1).to_string(index=False)}", flush=True)


class Heater(Stockroom):
    """A Box action is the power. The right one falls with the temperature."""

    def __init__(self, num_envs=1024):
        super().__init__(num_envs)
        self.single_action_space = gym.spaces.Box(0, 1, (1,))
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)

    def _observations(self):
        self.seen = super()._observations()
        return self.seen

    def step(self, actions):
        miss = np.asarray(actions)[:, 0] - right_power(self.seen)[:, 0]
        is_over = self.day == 28
        seen, _, *rest = super().step(np.zeros(self.num_envs, int))
        return seen, (self.np_random.normal(1, 1, len(miss)) - 8 * miss**2) * (not is_over), *rest


def right_power(seen):
    return np.clip(1 - seen[:, 2:] / 30, 0, 1)


@batched
def frugal(seen):
    """Too little power when it is cold."""
    return (right_power(seen) - 0.5 * (seen[:, 2:] < 10)).astype(np.float32)


def own_simulators(given):
    show(
        "stockroom", [mended(partial(Stockroom, 4096), reorder, 28, s, 16_384) for s in given.seeds]
    )
    show("heater", [mended(partial(Heater, 4096), frugal, 28, s, 16_384) for s in given.seeds])


# Where the agent's action is replaced, and by which.
PLANTED = {
    "cartpole": {
        "leaning right": (lambda x: x[:, 2] > 0.03, 0),
        "tipping, right of centre": (lambda x: (x[:, 3] > 0.33) & (x[:, 0] > 0), 0),
        "tipping left": (lambda x: (x[:, 3] < -0.3) & (x[:, 2] < -0.01), 1),
    },
    "lunarlander": {
        "low and sinking": (lambda x: (x[:, 1] < 0.25) & (x[:, 3] < -0.17), 0),
        "tilted": (lambda x: x[:, 4] > 0.12, 1),
        "drifting right": (lambda x: (x[:, 0] > 0.1) & (x[:, 2] > 0) & (x[:, 1] > 0.3), 3),
    },
}


def simulator(name, seed):
    if name == "cartpole":
        return gym.make_vec("CartPole-v1", 1000)
    import envpool

    warnings.filterwarnings("ignore", "EnvPool seeds")  # Its lanes go on to new episodes anyway.
    return envpool.make_gymnasium("LunarLander-v2", num_envs=200, seed=200 * seed, num_threads=1)


def planted(given):
    for name, steps, episodes in (("cartpole", 1000, 2000), ("lunarlander", 3500, 600)):
        actor = actor_for(ct.load_policy(given.agents / AGENTS[name][1]), None, False)

        def agent(seen, actor=actor):
            return actor.outputs(np.float32(seen), [])

        print(f"\n{name} returns {mean_return(simulator(name, 0), agent, episodes):.0f}")
        for fault, (where, wrong) in PLANTED[name].items():
            act = batched(lambda x, w=where, a=wrong, own=agent: np.where(w(x), a, own(x)))
            makers = {seed: partial(simulator, name, seed) for seed in given.seeds}
            show(fault, [mended(make, act, steps, s, episodes) for s, make in makers.items()])


def toy_table(env, actions, episodes, rng, rate, is_stuck=False):
    """Episodes of FrozenLake or Taxi, drawn from the environment's own table."""
    model, n_actions = env.unwrapped.P, env.action_space.n
    outcomes = np.zeros((len(model), n_actions, 3, 4))
    for s, a in np.ndindex(outcomes.shape[:2]):
        outcomes[s, a, : len(model[s][a])] = model[s][a]
    chances, onward, rewards, ends = np.moveaxis(outcomes, -1, 0)
    episode = np.arange(episodes)
    state = rng.choice(len(model), episodes, p=env.unwrapped.initial_state_distrib)
    stuck = np.full((episodes, len(model)), -1)
    steps = []
    for step in range(env.spec.max_episode_steps):
        known = stuck[episode, state]
        mutated = np.where(known < 0, rng.random(len(state)) < rate, known == 1)
        if is_stuck:
            stuck[episode, state] = mutated
        action = np.where(mutated, rng.integers(n_actions, size=len(state)), actions[state])
        limits = chances[state, action].cumsum(axis=1)[:, :-1]
        drawn = state, action, (rng.random((len(state), 1)) > limits).sum(axis=1)
        row = {"episode": episode, "step": step, "state": state, "action": action}
        row |= {"policy_action": actions[state], "mutated": mutated, "reward": rewards[drawn]}
        row["propensity"] = np.where(known < 0, 1 - rate, ~mutated)
        steps.append(pd.DataFrame(row | {"terminated": ends[drawn] > 0}))
        episode, state = episode[ends[drawn] == 0], onward[drawn][ends[drawn] == 0].astype(int)
        if not len(episode):
            break
    return pd.concat(steps).sort_values(["episode", "step"], ignore_index=True)


def optimal(given):
    for env_id in ("FrozenLake-v1", "Taxi-v4"):
        env, actions = gym.make(env_id), toy_case(env_id).table.argmax(axis=1)
        for is_stuck in (False, True):
            tables = (
                toy_table(env, actions, 4000, np.random.default_rng(seed), RATE, is_stuck)
                for seed in range(given.runs)
            )
            found = [ct.debug(table, progress=False).to_frame() for table in tables]
            count = sum(own["confirmed"].any() for own in found)
            print(f"{env_id}, coins by state {is_stuck}: {count} of {len(found)}", flush=True)


def action_gains(world):
    """By state and action, against the greedy one, if the logger goes on."""
    values, gains = np.zeros(len(world.greedy)), []
    for _ in range(HORIZON):
        by_action = world.chances + world.moves @ values
        gains.insert(0, by_action - by_action[np.arange(len(values)), world.greedy, None])
        values = (world.logger * by_action).sum(axis=1)
    return np.concatenate(gains)


def by_action_results(seed, episodes, epsilon, has_coins):
    world, rng = SmallWorld(seed, epsilon), np.random.default_rng([seed, episodes])
    table = world.table(episodes, rng)
    if has_coins:  # The same logger, told as a coin and a uniform draw.
        is_greedy = table["action"] == table["policy_action"]
        by_draw = epsilon / ACTIONS / table.pop("action_probability")
        table = table.assign(mutated=~is_greedy | (rng.random(len(table)) < by_draw))
        log = ct.convert(table.assign(propensity=1 - epsilon))
    else:
        log = ct.convert(table, actions=ACTIONS)
    found = ct.estimate(log, by_action=True, resamples=400, seed=seed).to_frame()
    truth = action_gains(world)[found["state"].astype(int), found["action"].astype(int)]
    covers = (found["ci_low"] <= truth) & (truth <= found["ci_high"])
    return found.assign(covers=covers, wrong=found["clear"] & (found["effect"] * truth <= 0))


def by_action(given):
    for episodes in (300, 2000, 10_000):
        for epsilon in (0.1, 0.3):
            for has_coins in (True, False):
                runs = (by_action_results(s, episodes, epsilon, has_coins) for s in range(20))
                table = pd.concat(runs)
                known = table[table["status"] == "ok"]
                print(
                    f"{episodes} episodes, epsilon {epsilon}, coins {has_coins}: "
                    f"{len(known)} of {len(table)} estimated, "
                    f"{known['covers'].mean():.1%} covered, "
                    f"{table['wrong'].sum()} wrong of {table['clear'].sum()} clear",
                    flush=True,
                )


def main():
    options = {
        "--seeds": {"type": int, "nargs": "+", "default": [1, 2]},
        "--runs": {"type": int, "default": 50},
    }
    run_parts(__doc__, [by_action, optimal, own_simulators, planted], options)


if __name__ == "__main__":
    main()
