"""Tuning a program's numbers on returns, by the cross-entropy method."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np

from causaltraj.core.moments import Controller
from causaltraj.core.types import Array
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.models.tree_numbers import Coordinates
from causaltraj.models.trees import Tree
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.rollout.requests import Request
from causaltraj.verbs.simplify.playing import ProgramTrial, controller_of

POPULATION = 16
ELITES = 5
SEEDS_PER_GENERATION = 2
MAX_GENERATIONS = 30  # in one call
MIN_SIGMA = 0.03
SMOOTHING = 0.7  # the share of the old variance that a generation keeps


class CrossEntropy:
    def __init__(
        self,
        coordinates: Coordinates,
        trial: ProgramTrial,
        seeds: Iterator[EpisodeSeed],
        rng: np.random.Generator,
        sigma: float,
    ) -> None:
        self._coordinates = coordinates
        self._trial = trial
        self._rollouts = trial.rollouts
        self._seeds = seeds
        self._rng = rng
        self.generations = 0
        self._mean = np.zeros(coordinates.size)
        self._sigma = np.full(coordinates.size, sigma)

    def tuned(self, steps: float) -> Tree:
        """Go on for so many steps. The mean of the later generations has the least noise."""
        budget = self._rollouts.budget
        stop = budget.spent + steps
        means = [self._mean]
        while budget.spent < stop and len(means) <= MAX_GENERATIONS and self._generation():
            means.append(self._mean)
        return self._coordinates.tree_at(np.mean(means[2 * len(means) // 3 :], axis=0))

    def _generation(self) -> bool:
        noise = self._rng.standard_normal((POPULATION // 2, len(self._mean)))
        points = self._mean + self._sigma * np.vstack([noise, -noise])
        trees = map(self._coordinates.tree_at, points)
        controllers = [controller_of(tree, self._rollouts) for tree in trees]
        if (scores := self._scores(controllers)) is None:
            return False
        # Ties all count, so that a plateau pulls in no direction.
        elites = points[scores >= np.sort(scores)[-ELITES]]
        variance = np.square(elites - self._mean).mean(axis=0)
        self._sigma = np.sqrt(SMOOTHING * self._sigma**2 + (1 - SMOOTHING) * variance)
        self._sigma = np.maximum(self._sigma, MIN_SIGMA)
        self._mean = elites.mean(axis=0)
        self.generations += 1
        return True

    def _scores(self, controllers: Sequence[Controller]) -> Array | None:
        rollouts = self._rollouts
        if (width := rollouts.width) > 1:
            # Sharing a seed would take a round for each. So each is paired with the mean's tree.
            centre = controller_of(self._coordinates.tree_at(self._mean), rollouts)
            seeds = zip(controllers, self._seeds, strict=False)
            groups = [[Request(s, c, episodes=width) for c in (own, centre)] for own, s in seeds]
            pairs = rollouts.play_groups(groups).results
            if len(pairs) < len(groups):
                return None
            scores = self._trial.scores(Outcomes.joined(chain(*pairs))).reshape(-1, 2, width)
            return (scores[:, 0] - scores[:, 1]).mean(axis=1)
        # With more numbers than candidates, more generations help more than less noise does.
        n_seeds = SEEDS_PER_GENERATION if len(self._mean) <= POPULATION else 1
        groups = [[Request(seed, c) for c in controllers] for seed in islice(self._seeds, n_seeds)]
        played = rollouts.play_groups(groups).results
        each = [self._trial.scores(Outcomes.joined(group)) for group in played]
        return np.mean(each, axis=0) if played else None
