"""Tuning numbers on returns, by an evolution strategy with antithetic pairs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np

from causaltraj.core.moments import Controller
from causaltraj.core.types import Array
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.rollout.requests import Request
from causaltraj.rollout.service import Rollouts

PAIRS = 16
MAX_GENERATIONS = 30  # in one call


@dataclass(frozen=True, eq=False)
class EvolutionStrategy:
    """A point has a coordinate for each number, in units of its random change."""

    rollouts: Rollouts
    seeds: Iterator[EpisodeSeed]
    rng: np.random.Generator
    controller_at: Callable[[Array], Controller]
    scores: Callable[[Outcomes], Array]  # per episode

    def path(
        self, point: Array, steps: float, rate: float, shrinkage: float = 0, is_free: Any = True
    ) -> list[Array]:
        """The point, and one more for each generation. `shrinkage` pulls each toward 0."""
        budget = self.rollouts.budget
        stop = budget.spent + steps
        points = [point]
        while budget.spent < stop and len(points) <= MAX_GENERATIONS:
            signs = self.rng.choice([-1, 1], (PAIRS, len(point))) * is_free
            gaps = self.differences(point + signs, point - signs, stop - budget.spent)
            if len(gaps) < PAIRS / 2 or not gaps.any():
                break
            point = point + rate * gaps @ signs[: len(gaps)] / math.sqrt(len(gaps) * gaps @ gaps)
            point = np.sign(point) * np.maximum(np.abs(point) - shrinkage, 0)
            points.append(point)
        return points

    def differences(self, firsts: Array, seconds: Array, steps: float) -> Array:
        """Per pair of points, on one seed, the first's score less the second's."""
        width = self.rollouts.width
        groups = (
            [Request(seed, self.controller_at(point), episodes=width) for point in pair]
            for *pair, seed in zip(firsts, seconds, islice(self.seeds, len(firsts)), strict=True)
        )
        pairs = self.rollouts.play_groups(groups, allowance=steps).results
        scores = self.scores(Outcomes.joined(chain(*pairs))).reshape(-1, width).mean(axis=1)
        return scores[::2] - scores[1::2]


def settled(path: list[Array]) -> Array:
    """The mean of the later points, which has less noise than the last."""
    return np.mean(path[2 * len(path) // 3 :], axis=0)
