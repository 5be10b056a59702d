"""One policy under one stressor: the harm in each episode, and the limit that follows."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from causaltraj.core.errors import EpisodeError, InputError
from causaltraj.core.types import Array
from causaltraj.edits.disturbances import DELAY
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.service import Rollouts
from causaltraj.stats.paired import Gain
from causaltraj.trials.guard import Guard, Guarded
from causaltraj.verbs.stress.dosing import BudgetSpent, Sample, Series, Stream
from causaltraj.verbs.stress.staircase import DOSES_PER_TURN, Limit, doubted_doses, next_doses
from causaltraj.verbs.stress.stressors import Stressor

LEAD_LOOKS, LEAD_ERROR_RATE = (16, 64, 256), 0.005
NO_LEAD = (
    "The {} does not clearly return more than random play, nor fail less, so there is nothing for "
    "a disturbance to take away. Look at it with evaluate."
)
TOO_SMALL = "The budget did not allow enough episodes of the undisturbed policy. Raise --budget."
USUAL_LOSS = 0.2
GROWTH = 16  # A long staircase plays its doses once for every so many requests so far.


@dataclass(frozen=True, eq=False)
class Subject:
    """A policy, and what it has to lose."""

    searching: Stream
    checking: Stream
    guard: Guard
    lead: float  # over random play. NaN unless it is clear
    loss: float
    level: float

    @classmethod
    def of(
        cls,
        rollouts: Rollouts,
        name: str,
        first: EpisodeSeed,
        width: int,
        loss: float,
        level: float,
    ) -> Self:
        searching, checking = (
            Stream(rollouts, first.stream(purpose), width)
            for purpose in (Purpose.SEARCH, Purpose.CONFIRMATION)
        )
        for count in LEAD_LOOKS:
            try:
                searching.extend(count)
            except BudgetSpent:
                raise InputError(TOO_SMALL) from None
            except EpisodeError as error:
                raise EpisodeError(
                    f"Limits are measured between the {name} and random play, which failed. If the "
                    f"task refuses random actions, give --action-mask or --default-action. {error}"
                ) from error
            own, random = searching.sides()
            guard = Guard(random, rollouts.system.endings.unchecked_failures)
            if (lead := Gain.of(own.returns - random.returns)).is_positive(LEAD_ERROR_RATE):
                return cls(searching, checking, guard, lead.mean, loss, level)
        if Gain.of(1.0 * guard.watch(own, random).rates[0].added).is_positive(LEAD_ERROR_RATE):
            return cls(searching, checking, guard, math.nan, loss, level)
        raise InputError(NO_LEAD.format(name))

    @property
    def effort(self) -> float:
        """A smaller loss takes so many times the episodes to rule out."""
        return max(1, USUAL_LOSS / self.loss / self.searching.width)

    def failures(self, sample: Sample) -> Guarded:
        """The guarded rate that rose most."""
        rates = self.guard.watch(sample.plain, sample.disturbed).rates
        return max(rates, key=lambda rate: rate.added.sum())

    def excess(self, sample: Sample) -> Array:
        """[measures, episodes] The harm beyond the loss that counts: in failures, then in return.

        Each episode has its own lead, so the uncertainty of that is in the tests too.
        """
        measures = [self.failures(sample).added - self.loss]
        if not math.isnan(self.lead):
            plain, disturbed = sample.plain.returns, sample.disturbed.returns
            allowed = self.loss * (plain - sample.random.returns)
            measures.append((plain - disturbed - allowed) / self.lead)
        return np.array(measures)


class Ladder:
    def __init__(self, subject: Subject, stressor: Stressor, offset: int) -> None:
        self.subject = subject
        self.stressor = stressor
        self.search = Series(subject.searching, stressor, offset)
        self.check = Series(subject.checking, stressor, offset)
        self.limit = Limit()
        self.is_checked = False
        self.doubted = np.zeros(0)  # doses to play before the limit can stand

    @property
    def errors(self) -> dict[float, str]:
        return self.search.errors | self.check.errors

    @property
    def rungs(self) -> Array:
        """Below any dose that raised an error."""
        rungs = self.stressor.rungs
        return rungs[rungs < min(self.errors, default=math.inf)]

    @property
    def has_held(self) -> bool:
        """Up to the highest dose that there is."""
        return self.limit.held >= self.stressor.rungs[-1] and not len(self.doubted)

    def is_within(self, factor: float) -> bool:
        return self.limit.is_within(factor, self.rungs) and not len(self._doubted_rungs)

    @property
    def _doubted_rungs(self) -> Array:
        return self.doubted[np.isin(self.doubted, self.rungs)]

    def next_doses(self) -> Array:
        if len(self._doubted_rungs):
            return self._doubted_rungs
        doses = next_doses(self.limit, self.rungs, self.search.sample.doses, self.stressor.start)
        return np.tile(doses, max(1, self.search.requests // GROWTH // DOSES_PER_TURN * 3))

    def fit(self) -> None:
        if len(sample := self.search.sample):
            subject = self.subject
            excess = subject.excess(sample)
            rungs = self.stressor.rungs
            self.limit = self.limit.updated(
                rungs, sample.doses, excess, subject.loss, subject.level
            )
            sweep, is_delay = self.stressor.sweep, self.stressor.kind == DELAY
            self.doubted = doubted_doses(self.limit, rungs, sweep, sample.doses, excess, is_delay)

    @property
    def is_doubted_by_check(self) -> bool:
        return bool(len(self.check.sample)) and not self.is_checked

    def judge_check(self) -> None:
        """It passes with half the harm that counts, since the limit itself is borderline."""
        if len(self.check.sample):
            harm = self.subject.excess(self.check.sample).mean(axis=1).max() + self.subject.loss
            self.is_checked = bool(harm >= self.subject.loss / 2)

    def reopen(self) -> None:
        """A check that failed becomes a part of the search, whose bounds no longer stand."""
        if len(self.check.sample):
            self.search.sample = Sample.joined([self.search.sample, self.check.sample])
            self.check.sample = Sample()
            self.limit = Limit()
            self.fit()
