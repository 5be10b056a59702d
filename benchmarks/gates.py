"""The share of steps in which the policy must act for 90% of the reward, by gate and baseline."""

import warnings

import gymnasium as gym
import numpy as np
import pandas as pd
from scipy import optimize, special

import causaltraj as ct
from benchmarks.agents import AGENTS, arguments
from benchmarks.cases import lava_case
from causaltraj.policies.actors import actor_for

# 5,000 mutated episodes of the lava agent take about 450,000 steps.
BUDGETS = {"pong": 60_000, "lava": 450_000}
CHECK_EPISODES = {"pong": 32, "hopper": 60, "lunarlander": 300}


def exact_steps_for_90(case, scores):
    default, own = case.ends

    def shortfall(offset):
        return (
            case.task.pruned(case.table, special.expit(scores + offset))[0]
            - default
            - 0.9 * (own - default)
        )

    offset = optimize.brentq(shortfall, -scores.max() - 20, -scores.min() + 20, xtol=0.01)
    return case.task.pruned(case.table, special.expit(scores + offset))[1]


def on_lava(agent, seed):
    warnings.filterwarnings("ignore", "Nothing was learned")  # Two episodes cannot show it.
    case = lava_case(str(agent))
    gate = ct.regularize(
        case.env,
        agent,
        stochastic=True,
        budget=BUDGETS["lava"],
        eval_episodes=2,
        seed=seed,
        progress=False,
    )
    logits = actor_for(ct.load_policy(agent), None, False).scored(case.task.observations, [])[1]
    scores = {
        "gate": gate.score(case.task.observations),
        "random": np.zeros(len(logits)),
        "spread": 20.0 * np.ptp(logits, axis=1),
    }
    return {method: exact_steps_for_90(case, values) for method, values in scores.items()}


def recovered_in_a_plain_loop(env, agent, gate, seed, episodes, max_steps):
    """What a policy that was asked for 90% keeps, on episodes that the gate's curve never saw.

    Each run has resets of its own, and the whole policy plays them too.
    """
    env = gym.make(env) if isinstance(env, str) else env()

    def mean_return(recovered):
        policy = ct.RegularizedPolicy(agent, gate, recovered=recovered, seed=seed)
        total = 0
        for episode in range(episodes):
            observation, _ = env.reset(seed=1000 * seed + episode)
            policy.reset()
            for _ in range(max_steps):
                observation, reward, terminated, truncated, _ = env.step(policy(observation))
                total += reward
                if terminated or truncated:
                    break
        return total / episodes

    default = gate.to_frame().query("method == 'gate'")["mean_return"].iloc[0]
    return (mean_return(0.9) - default) / (mean_return(1) - default)


def one_gate(name, folder, seed):
    env, file, options = AGENTS[name]
    if name == "lava":
        return on_lava(folder / file, seed)
    gate = ct.regularize(
        env, folder / file, budget=BUDGETS.get(name, 250_000), seed=seed, progress=False, **options
    )
    summary = gate.summary().set_index("method")
    steps = options.get("max_steps", 1000)
    return {
        **summary["steps_for_90"],
        **summary["policy_steps_for_90"].add_suffix(" steps"),
        "recovered": recovered_in_a_plain_loop(
            env, folder / file, gate, seed, CHECK_EPISODES.get(name, 100), steps
        ),
    }


def main():
    given = arguments(__doc__, list(AGENTS))
    for name in given.names:
        table = pd.DataFrame(
            [one_gate(name, given.folder, seed) for seed in given.seeds], given.seeds
        )
        table.loc["mean"] = table.mean()
        print(f"\n{name}\n{table.round(3).to_string()}", flush=True)


if __name__ == "__main__":
    main()
