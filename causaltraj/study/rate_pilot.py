"""The pilot that measures the policy's own return, and finds a mutation rate that suits it."""

import math
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import replace

import numpy as np
from scipy import stats

from causaltraj.evaluation.trials import Trials
from causaltraj.learning.play import References
from causaltraj.logs.designs import Design, StepDesign
from causaltraj.logs.settings import Pilot
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.engine import Simulator
from causaltraj.rollout.system import System
from causaltraj.rollout.workers import Runner
from causaltraj.states.abstractions import ONE_STATE

LEAST_KEPT, MOST_KEPT, AIMED_KEPT = 0.4, 0.95, 0.7  # shares of the reward
LEAST_RATE, MOST_RATE, MOST_MOVES = 0.002, 0.5, 5
LEAST_EPISODES, MOST_EPISODES, EPISODES_PER_PILOT_EPISODE = 2, 20, 12
LEAST_EPISODES_TO_TUNE = 8  # of the log
LEAST_EPISODES_TO_RAISE = 6  # of the pilot: fewer often all escape a failure by luck
# The first move needs a share that lies outside by this many standard errors.
MARGIN = 1.5


class RatePilot:
    """All its controllers play the same few episodes, a small part of the log's number."""

    def __init__(self, system: System, seed: int, log_episodes: int, pool: Executor | None) -> None:
        count = np.clip(log_episodes // EPISODES_PER_PILOT_EPISODE, LEAST_EPISODES, MOST_EPISODES)
        self._episodes, self._may_tune = range(count), log_episodes >= LEAST_EPISODES_TO_TUNE
        self._first, self._pool = EpisodeSeed(seed, Purpose.PILOT, 0), pool
        stateless = system.with_abstraction(ONE_STATE)
        with closing(Simulator(stateless)) as simulator:
            ends = [StepDesign(0.0), StepDesign(1.0)]
            self._policy, self._default = self._trials(simulator).play(ends, self._episodes)

    def _trials(self, simulator: Simulator) -> Trials:
        # So few episodes are not worth starting workers for, unless they are slow.
        is_slow = not simulator.system.default_features.is_readable
        return Trials(Runner(simulator, self._pool if is_slow else None), self._first)

    def references(self) -> References:
        ends = self._policy, self._default
        return References(
            *(float(e.returns.mean()) for e in ends), *(float(e.steps.mean()) for e in ends)
        )

    def record(self) -> Pilot:
        return Pilot(len(self._episodes), *self.references()[:3])

    def tuned(self, system: System, design: Design) -> Design:
        """The design as it is, unless its episodes clearly keep too little or too much."""
        gain = self._policy.returns - self._default.returns
        if not self._may_tune or gain.mean() <= 2 * stats.sem(gain):
            return design
        too_low, too_high = 0.0, 1.0  # rates
        with closing(Simulator(system)) as simulator:
            for move in range(MOST_MOVES):
                returns = self._trials(simulator).play([design], self._episodes)[0].returns
                gained = returns - self._default.returns
                kept = gained.mean() / gain.mean()
                margin = 0 if move else MARGIN * stats.sem(gained - kept * gain) / gain.mean()
                if kept + margin < (LEAST_KEPT + 0.1 * (move > 0)):
                    too_high, rate = design.rate, design.rate * _factor(kept)
                elif kept - margin > MOST_KEPT and len(gain) >= LEAST_EPISODES_TO_RAISE:
                    too_low, rate = design.rate, design.rate * 1.75
                else:
                    break
                if too_low and too_high < 1:
                    rate = math.sqrt(too_low * too_high)
                rate = float(f"{np.clip(rate, LEAST_RATE, MOST_RATE):.2g}")
                if rate == design.rate:
                    break
                design = replace(design, mutation_rate=rate)
        return design


def _factor(kept: float) -> float:
    """If each mutation cost a fixed share of what is left, this would keep `AIMED_KEPT`."""
    return math.log(AIMED_KEPT) / math.log(max(kept, 0.02))
