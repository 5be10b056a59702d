"""How often `debug` confirms an edit that gains nothing, on published agents' noisy episodes."""

from functools import partial
from itertools import permutations

import gymnasium as gym
import numpy as np

import causaltraj as ct
from benchmarks.agents import AGENTS, arguments
from causaltraj.stats.paired import Gain
from causaltraj.verbs.debug.confirmation import ERROR_RATE, MIN_PLANNED

BUDGET = 300_000
EPISODES, RESAMPLES = 1000, 4000


class Placebo(gym.Wrapper):
    """The agent's own action is taken, whatever is asked. Another one only shifts the later noise.

    So an edit changes how episodes go, and its true gain is zero.
    """

    def __init__(self, env, file):
        super().__init__(env)
        self.agent = ct.load_policy(file)

    def reset(self, *, seed=None, options=None):
        self.seen, info = self.env.reset(seed=seed, options=options)
        return self.seen, info

    def step(self, action):
        own = self.agent(self.seen)
        if not np.array_equal(action, own):
            self.np_random.random()
        self.seen, *rest = self.env.step(own)
        return self.seen, *rest


def returns_of(name, folder):
    env_id, file, _ = AGENTS[name]
    env = gym.wrappers.RecordEpisodeStatistics(gym.make(env_id), EPISODES)
    policy = ct.load_policy(folder / file)
    for seed in range(EPISODES):
        (seen, _), ends = env.reset(seed=seed), ()
        while not any(ends):
            seen, _, *ends, _ = env.step(policy(seen))
    return np.array(env.return_queue)


def false_share(differences):
    """Of the confirmation's test, at its least size, on real differences shifted to a mean of 0."""
    draws = np.random.default_rng(0).choice(
        differences - differences.mean(), (RESAMPLES, MIN_PLANNED)
    )
    return np.mean([gain.mean > 0 and gain.p_value < ERROR_RATE for gain in map(Gain.of, draws)])


def main():
    given = arguments(__doc__, ["lunarlander-a2c", "lunarlander-dqn", "lunarlander"])
    returns = {name: returns_of(name, given.folder) for name in given.names}
    for before, after in permutations(returns, 2):
        print(
            f"{after} less {before}: {false_share(returns[after] - returns[before]):.1%}",
            flush=True,
        )
    for name in given.names:
        env_id, file, _ = AGENTS[name]
        path = str(given.folder / file)
        options = {"wrappers": [partial(Placebo, file=path)], "budget": BUDGET, "progress": False}
        tested = confirmed = 0
        for seed in given.seeds:
            table = ct.debug(env_id, path, seed=seed, **options).to_frame()
            tested += (table["stage"] != "search").any()
            confirmed += table["confirmed"].any()
            print(
                name, seed, f"runs with a finalist: {tested}, with a fault: {confirmed}", flush=True
            )


if __name__ == "__main__":
    main()
