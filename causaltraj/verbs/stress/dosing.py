"""Playing disturbed episodes, each beside the undisturbed policy and random play on its seed."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.errors import EpisodeError, InputError
from causaltraj.core.types import Array
from causaltraj.edits.disturbances import VARY, Disturbance, Written
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.rollout.controllers import DEFAULT_ALONE
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.rollout.requests import OUTCOMES, Request
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import System
from causaltraj.simulators.varying import varied
from causaltraj.verbs.stress.staircase import DOSES_PER_TURN
from causaltraj.verbs.stress.stressors import Stressor

BLOCK = 32  # The most requests whose references are played in one round of lanes.


class BudgetSpent(Exception):
    """Some episodes that were asked for did not fit."""


@dataclass(frozen=True, eq=False)
class Sample:
    """Each has a row for every disturbed episode."""

    doses: Array = field(default_factory=lambda: np.zeros(0))
    seeds: Sequence[EpisodeSeed] = ()
    disturbed: Outcomes = field(default_factory=Outcomes)
    plain: Outcomes = field(default_factory=Outcomes)
    random: Outcomes = field(default_factory=Outcomes)

    def __len__(self) -> int:
        return len(self.doses)

    @classmethod
    def joined(cls, parts: Sequence["Sample"]) -> "Sample":
        sides = zip(*((own.disturbed, own.plain, own.random) for own in parts), strict=True)
        seeds = [seed for own in parts for seed in own.seeds]
        return cls(
            np.concatenate([own.doses for own in parts]), seeds, *Outcomes.side_by_side(sides)
        )


class Stream:
    """One policy's seeds for one purpose, with the references that have been played on them."""

    def __init__(self, rollouts: Rollouts, first: EpisodeSeed, width: int) -> None:
        self.rollouts = rollouts
        self.width = width
        self.references: list[list[Outcomes]] = []  # the policy's and random play's
        self._first = first
        self._seeds: list[EpisodeSeed] = []
        per_round = rollouts.simulator.max_playing // width if rollouts.system.lanes else 0
        self._block = int(np.clip(per_round, DOSES_PER_TURN, BLOCK))

    def seed(self, number: int) -> EpisodeSeed:
        self._seeds += map(self._first.replayable, range(len(self._seeds), number + 1))
        return self._seeds[number]

    def number(self, place: int, offset: int) -> int:
        """Of a series' seed at that place. Series start apart, so that they can share a round."""
        return place - place % self._block + (place + DOSES_PER_TURN * offset) % self._block

    def extend(self, count: int) -> None:
        wanted = -(-count // self._block) * self._block
        requests = (
            Request(self.seed(number), episodes=self.width)
            for number in range(len(self.references), wanted)
        )
        groups = ([own, own._replace(controller=DEFAULT_ALONE)] for own in requests)
        self.references += self.rollouts.play_groups(groups).results
        if len(self.references) < count:
            raise BudgetSpent

    def sides(self) -> list[Outcomes]:
        return Outcomes.side_by_side(zip(*self.references, strict=True))


@dataclass(eq=False)
class Series:
    """One stressor's episodes on one stream. No seed serves it twice."""

    stream: Stream
    stressor: Stressor
    offset: int
    sample: Sample = field(default_factory=Sample)
    requests: int = 0
    errors: dict[float, str] = field(default_factory=dict)  # by dose


class Trial(NamedTuple):
    series: Series
    dose: float
    number: int  # of its seed


def play(orders: Iterable[tuple[Series, Iterable[float]]]) -> None:
    """Adds to each series a request at each of its doses."""
    batches: dict[Any, list[Trial]] = defaultdict(list)
    for series, doses in orders:
        for dose in map(float, doses):
            trial = Trial(series, dose, series.stream.number(series.requests, series.offset))
            batches[series.stream, _keywords(series.stressor.written(dose))].append(trial)
            series.requests += 1
    found: dict[Series, list[Sample]] = defaultdict(list)
    try:
        for (stream, _), trials in batches.items():
            stream.extend(max(trial.number for trial in trials) + 1)
            for (series, dose, number), outcomes in _played(trials):
                seeds = [stream.seed(number)] * len(outcomes)
                doses = np.full(len(outcomes), dose)
                found[series].append(Sample(doses, seeds, outcomes, *stream.references[number]))
    finally:
        for series, parts in found.items():
            series.sample = Sample.joined([series.sample, *parts])


def _played(trials: Sequence[Trial]) -> Iterable[tuple[Trial, Outcomes]]:
    """A dose that makes the policy or the simulator raise an error is found by halving."""
    stream = trials[0].series.stream
    wanted = [(stream.seed(n), series.stressor.written(dose)) for series, dose, n in trials]
    try:
        found = _play_disturbed(stream.rollouts, wanted, stream.width)
    except (EpisodeError, InputError) as error:
        if len(trials) == 1:
            trials[0].series.errors[trials[0].dose] = str(error)
        else:
            yield from _played(trials[: len(trials) // 2])
            yield from _played(trials[len(trials) // 2 :])
        return
    yield from zip(trials, found, strict=False)
    if len(found) < len(trials):
        raise BudgetSpent


def _keywords(written: Sequence[Written]) -> tuple[tuple[str, float], ...]:
    return tuple((own.target, own.size) for own in written if own.kind == VARY)


def with_keywords(system: System, written: Sequence[Written]) -> System:
    keywords = dict(_keywords(written))
    return replace(system, make_env=varied(system.make_env, keywords)) if keywords else system


def request_for(
    system: System, seed: EpisodeSeed, written: Sequence[Written], width: int = 1
) -> Request:
    edits = [Disturbance.of(own, system.targets) for own in written if own.kind != VARY]
    return Request(seed, episodes=width, disturbances=edits)


def _play_disturbed(
    rollouts: Rollouts, episodes: Sequence[tuple[EpisodeSeed, Sequence[Written]]], width: int
) -> list[Outcomes]:
    """As many as the budget allows. All must vary the simulator alike."""
    requests = [request_for(rollouts.system, *episode, width) for episode in episodes]
    if (system := with_keywords(rollouts.system, episodes[0][1])) is rollouts.system:
        return rollouts.play_each(requests, OUTCOMES)
    with closing(rollouts.apart(system)) as playing:
        return playing.play_each(requests, OUTCOMES)
