"""Vector simulators whose true figures are known."""

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

MODES = list(AutoresetMode)
SHORT, LONG = 2, 20
# Half of the episodes are short and fail. A step pays 1 for the action that the cue names.
MEAN_LENGTH = (SHORT + LONG) / 2


class Cues(VectorEnv):
    """One generator serves all lanes, and each array is written over at every step."""

    def __init__(self, num_envs=64, mode=AutoresetMode.NEXT_STEP, keeps_final=True):
        self.num_envs = num_envs
        self.mode = mode
        self.metadata = {"autoreset_mode": mode}
        self.keeps_final = keeps_final
        self.single_observation_space = gym.spaces.Box(-1, LONG, (2,))
        self.single_action_space = gym.spaces.Discrete(2)
        self.seen = np.zeros((num_envs, 2), np.float32)  # the cue, and the step's number
        self.length = np.zeros(num_envs, int)
        self.ended = np.zeros(num_envs, bool)
        self.is_closed = False

    def draw_lengths(self, count):
        return self.np_random.choice([SHORT, LONG], count)

    def start(self, lanes):
        self.length[lanes] = self.draw_lengths(lanes.sum())
        self.seen[lanes, 0] = self.np_random.uniform(-1, 1, lanes.sum())
        self.seen[lanes, 1] = 0
        self.ended[lanes] = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        return self.seen, {}

    def pay(self, actions):
        return 1.0 * (actions == (self.seen[:, 0] > 0))

    def step(self, actions):
        mode = self.mode
        stale = self.ended.copy()
        assert mode is AutoresetMode.NEXT_STEP or not stale.any()
        rewards = np.where(stale, 1000, self.pay(actions))
        self.seen[:, 0] = self.np_random.uniform(-1, 1, self.num_envs)
        self.seen[:, 1] += 1
        ended = (self.seen[:, 1] == self.length) & ~stale
        self.ended = ended.copy()
        infos = {"is_success": ended & (self.length == LONG), "_is_success": ended}
        if mode is AutoresetMode.SAME_STEP:
            infos = {"final_info": infos, "_final_info": ended}
            if self.keeps_final:
                infos |= {"final_obs": self.seen.copy(), "_final_obs": ended}
        self.start(self.ended.copy() if mode is AutoresetMode.SAME_STEP else stale)
        return self.seen, rewards, ended, np.zeros(self.num_envs, bool), infos

    def close_extras(self):
        self.is_closed = True


def batched(function):
    function.batched = True
    return function


@batched
def follow(seen):
    return 1 * (seen[:, 0] > 0)


@batched
def flawed(seen):
    """Wrong at a quarter of its steps."""
    return 1 * ((seen[:, 0] > 0) & (seen[:, 0] < 0.5))
