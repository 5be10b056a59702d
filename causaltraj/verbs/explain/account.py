"""The one account of an episode: the short stretch that lost it, and the rescue from there."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from causaltraj.core.types import Array
from causaltraj.stats.paired import Gain
from causaltraj.verbs.explain.forks import Forker, ForkResult, Trajectory
from causaltraj.verbs.explain.outlook import CONFIRMING, MEASURING, Outlook
from causaltraj.verbs.explain.runs import Run

FINALISTS = 4
NEARLY = 0.95  # of the best gain, which a shorter or later run must keep to be preferred
CHOOSING_SHARE = 0.35
MAX_REPLICATES = 200
FIRST_FINAL_REPLICATE = MEASURING + 5000
SHORT_SHARE, SHORT_STEPS = 0.15, 4  # A stretch is short if it is within either.

Start = tuple[int, Run]


class Tested(NamedTuple):
    """A rescue, on forks that chose nothing."""

    step: int
    run: Run
    gain: float  # over the policy
    low: float = -math.inf
    high: float = math.inf
    own: Sequence[ForkResult] = ()  # by replicate, the policy's
    rescued: Sequence[ForkResult] = ()

    @property
    def is_confirmed(self) -> bool:
        return self.low > 0

    @property
    def values(self) -> Array:
        """[replicates, the policy and the rescue]"""
        return np.transpose([[one.value for one in side] for side in (self.own, self.rescued)])

    def typical_replicate(self, avoided: str | None) -> int:
        """That with the median return, of the commonest ending that is no failure to be avoided."""
        endings = [one.ending for one in self.rescued]
        saved = [one.ending for one in self.rescued if not one.has_failed and one.ending != avoided]
        shown = max(endings if avoided is None else saved, key=endings.count)
        rows = np.flatnonzero(np.array(endings) == shown)
        return CONFIRMING + int(rows[self.values[rows, 1].argsort()[len(rows) // 2]])


class Saves(NamedTuple):
    """The shares of tries that go well."""

    rescue: float = math.nan
    policy: float = math.nan
    # If the rescue often avoids an ending that may be bad. Else a try must return more.
    is_by_ending: bool = False

    @classmethod
    def of(cls, tested: Tested | None, episode: Trajectory, tolerance: float) -> Self:
        if tested is None or not tested.rescued:
            return cls()
        ours, theirs = (
            float(np.mean([one.ending != episode.ending and not one.has_failed for one in side]))
            for side in (tested.rescued, tested.own)
        )
        if episode.failed != 0 and ours > theirs + (1 - theirs) / 4:
            return cls(ours, theirs, True)
        floor = episode.own_result(tested.step).value + tolerance
        theirs, ours = (tested.values > floor).mean(axis=0).tolist()
        return cls(ours, theirs)


class Account(NamedTuple):
    stretch: tuple[int, int] | None = None  # Any rescue starts at its first step.
    rescue: Tested | None = None
    is_gradual: bool = False  # No short stretch was shown to hold the loss.
    saves: Saves = Saves()

    @property
    def shows_a_loss(self) -> bool:
        return self.stretch is not None or self.rescue is not None or self.is_gradual


def account_of(outlook: Outlook, episode: Trajectory, tested: Tested | None) -> Account:
    rescue = tested if tested and tested.is_confirmed else None
    saves = Saves.of(rescue, episode, outlook.stakes.tolerance)
    if (shown := outlook.lost()) is None:
        return Account(None, rescue, saves=saves)
    short = max(SHORT_STEPS, round(SHORT_SHARE * len(episode)))
    first, last = shown
    if rescue is None:
        is_gradual = last - first >= short
        return Account(None if is_gradual else shown, None, is_gradual)
    is_gradual = not 0 <= last - rescue.step < short or rescue.step - first >= short
    is_of_loop = outlook.loop is not None and first >= outlook.loop[0]
    if is_gradual or is_of_loop:  # Then the stretch is the steps that the rescue replaces.
        last = min(max(last, rescue.step), rescue.step + min(rescue.run.length, short) - 1)
    return Account((rescue.step, last), rescue, is_gradual and not is_of_loop, saves)


def best_rescue(outlook: Outlook, forker: Forker, level: float, until: float) -> Tested | None:
    """Of those that start where the outlook falls."""
    gains = {(step, p.run): p.gains for step, p in outlook.points.items() if p.run is not None}
    first, last = outlook.fall() or (0, math.inf)
    gains = {start: own for start, own in gains.items() if first <= start[0] <= last}
    if not gains:
        return None
    if forker.is_deterministic:
        step, run = _preferred({start: own[0] for start, own in gains.items()})
        gain = float(gains[step, run][0])
        found = outlook.pairs(step, run, range(CONFIRMING, CONFIRMING + 1), forker.budget)
        return Tested(step, run, gain, gain, gain, *zip(*found, strict=True))

    finalists = sorted(gains, key=lambda start: -_lower(gains[start]))[:FINALISTS]
    steps = CHOOSING_SHARE * (until - forker.spent) / len(finalists)
    replicates = range(FIRST_FINAL_REPLICATE, FIRST_FINAL_REPLICATE + MAX_REPLICATES // 2)
    for start in finalists if len(finalists) > 1 else ():
        found = outlook.pairs(*start, replicates, forker.spent + steps)
        gains[start] = np.r_[
            gains[start], [outlook.score(new) - outlook.score(own) for own, new in found]
        ]
    chosen = _preferred({start: _lower(gains[start]) for start in finalists})
    tested = fresh_test(outlook, forker, chosen, level, until)
    return tested if tested.rescued else tested._replace(gain=float(gains[chosen].mean()))


def fresh_test(
    outlook: Outlook, forker: Forker, start: Start, level: float, until: float
) -> Tested:
    found = outlook.pairs(*start, range(CONFIRMING, CONFIRMING + MAX_REPLICATES), until)
    if len(found) < 2:
        return Tested(*start, 0)
    gains = np.array([rescued.value - own.value for own, rescued in found])
    own, rescued = zip(*found, strict=True)
    return Tested(*start, float(gains.mean()), *forker.gain_interval(gains, level), own, rescued)


def _lower(gains: Array) -> float:
    gain = Gain.by_student(gains)
    return gain.mean - gain.std_error


def _preferred(gains: Mapping[Start, float]) -> Start:
    best = max(gains.values())
    near = [start for start, gain in gains.items() if gain >= min(best, NEARLY * best)]
    return min(near, key=lambda start: (start[1].length, -gains[start], -start[0]))
