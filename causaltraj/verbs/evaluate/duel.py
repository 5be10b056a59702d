"""Playing a policy and its baseline on the same seeds until the verdict is clear."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.errors import EpisodeError, InputError
from causaltraj.core.types import Array
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.controllers import DEFAULT_ALONE, POLICY_ALONE
from causaltraj.rollout.requests import Outcome, Outcomes, Request
from causaltraj.rollout.service import Rollouts
from causaltraj.stats import sequential
from causaltraj.verbs.evaluate.evaluation import (
    DIFFERENCE,
    FAILED,
    RETURN,
    LostEpisode,
    ending_measure,
)
from causaltraj.verbs.evaluate.sample import Sample, row

LEAD_SHARE = 0.05
PILOT_PAIRS = 32
PILOT_SHARE = 0.1  # of the budget
LOST_EPISODES = 5
TOO_SMALL = "The budget did not allow one whole episode of each policy. Raise --budget."


class Tolerances(NamedTuple):
    returns: float
    failures: float
    default_return: float = math.nan  # of random play, if the first was set from that


def default_tolerances(baseline: Rollouts, first: EpisodeSeed, failures: float) -> Tolerances:
    """A share of the baseline's lead over random play, on episodes that the test does not use."""
    seeds = first.stream(Purpose.PILOT).episodes(PILOT_PAIRS)
    groups = ([Request(seed, POLICY_ALONE), Request(seed, DEFAULT_ALONE)] for seed in seeds)
    try:
        pairs = baseline.play_groups(groups, allowance=PILOT_SHARE * baseline.budget.left).results
    except EpisodeError as error:
        raise EpisodeError(
            "The default tolerance is set by playing the baseline and random actions, which "
            f"failed. To do without that, give --tolerance. {error}"
        ) from error
    if not pairs:
        raise InputError(TOO_SMALL)
    own, default = (float(Outcomes.of(side).returns.mean()) for side in zip(*pairs, strict=True))
    return Tolerances(float(f"{LEAD_SHARE * abs(own - default):.3g}"), failures, default)


@dataclass(frozen=True, eq=False)
class Duel:
    policy: Sample
    baseline: Sample
    tolerances: Tolerances
    is_one_episode: bool = False  # there is no other, so its difference has no error

    @property
    def gains(self) -> Array:
        return self.policy.outcomes.returns - self.baseline.outcomes.returns

    @property
    def has_failures(self) -> bool:
        return not np.isnan([self.policy.outcomes.failed, self.baseline.outcomes.failed]).all()

    @property
    def added_failures(self) -> Array:
        return (self.policy.outcomes.failed == 1) * 1 - (self.baseline.outcomes.failed == 1)

    @cached_property
    def return_bounds(self) -> tuple[float, float]:
        if self.is_one_episode:
            return self.gains[0], self.gains[0]
        sides = self.policy.outcomes.returns, self.baseline.outcomes.returns
        known = np.r_[*sides, self.tolerances.default_return]
        return sequential.return_bounds(self.gains, float(np.nanmax(known) - np.nanmin(known)))

    def rate_bounds(self, differences: Array) -> tuple[float, float]:
        if self.is_one_episode:
            return differences[0], differences[0]
        return sequential.rate_bounds(differences)

    @cached_property
    def verdicts(self) -> dict[str, str]:
        """By measure."""
        pairs = sequential.MAX_PAIRS if self.is_one_episode else len(self.policy)
        found = {RETURN: sequential.verdict_of(*self.return_bounds, self.tolerances.returns, pairs)}
        if self.has_failures:
            bounds = self.rate_bounds(-self.added_failures)
            found[FAILED] = sequential.verdict_of(*bounds, self.tolerances.failures, pairs)
        return found

    @property
    def verdict(self) -> str:
        return sequential.joint_verdict(*self.verdicts.values())

    def rows(self, endings: list[str]) -> list[dict[str, Any]]:
        n = len(self.policy)
        spread = float(self.gains.std(ddof=1)) if n > 1 else np.nan
        rows = [row(DIFFERENCE, RETURN, self.gains.mean(), self.return_bounds, n, spread)]
        rates = {FAILED: self.added_failures} if self.has_failures else {}
        for ending in endings:
            own, other = (side.labels == ending for side in (self.policy, self.baseline))
            rates[ending_measure(ending)] = own * 1 - other
        if not self.has_failures:
            rows.append(row(DIFFERENCE, FAILED, np.nan, (np.nan, np.nan), n))
        return rows + [
            row(DIFFERENCE, m, d.mean(), self.rate_bounds(d), n) for m, d in rates.items()
        ]

    def lost_episodes(self) -> list[LostEpisode]:
        """Those that lost most return. Among equals, new failures come first."""
        gains = self.gains
        added = self.added_failures
        worst = np.lexsort((-added, gains))[:LOST_EPISODES]
        return [
            LostEpisode(
                self.policy.seeds[index],
                self.policy.episodes[index].total_reward,
                self.baseline.episodes[index].total_reward,
                self.policy.labels[index],
                self.baseline.labels[index],
            )
            for index in worst
            if gains[index] < 0 or added[index] > 0
        ]


def play_duel(
    policy: Rollouts, baseline: Rollouts, first: EpisodeSeed, pairs: int, tolerances: Tolerances
) -> Duel:
    """The two share a budget."""
    own: list[Outcome] = []
    other: list[Outcome] = []
    for look in sequential.looks(pairs):
        while len(own) < look:
            requests = list(map(Request, islice(first.replayables(len(own)), look - len(own))))
            more = policy.play_each(requests, allowance=policy.budget.left / 3)
            theirs = baseline.play_each(requests[: len(more)])
            own += more[: len(theirs)]
            other += theirs
            if not theirs or len(theirs) < len(more):
                break
        if not own:
            raise InputError(TOO_SMALL)
        seeds = policy.system.reset_seeds(islice(first.replayables(), len(own)))
        duel = Duel(Sample(seeds, own), Sample(seeds, other), tolerances)
        if policy.repeats_one(duel.policy.outcomes) and baseline.repeats_one(
            duel.baseline.outcomes
        ):
            return Duel(duel.policy.first(1), duel.baseline.first(1), tolerances, True)
        if duel.verdict != sequential.UNDECIDED or len(own) < look:
            break
    return duel
