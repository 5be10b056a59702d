"""Looking for rare failures among the starts, since a reset costs far less than an episode.

The episodes that are played here were picked, and say nothing of the overall failure rate.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.moments import Moment
from causaltraj.core.types import Array
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.models.rules import Rule
from causaltraj.models.signs import MIN_FAILURES, find_sign
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.rollout.requests import Episodes, LazyReader, Request
from causaltraj.rollout.service import Rollouts
from causaltraj.states.features import Features
from causaltraj.stats.intervals import is_commoner

MAX_SCREENED, SCREENING_SHARE = 8000, 0.15  # resets, and their share of a stage's steps
GENERATIONS, MAX_PER_GENERATION = 5, 200
PATIENCE = 1.5
BOUND_ERROR_RATE = 0.01
PRIOR_STARTS = 2  # The failed starts' distribution is shrunk toward that of all by so many.


@dataclass(frozen=True)
class _StartReader(LazyReader):
    features: Features
    width: int

    def columns(self, moment: Moment) -> dict[str, Any]:
        return {"values": self.features.rows(moment, self.width)}

    def result(self, request: Request, episodes: Episodes, env: Any) -> Array:
        return episodes.steps["values"][0]


class Starts(NamedTuple):
    seeds: Sequence[EpisodeSeed]
    values: Array  # [starts, features] of the first observation
    failed: Array = np.zeros(0, bool)  # of those that were played

    def take(self, rows: Array) -> "Starts":
        return Starts([self.seeds[row] for row in rows], self.values[rows])

    def joined(self, other: "Starts") -> "Starts":
        values, failed = np.r_[self.values, other.values], np.r_[self.failed, other.failed]
        return Starts([*self.seeds, *other.seeds], values, failed)

    @property
    def failing(self) -> list[EpisodeSeed]:
        return [seed for seed, failed in zip(self.seeds, self.failed, strict=True) if failed]


@dataclass(frozen=True)
class Screener:
    rollouts: Rollouts
    features: Features
    width: int

    def starts(self, seeds: Iterable[EpisodeSeed]) -> Starts:
        """A step each, as far as the budget goes."""
        seeds = list(islice(seeds, self.rollouts.budget.left))
        requests = [Request(seed, horizon=1) for seed in seeds]
        values = self.rollouts.play(requests, _StartReader(self.features, self.width))
        return Starts(seeds, np.nan_to_num(np.reshape(values, (len(seeds), self.width))))

    def pool(self, seeds: Iterator[EpisodeSeed], steps: float) -> Starts:
        return self.starts(islice(seeds, min(MAX_SCREENED, int(SCREENING_SHARE * steps))))

    def played(self, starts: Starts, steps: float, horizon: int | None = None) -> Starts:
        """The first of them, as far as the steps go. One that passes the horizon has not failed."""
        requests = (Request(seed, horizon=horizon) for seed in starts.seeds)
        found = self.rollouts.play_each(requests, allowance=steps)
        failed = Outcomes.joined(found).failed == 1
        return starts.take(np.arange(len(failed)))._replace(failed=failed)

    def hunt(
        self, known: Starts, seeds: Iterator[EpisodeSeed], steps: float, lengths: Array
    ) -> Starts:
        """The cross-entropy method: play the starts that are most like those that failed so far.

        An episode is given up once it is clearly longer than the known failures' `lengths`.
        """
        horizon = int(PATIENCE * lengths.max()) if len(lengths) else None
        budget = self.rollouts.budget
        stop = budget.spent + steps
        pool = self.pool(seeds, steps)
        is_unplayed = np.ones(len(pool.seeds), bool)
        for left in range(GENERATIONS, 0, -1) if len(pool.seeds) else ():
            order = np.argsort(-_risks(pool.values, known.values[known.failed]), kind="stable")
            rows = order[is_unplayed[order]][:MAX_PER_GENERATION]
            found = self.played(pool.take(rows), (stop - budget.spent) / left, horizon)
            is_unplayed[rows[: len(found.seeds)]] = False
            known = known.joined(found)
        return known


def _risks(values: Array, failed: Array) -> Array:
    """The log ratio of two normal densities. With no failure yet, the distance from the mean."""
    centre, spread = values.mean(axis=0), values.std(axis=0)
    varies = spread > 0
    scores, failed = ((own - centre)[:, varies] / spread[varies] for own in (values, failed))
    distances = (scores**2).sum(axis=1)
    if not len(failed):
        return distances
    count = len(failed) + PRIOR_STARTS
    mean = failed.sum(axis=0) / count
    variance = (((failed - mean) ** 2).sum(axis=0) + PRIOR_STARTS) / count
    return distances - ((scores - mean) ** 2 / variance).sum(axis=1)


def risky_rule(played: Starts) -> Rule | None:
    if not MIN_FAILURES <= played.failed.sum() < len(played.failed):
        return None
    rule = find_sign(list(played.values[:, None]), played.failed)
    return rule and _widened(rule, played)


def _widened(rule: Rule, played: Starts) -> Rule:
    """Risk grows toward an extreme, so a second bound must show that it belongs there."""
    for own in (c for c in rule.conditions if math.isfinite(c.above + c.at_most)):
        inside = rule.holds_in(played.values)
        options = own._replace(above=-math.inf), own._replace(at_most=math.inf)
        wider = min(
            map(rule.without(own.feature).narrowed, options),
            key=lambda other: other.holds_in(played.values).sum(),
        )
        added = wider.holds_in(played.values) & ~inside
        if not is_commoner(played.failed[inside], played.failed[added], BOUND_ERROR_RATE):
            rule = wider
    return rule


def leads_in(failed: Array) -> int:
    """How many episodes it takes to meet the first half of these failures."""
    places = np.flatnonzero(failed)
    return int(places[math.ceil(len(places) / 2) - 1]) + 1 if len(places) else 0
