"""One policy's episodes, and the rows of the table that describe them."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from causaltraj.core.types import Array
from causaltraj.rollout.requests import Outcome, Outcomes
from causaltraj.stats.intervals import rate_interval
from causaltraj.verbs.evaluate.evaluation import FAILED, RETURN, ending_measure

EXAMPLE_SEEDS = 3


@dataclass(frozen=True, eq=False)
class Sample:
    seeds: list[int]  # of the resets
    episodes: list[Outcome]

    def __len__(self) -> int:
        return len(self.episodes)

    def first(self, count: int) -> Self:
        return type(self)(self.seeds[:count], self.episodes[:count])

    @cached_property
    def outcomes(self) -> Outcomes:
        return Outcomes.of(self.episodes)

    @cached_property
    def labels(self) -> Array:
        return np.array([episode.ending.label for episode in self.episodes], object)

    @property
    def endings(self) -> list[str]:
        """The commonest first."""
        return [label for label, _ in Counter(self.labels).most_common()]

    @property
    def failure_endings(self) -> list[str]:
        failures = Counter(self.labels[self.outcomes.failed == 1])
        return [label for label, _ in failures.most_common()]

    def seeds_where(self, chosen: Array) -> list[int]:
        return [self.seeds[index] for index in np.flatnonzero(chosen)]

    def example_seeds(self) -> dict[str, list[int]]:
        return {
            ending_measure(e): self.seeds_where(self.labels == e)[:EXAMPLE_SEEDS]
            for e in self.endings
        }

    def rows(self, side: str, endings: list[str], level: float) -> list[dict[str, Any]]:
        n = len(self)
        own = self.outcomes.performance(level)
        spread = float(self.outcomes.returns.std(ddof=1)) if n > 1 else np.nan
        rows = [
            row(side, RETURN, own.mean_return, (own.return_low, own.return_high), n, spread),
            row(side, FAILED, own.failed, (own.failed_low, own.failed_high), n),
        ]
        for ending in endings:
            count = int((self.labels == ending).sum())
            bounds = rate_interval(count, n, level)
            rows.append(row(side, ending_measure(ending), count / n, bounds, n))
        return rows


def row(
    side: str, measure: str, value: float, bounds: tuple[float, float], n: int, std: float = np.nan
) -> dict[str, Any]:
    low, high = (bound if np.isfinite(bound) else np.nan for bound in bounds)
    return {
        "policy": side,
        "measure": measure,
        "value": value,
        "ci_low": low,
        "ci_high": high,
        "episodes": n,
        "std": std,
    }
