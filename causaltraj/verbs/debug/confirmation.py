"""Testing the finalists on episodes that played no part in the search.

The confirmation alone is a test, so correcting for the finalists' number covers all that was tried.
The measurement after it can only take a patch away.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import tee
from typing import NamedTuple

import numpy as np

from causaltraj.edits.patches import Fix, Patch
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.rollout.service import Rollouts
from causaltraj.stats.multiplicity import bonferroni
from causaltraj.stats.paired import Gain, cautious_half_width
from causaltraj.trials.guard import Guard
from causaltraj.trials.result import TrialResult
from causaltraj.verbs.debug.race import Fixes, joined
from causaltraj.verbs.debug.search import reserve
from causaltraj.verbs.debug.stages import CONFIRMATION, ERROR_RATE, TRADE_OFF, UNCLEARED, VETOED

# Caution is cheap here: a trade-off is still shown, and can be asked for.
FAILURES_ERROR_RATE = 0.1
FOR_MEASURING, FOR_ALONE = 0.07, 0.03  # of the budget
# A finalist gets the episodes that would show its screened gain at this many standard errors.
PLANNED_ERRORS, MIN_PLANNED, MAX_PLANNED = 9, 200, 50_000
# Edits are tested together unless each would show at this many.
ERRORS_TO_TEST_ALONE = 6
MAX_MEASURED = 10_000
MAX_ALONE, MAX_WORTH = 1000, 16
MIN_EPISODES_TO_BOUND = 100


class Verdict(NamedTuple):
    paired: TrialResult
    q_value: float
    stage: str = CONFIRMATION

    @property
    def confirmed(self) -> bool:
        return self.q_value < ERROR_RATE and self.stage == CONFIRMATION


class Confirmation:
    def __init__(self, rollouts: Rollouts, first: EpisodeSeed, guard: Guard) -> None:
        self.verdicts: dict[Fix, Verdict] = {}  # in the order of applying them
        self.gains_alone: dict[Patch, float] = {}
        self.worths: dict[Patch, float] = {}
        self.measured = TrialResult()
        self.is_measured = False
        self.guarded: dict[Fix, TrialResult] = {}  # each with those before it, against no patch
        self._guard = guard
        self._unpatched = Outcomes()
        self._tested: dict[Fix, tuple[Sequence[Fix], TrialResult]] = {}  # on top of which others
        self._rollouts = rollouts
        self._budget = rollouts.budget
        self._testing = first.stream(Purpose.CONFIRMATION).replayables()
        self._measuring = first.stream(Purpose.MEASUREMENT).replayables()

    @property
    def confirmed(self) -> tuple[Fix, ...]:
        return tuple(fix for fix, verdict in self.verdicts.items() if verdict.confirmed)

    @property
    def is_one_episode(self) -> bool:
        results = self.measured, *(verdict.paired for verdict in self.verdicts.values())
        return any(result.is_one_episode for result in results)

    def _spare(self, reserved: float = 0) -> float:
        return self._budget.left - reserve(self._budget) - reserved * self._budget.limit

    def test(self, finalists: Sequence[Fix], leads: Mapping[Fix, TrialResult]) -> None:
        """Each on top of those confirmed before it, with Bonferroni's correction."""
        fixes = Fixes(finalists, self._rollouts.system)
        streams = tee(self._testing, len(finalists))
        for place, (fix, seeds) in enumerate(zip(finalists, streams, strict=True)):
            # Later finalists reuse most of these episodes, so an earlier one gets over its share.
            share = 1.5 / (len(finalists) - place + 0.5)
            allowance = share * self._spare(FOR_MEASURING + FOR_ALONE)
            if any(patch.wiring for patch in fix):  # Its worths are still to be measured.
                allowance /= 3
            episodes = np.clip(
                episodes_to_show(leads.get(fix), PLANNED_ERRORS), MIN_PLANNED, MAX_PLANNED
            )
            base = self.confirmed
            trial = fixes.trial(self._rollouts, seeds, self._guard)
            (paired,) = trial.compare(base, [(*base, fix)], int(episodes), allowance)
            paired = trial.without_copies(paired)
            gain = Gain.of(paired.gains)
            is_tested = gain.mean > 0 and paired.unfinished is None
            verdict = Verdict(
                paired, bonferroni(gain.p_value, len(finalists)) if is_tested else 1.0
            )
            if verdict.confirmed and paired.fails_more(FAILURES_ERROR_RATE):
                verdict = verdict._replace(stage=TRADE_OFF)
            self.verdicts[fix] = verdict
            self._note_against_unpatched(fix, paired, base)
            if not base and len(fix) == 1 and gain.episodes:
                self.gains_alone[fix[0]] = gain.mean

    def _note_against_unpatched(self, fix: Fix, paired: TrialResult, base: Sequence[Fix]) -> None:
        """All finalists play the same seeds, so the first one's baseline serves them all."""
        if not base:
            self._unpatched = paired.before
        elif not self._rollouts.reproducible.env:  # Those were other episodes.
            return
        count = min(len(paired), len(self._unpatched))
        self._tested[fix] = base, replace(paired.first(count), before=self._unpatched.first(count))

    def measure_alone(self) -> None:
        patches = [
            p for fix in self.verdicts for p in fix if not (p in self.gains_alone or p.wiring)
        ]
        if patches:
            allowance = min(FOR_ALONE * self._budget.limit, self._spare())
            found = self._each_alone([(patch,) for patch in patches], allowance)
            for patch, paired in zip(patches, found, strict=True):
                self.gains_alone[patch] = float(paired.gains.mean()) if len(paired) else math.nan

    def measure_worth(self) -> None:
        """Wirings may gain nothing alone, so each is left out in turn."""
        whole = tuple((patch,) for patch in joined(self.confirmed))
        wired = [fix for fix in whole if fix[0].wiring]
        if len(whole) > 1 and wired:
            trial = Fixes(whole, self._rollouts.system).trial(
                self._rollouts, self._testing, self._guard
            )
            others = [tuple(own for own in whole if own != fix) for fix in wired]
            found = trial.compare(whole, others, MAX_WORTH, self._spare() / 2)
            self.worths = {
                p: -float(r.gains.mean()) for (p,), r in zip(wired, found, strict=True) if len(r)
            }

    def _each_alone(self, fixes: Sequence[Fix], allowance: float) -> list[TrialResult]:
        trial = Fixes(fixes, self._rollouts.system).trial(
            self._rollouts, self._testing, self._guard
        )
        return trial.compare((), [(fix,) for fix in fixes], MAX_ALONE, allowance)

    def measure(self) -> None:
        """The returns before and after. All spare steps go to looking for a rare disaster."""
        confirmed = self.confirmed
        allowance = 0.8 * self._budget.left if confirmed else FOR_MEASURING * self._budget.limit
        chain = [confirmed[:count] for count in range(len(confirmed) + 1)]
        fixes = Fixes(confirmed, self._rollouts.system)
        trial = fixes.trial(self._rollouts, self._measuring, self._guard)
        *_, whole = found = trial.compare((), chain, MAX_MEASURED, allowance)
        for fix, before, after, so_far in zip(confirmed, chain, chain[1:], found[1:], strict=False):
            base, tested = self._tested.get(fix, (None, so_far))
            self.guarded[fix] = tested.joined(so_far) if base == before else so_far
            self.verdicts[fix] = self._borne_out(fix, trial.result(before, after))
        self.measured = trial.without_copies(whole)
        if not self.confirmed:
            self.measured = replace(self.measured, after=self.measured.before)
        elif self.confirmed != confirmed:
            self.measure()
        self.is_measured = True

    def _borne_out(self, fix: Fix, paired: TrialResult) -> Verdict:
        verdict = self.verdicts[fix]
        pooled = Gain.by_student(np.r_[verdict.paired.gains, paired.gains])
        if paired.gains.sum() < 0 or not pooled.is_positive(ERROR_RATE):
            return Verdict(paired, 1.0, VETOED)
        for result in (paired, self.guarded[fix]):
            if result.fails_more():
                return verdict._replace(paired=result, stage=TRADE_OFF)
        if not verdict.paired.is_whole:
            self.guarded[fix] = verdict.paired
        return verdict if self.guarded[fix].clears_guard else verdict._replace(stage=UNCLEARED)

    def largest_gain(self, alternatives: Sequence[Fix], level: float) -> float:
        """A bound on the gain of all these at once. Infinite if the steps are too few for one."""
        if not alternatives or self.is_one_episode:
            return math.inf
        found = self._each_alone(alternatives, self._spare())
        if len(found[0]) < MIN_EPISODES_TO_BOUND or not all(one.is_whole for one in found):
            return math.inf
        span = float(np.ptp([found[0].before.returns, *(one.after.returns for one in found)]))
        each = 1 - (1 - level) / len(found)
        bounds = (p.gains.mean() + cautious_half_width(p.gains, span, each) for p in found)
        return max(0.0, *bounds) if span else math.inf


def episodes_to_show(paired: TrialResult | None, errors: float) -> float:
    """How many would show this mean gain at so many standard errors."""
    if paired is None or len(paired.gains) < 2 or paired.gains.mean() <= 0:
        return math.inf
    return float((errors * paired.gains.std(ddof=1) / paired.gains.mean()) ** 2)


def grouped(accepted: Sequence[Fix], leads: Mapping[Fix, TrialResult], steps: float) -> list[Fix]:
    """As one, unless each has the episodes for a test of its own."""
    for fix in accepted:
        lead = leads.get(fix)
        needed = episodes_to_show(lead, ERRORS_TO_TEST_ALONE)
        if lead is None or 2 * len(accepted) * needed * lead.before.steps.mean() > steps:
            return [joined(accepted)]
    return list(accepted)
