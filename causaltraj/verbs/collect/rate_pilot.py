"""The pilot that measures the policy's own return, and finds a mutation rate that suits it."""

import math
from dataclasses import replace

import numpy as np

from causaltraj.logs.designs import Design
from causaltraj.logs.settings import Pilot
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.controllers import DEFAULT_ALONE, POLICY_ALONE
from causaltraj.rollout.pilots.network_gate import References
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import System
from causaltraj.stats.paired import Gain

MIN_KEPT, MAX_KEPT, AIMED_KEPT = 0.4, 0.95, 0.7  # shares of the reward
MIN_RATE = 0.002
MAX_RATE = 0.5
MAX_MOVES = 5
MIN_EPISODES = 2
MAX_EPISODES = 20
EPISODES_PER_PILOT_EPISODE = 12
MIN_EPISODES_TO_TUNE = 8  # of the log
MIN_EPISODES_TO_RAISE = 6  # of the pilot: fewer often all escape a failure by luck
# The first move needs a share that lies outside by this many standard errors.
MARGIN = 1.5


class RatePilot:
    """All its controllers play the same few episodes, a small part of the log's number."""

    def __init__(self, rollouts: Rollouts, seed: int, log_episodes: int) -> None:
        count = np.clip(log_episodes // EPISODES_PER_PILOT_EPISODE, MIN_EPISODES, MAX_EPISODES)
        self._seeds = EpisodeSeed(seed, Purpose.PILOT, 0).episodes(int(count))
        self._may_tune = log_episodes >= MIN_EPISODES_TO_TUNE
        # So few episodes are not worth starting workers for, unless they are slow.
        is_slow = not rollouts.system.default_features.is_readable
        self._rollouts = rollouts if is_slow else rollouts.here()
        stateless = self._rollouts.of(rollouts.system.without_states())
        self._policy, self._default = stateless.outcomes([POLICY_ALONE, DEFAULT_ALONE], self._seeds)

    def references(self) -> References:
        ends = self._policy, self._default
        return References(
            *(float(e.returns.mean()) for e in ends), *(float(e.steps.mean()) for e in ends)
        )

    def record(self) -> Pilot:
        return Pilot(len(self._seeds), *self.references()[:3])

    def tuned(self, system: System, design: Design) -> Design:
        """The design as it is, unless its episodes clearly keep too little or too much."""
        gain = self._policy.returns - self._default.returns
        lead = Gain.by_student(gain)
        if not self._may_tune or lead.mean <= 2 * lead.std_error:
            return design
        rollouts = self._rollouts.of(system)
        too_low, too_high = 0.0, 1.0  # rates
        for move in range(MAX_MOVES):
            gained = rollouts.outcomes([design], self._seeds)[0].returns - self._default.returns
            kept = gained.mean() / lead.mean
            error = Gain.by_student(gained - kept * gain).std_error / lead.mean
            margin = 0 if move else MARGIN * error
            if kept + margin < (MIN_KEPT + 0.1 * (move > 0)):
                too_high = design.rate
                rate = design.rate * _factor(kept)
            elif kept - margin > MAX_KEPT and len(gain) >= MIN_EPISODES_TO_RAISE:
                too_low = design.rate
                rate = design.rate * 1.75
            else:
                break
            if too_low and too_high < 1:
                rate = math.sqrt(too_low * too_high)
            rate = float(f"{np.clip(rate, MIN_RATE, MAX_RATE):.2g}")
            if rate == design.rate:
                break
            design = replace(design, mutation_rate=rate)
        return design


def _factor(kept: float) -> float:
    """If each mutation cost a fixed share of what is left, this would keep `AIMED_KEPT`."""
    return math.log(AIMED_KEPT) / math.log(max(kept, 0.02))
