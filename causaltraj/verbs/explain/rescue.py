"""Choosing one rescue among the points' best runs, and confirming it on forks of its own."""

import math
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.types import Array
from causaltraj.stats.paired import Gain
from causaltraj.verbs.explain.forks import Forker
from causaltraj.verbs.explain.outlook import CONFIRMING, MEASURING, Outlook
from causaltraj.verbs.explain.runs import Run

FINALISTS = 4
NEARLY = 0.95  # of the best gain, which a shorter or later run must keep to be preferred
CHOOSING_SHARE = 0.35
MAX_REPLICATES = 400
FIRST_FINAL_REPLICATE = MEASURING + 5000


class Tested(NamedTuple):
    step: int
    run: Run
    gains: Array  # over the policy, on forks that chose nothing
    low: float
    high: float

    @property
    def gain(self) -> float:
        return float(self.gains.mean())

    @property
    def is_confirmed(self) -> bool:
        return self.low > 0


def best_rescue(
    outlook: Outlook, forker: Forker, lost: tuple[int, int] | None, level: float, until: float
) -> Tested | None:
    points = {step: point for step, point in outlook.points.items() if point.run is not None}
    if forker.is_deterministic and lost is not None:
        points = {step: point for step, point in points.items() if step <= lost[1]}
    gains = {step: point.gains for step, point in points.items()}
    runs: dict[int, Any] = {step: point.run for step, point in points.items()}
    if not gains:
        return None
    if forker.is_deterministic:
        step = _preferred({step: own[0] for step, own in gains.items()}, runs)
        gain = float(gains[step][0])
        return Tested(step, runs[step], gains[step], gain, gain)

    finalists = sorted(gains, key=lambda step: -_lower(gains[step]))[:FINALISTS]
    forks = (until - forker.spent) / forker.fork_cost
    count = int(np.clip(CHOOSING_SHARE * forks / 2 / len(finalists), 1, MAX_REPLICATES / 4))
    pairs = {step: [None, runs[step]] for step in finalists}
    replicates = range(FIRST_FINAL_REPLICATE, FIRST_FINAL_REPLICATE + count)
    for step, values in outlook.values(pairs, replicates, until).items():
        gains[step] = np.r_[gains[step], values[:, 1] - values[:, 0]]
    step = _preferred({step: _lower(gains[step]) for step in finalists}, runs)

    count = int(np.clip((until - forker.spent) / forker.fork_cost / 2, 4, MAX_REPLICATES))
    replicates = range(CONFIRMING, CONFIRMING + count)
    for values in outlook.values({step: pairs[step]}, replicates, forker.budget).values():
        found = values[:, 1] - values[:, 0]
        return Tested(step, runs[step], found, *forker.gain_interval(found, level))
    return Tested(step, runs[step], gains[step], -math.inf, math.inf)


def _lower(gains: Array) -> float:
    gain = Gain.by_student(gains)
    return gain.mean - gain.std_error


def _preferred(gains: dict[int, float], runs: dict[int, Run]) -> int:
    best = max(gains.values())
    near = [step for step, gain in gains.items() if gain >= min(best, NEARLY * best)]
    return min(near, key=lambda step: (runs[step].length, -gains[step], -step))
