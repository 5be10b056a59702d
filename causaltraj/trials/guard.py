"""The guard: the one meaning of "fails more", for every verb that judges a policy."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from causaltraj.core.errors import EpisodeError
from causaltraj.core.text import listed
from causaltraj.core.types import Array
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.controllers import DEFAULT_ALONE
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.rollout.requests import Request
from causaltraj.rollout.service import Rollouts
from causaltraj.simulators.endings import CUT_SHORT, TIMED_OUT
from causaltraj.trials.unnamed import UnnamedEndings

FAILED = "failed"
ANY_GUARDED = "taken for failures"
RANDOM_EPISODES = 64
RANDOM_SHARE = 0.02  # of the budget


class Guarded(NamedTuple):
    """Endings whose rate must not rise, and the episodes of each policy that had them."""

    name: str
    before: Array
    after: Array

    @property
    def added(self) -> Array:
        """Per pair: -1, 0 or 1."""
        return self.after * 1 - self.before


class Watch(NamedTuple):
    """What the guard watches in one comparison."""

    rates: list[Guarded]  # the first holds all failures, named or not
    guarded: list[str]  # the unnamed endings that count as failures
    good: list[str]  # those that were shown to be good
    sees_no_end: bool = False  # Every episode of both ran to the time limit.

    @property
    def is_all_named(self) -> bool:
        return not (self.guarded or self.good)

    def sentences(self) -> list[str]:
        if not self.good and set(self.guarded) <= {CUT_SHORT}:  # That has a sentence of its own.
            return []
        if self.sees_no_end:
            return ["Every episode ran to the time limit, so only the returns are compared."]
        said = [
            "An ending that nobody has judged counts as a failure, unless it was shown to be good.",
            *[f"Taken for failures: {quoted(self.guarded)}."] * bool(self.guarded),
            *[f"Shown to be good: {quoted(self.good)}."] * bool(self.good),
            "Endings with the same end flags and a like last reward count as one, even if one is a "
            "crash. To change any of this, name the failures (--failure), if need be with a "
            "function that tells the endings apart (--ending).",
        ]
        return [" ".join(said)]


def quoted(labels: Sequence[str]) -> str:
    return listed([f"“{label}”" for label in labels])


@dataclass(frozen=True, eq=False)
class Guard:
    """Random play shows which endings come about by chance."""

    random: Outcomes = field(default_factory=Outcomes)
    unchecked: Sequence[str] = ()  # names of failures that may be misspelled

    @classmethod
    def of(cls, rollouts: Rollouts, first: EpisodeSeed, default: Outcomes | None = None) -> Self:
        """Episodes of the `default` action serve if that is random. Else it plays what it needs."""
        endings = rollouts.system.endings
        if default is None or rollouts.system.default.rule != "random":
            default = _random_play(rollouts, first) if endings.may_be_unnamed else Outcomes()
        return cls(default, endings.unchecked_failures)

    def watch(self, baseline: Outcomes, candidate: Outcomes) -> Watch:
        """The two need not have played the same episodes."""
        is_flagged = any(side.is_flagged for side in (baseline, candidate, self.random))
        sides = [side.flagged(is_flagged) for side in (baseline, candidate, self.random)]
        failed = np.concatenate([side.failed for side in sides])
        if self.unchecked and set(self.unchecked).difference(*(side.labels for side in sides)):
            failed[failed == 0] = np.nan
        ends = len(baseline), len(baseline) + len(candidate)

        def rate(name: str, episodes: Array) -> Guarded:
            return Guarded(name, *np.split(episodes, ends)[:2])

        if not (len(baseline) and np.isnan(failed[: ends[1]]).any()):
            return Watch([rate(FAILED, failed == 1)], [], [])
        unnamed = UnnamedEndings(sides[0], sides[1], sides[2], ~np.isnan(failed))
        rates = [rate(ANY_GUARDED, (failed == 1) | unnamed.episodes(unnamed.guarded))]
        rates += [rate(FAILED, failed == 1)] * bool((failed[: ends[1]] == 1).any())
        for likes in map(unnamed.at_most, unnamed.guarded):
            rates.append(rate(unnamed.words(likes), unnamed.episodes(likes)))
        guarded, good = ([unnamed.words([k]) for k in ks] for ks in (unnamed.guarded, unnamed.good))
        sees_no_end = {*guarded, *good, *baseline.labels, *candidate.labels} == {TIMED_OUT}
        return Watch(rates[1:] if len(rates) == 2 else rates, guarded, good, sees_no_end)


def _random_play(rollouts: Rollouts, first: EpisodeSeed) -> Outcomes:
    playing = rollouts.of(rollouts.system.without_states().with_random_default())
    budget = rollouts.budget
    steps = RANDOM_SHARE * min(budget.limit, 10 * rollouts.system.default_budget)
    playing = playing.within(2 * steps, min(budget.horizon, max(1, int(steps))))
    seeds = first.stream(Purpose.PILOT).episodes(RANDOM_EPISODES)
    requests = (Request(seed, DEFAULT_ALONE) for seed in seeds)
    try:
        return Outcomes.joined(playing.play_each(requests, allowance=steps))
    except EpisodeError:  # The task refuses random actions. Fewer endings are then shown good.
        return Outcomes()
