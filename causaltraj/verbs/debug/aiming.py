"""Aiming a search at the failures, by playing more of the starts from which they come.

Starts are picked by their first observation alone. Seeds that are known to fail would do better
under any change at all, by chance, and so make every edit look good.
"""

from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from causaltraj.logs.streams import EpisodeSeed
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.stats.intervals import is_commoner
from causaltraj.trials.starts import Screener, Starts, risks

BATCH = 16  # risky starts, which take turns with as many ordinary ones
MAX_SCREENED = 30  # resets for each of those
ERROR_RATE = 0.05


class Aim:
    """It leaves streams as they are, until `take` has shown that starts tell who fails."""

    def __init__(self) -> None:
        self._screener: Screener | None = None
        self._failed = np.zeros((0, 0))
        self._screened = 0

    def take(
        self,
        screener: Screener,
        known: Starts,
        seen: Outcomes,
        seeds: Iterator[EpisodeSeed],
        steps: float,
    ) -> None:
        """`known` are the starts of the ordinary episodes that were `seen`."""
        failed = seen.failed == 1
        hunted = screener.hunt(known._replace(failed=failed), seeds, steps, seen.steps[failed])
        if is_commoner(hunted.failed[len(failed) :], failed, ERROR_RATE):
            self._screener = screener
            self._failed = hunted.values[hunted.failed]
            self._screened = int(np.clip(1 / failed.mean(), 2, MAX_SCREENED))

    def at(self, seeds: Iterator[EpisodeSeed]) -> Iterator[EpisodeSeed]:
        while True:
            if self._screener is None:
                yield next(seeds)
                continue
            pool = self._screener.starts(islice(seeds, BATCH * self._screened))
            risk = risks(pool.values, self._failed) if pool.seeds else np.zeros(0)
            rows = np.sort(np.argsort(-risk)[:BATCH])
            yield from chain(*zip(pool.take(rows).seeds, seeds, strict=False))
            yield next(seeds)
