"""Testing the finalists on episodes that played no part in the search.

The confirmation alone is a test, so correcting for the finalists' number covers all that was tried.
The measurement after it can only take a patch away.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from causaltraj.deploy.patches import Fix, Patch
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.service import Rollouts
from causaltraj.stats.multiplicity import bonferroni
from causaltraj.stats.paired import Gain, cautious_half_width
from causaltraj.verbs.debug.arena import Arena, Paired
from causaltraj.verbs.debug.search import headroom

STAGES = CONFIRMATION, VETOED, TRADE_OFF = "confirmation", "vetoed", "trade-off"
ERROR_RATE = 0.05
# Caution is cheap here: a trade-off is still shown, and can be asked for.
FAILURES_ERROR_RATE = 0.1
FOR_MEASURING, FOR_ALONE = 0.07, 0.03  # of the budget
# A finalist gets the episodes that would show its screened gain at this many standard errors.
PLANNED_ERRORS, MIN_PLANNED, MAX_PLANNED = 9, 200, 50_000
# Edits are tested together unless each would show at this many.
ERRORS_TO_TEST_ALONE = 6
MAX_MEASURED = 10_000
MAX_ALONE = 1000
MIN_EPISODES_TO_BOUND = 100


class Verdict(NamedTuple):
    paired: Paired
    q_value: float
    stage: str = CONFIRMATION

    @property
    def confirmed(self) -> bool:
        return self.q_value < ERROR_RATE and self.stage == CONFIRMATION


class Confirmation:
    def __init__(self, rollouts: Rollouts, first: EpisodeSeed) -> None:
        self.verdicts: dict[Fix, Verdict] = {}  # in the order of applying them
        self.gains_alone: dict[Patch, float] = {}
        self.measured = Paired.empty()
        self.is_one_episode = False
        self._rollouts = rollouts
        self._budget = rollouts.budget
        self._testing = first.stream(Purpose.CONFIRMATION).replayables()
        self._measuring = first.stream(Purpose.MEASUREMENT).replayables()

    @property
    def confirmed(self) -> list[Fix]:
        return [fix for fix, verdict in self.verdicts.items() if verdict.confirmed]

    def _spare(self, reserved: float = 0) -> float:
        return self._budget.left - headroom(self._budget) - reserved * self._budget.limit

    def test(self, finalists: Sequence[Fix], leads: Mapping[Fix, Paired]) -> None:
        """Each on top of those confirmed before it, with Bonferroni's correction."""
        arena = Arena(self._rollouts, finalists, self._testing)
        for place, fix in enumerate(finalists):
            # Later finalists reuse most of these episodes, so an earlier one gets over its share.
            share = 1.5 / (len(finalists) - place + 0.5)
            allowance = share * self._spare(FOR_MEASURING + FOR_ALONE)
            episodes = np.clip(
                episodes_to_show(leads.get(fix), PLANNED_ERRORS), MIN_PLANNED, MAX_PLANNED
            )
            base = self.confirmed
            (paired,) = arena.compare(base, [[*base, fix]], int(episodes), allowance)
            paired = self._without_copies(paired)
            gain = Gain.of(paired.gains)
            is_tested = gain.mean > 0 and not arena.is_cut
            verdict = Verdict(
                paired, bonferroni(gain.p_value, len(finalists)) if is_tested else 1.0
            )
            if verdict.confirmed and paired.raises_failures(FAILURES_ERROR_RATE):
                verdict = verdict._replace(stage=TRADE_OFF)
            self.verdicts[fix] = verdict
            if not base and len(fix) == 1 and gain.episodes:
                self.gains_alone[fix[0]] = gain.mean

    def measure_alone(self) -> None:
        patches = [p for fix in self.verdicts for p in fix if p not in self.gains_alone]
        if patches:
            arena = Arena(self._rollouts, [(patch,) for patch in patches], self._testing)
            allowance = min(FOR_ALONE * self._budget.limit, self._spare())
            found = arena.compare([], [[(patch,)] for patch in patches], MAX_ALONE, allowance)
            for patch, paired in zip(patches, found, strict=True):
                self.gains_alone[patch] = float(paired.gains.mean()) if paired.seeds else math.nan

    def measure(self) -> None:
        """The returns before and after. All spare steps go to looking for a rare disaster."""
        confirmed = self.confirmed
        allowance = 0.8 * self._budget.left if confirmed else FOR_MEASURING * self._budget.limit
        chain = [confirmed[: count + 1] for count in range(len(confirmed))] or [[]]
        arena = Arena(self._rollouts, confirmed, self._measuring)
        found = arena.compare([], chain, MAX_MEASURED, allowance)
        before = found[0].before
        for fix, paired in zip(confirmed, found, strict=False):
            self._veto_if_harmful(fix, paired._replace(before=before))
            before = paired.after
        self.measured = self._without_copies(found[-1])
        if not self.confirmed:
            self.measured = self.measured._replace(after=self.measured.before)
        elif self.confirmed != confirmed:
            self.measure()

    def _veto_if_harmful(self, fix: Fix, paired: Paired) -> None:
        verdict = self.verdicts[fix]
        pooled = Gain.by_student(np.r_[verdict.paired.gains, paired.gains])
        if paired.gains.sum() < 0 or not pooled.is_positive(ERROR_RATE):
            self.verdicts[fix] = Verdict(paired, 1.0, VETOED)
        elif paired.raises_failures(ERROR_RATE):
            self.verdicts[fix] = verdict._replace(paired=paired, stage=TRADE_OFF)

    def largest_gain(self, alternatives: Sequence[Fix], level: float) -> float:
        """A bound on the gain of all these at once. Infinite if the steps are too few for one."""
        if not alternatives or self.is_one_episode:
            return math.inf
        arena = Arena(self._rollouts, alternatives, self._testing)
        found = arena.compare([], [[fix] for fix in alternatives], MAX_ALONE, self._spare())
        if len(found[0].seeds) < MIN_EPISODES_TO_BOUND or arena.is_cut:
            return math.inf
        span = float(np.ptp([side.returns for paired in found for side in paired[:2]]))
        each = 1 - (1 - level) / len(found)
        bounds = (p.gains.mean() + cautious_half_width(p.gains, span, each) for p in found)
        return max(0.0, *bounds) if span else math.inf

    def _without_copies(self, paired: Paired) -> Paired:
        if self._rollouts.repeats_one(paired.before) and self._rollouts.repeats_one(paired.after):
            self.is_one_episode = True
            return paired.first(1)
        return paired


def episodes_to_show(paired: Paired | None, errors: float) -> float:
    """How many would show this mean gain at so many standard errors."""
    if paired is None or len(paired.gains) < 2 or paired.gains.mean() <= 0:
        return math.inf
    return float((errors * paired.gains.std(ddof=1) / paired.gains.mean()) ** 2)


def grouped(accepted: Sequence[Fix], leads: Mapping[Fix, Paired], steps: float) -> list[Fix]:
    """As one, unless each has the episodes for a test of its own."""
    for fix in accepted:
        lead = leads.get(fix)
        needed = episodes_to_show(lead, ERRORS_TO_TEST_ALONE)
        if lead is None or 2 * len(accepted) * needed * lead.before.steps.mean() > steps:
            return [tuple(patch for fix in accepted for patch in fix)]
    return list(accepted)
