"""The three stages of `debug`, each on episodes of its own: search, confirm, and measure.

The search may try anything and stop when it likes, since it only chooses the finalists. Their
confirmation alone is a test, so correcting for their number covers all that was tried.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from causaltraj.deploy.patches import Fix
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.service import Rollouts
from causaltraj.stats.multiplicity import bonferroni
from causaltraj.stats.paired import Gain
from causaltraj.verbs.debug.arena import Arena, Paired, patches_for
from causaltraj.verbs.debug.exploration import Proposer

STAGES = (Purpose.SEARCH, Purpose.CONFIRMATION, Purpose.MEASUREMENT)
ERROR_RATE = 0.05
# Of the budget, what the search leaves for the later stages, and what the last stage gets.
AFTER_SEARCH, FOR_MEASURING = 0.32, 0.07
STEPS_PER_ROUND = 100_000
MIN_ROUNDS = 2
MAX_ROUNDS = 4
EXPLORING_SHARE = 0.4
FIRST_EPISODES = 16
MAX_EPISODES = 50_000
# A candidate wins early at the first p-value, and at the second when the round's steps run out.
EARLY_LEVEL, LATE_LEVEL = 0.002, 0.15
MEETINGS_TO_DROP = 8
# A finalist gets the episodes that would show its screened gain at this many standard errors.
PLANNED_ERRORS, MIN_PLANNED = 9, 200
MAX_MEASURED = 5000


class Verdict(NamedTuple):
    gain: Gain
    example_seed: int | None
    q_value: float = 1.0
    is_finalist: bool = False

    @property
    def confirmed(self) -> bool:
        return self.q_value < ERROR_RATE and self.gain.mean > 0


class Search:
    def __init__(self, rollouts: Rollouts, proposer: Proposer, first: EpisodeSeed) -> None:
        self._rollouts = rollouts
        self._proposer = proposer
        self._budget = rollouts.budget
        self._total = rollouts.budget.left
        self._first = first
        self._resets = {purpose: first.stream(purpose).replayables() for purpose in STAGES}
        self.verdicts: dict[Fix, Verdict] = {}
        self.race_steps = 0.0  # what a round had for testing its candidates

    def _new_arena(self, fixes: Sequence[Fix], stage: Purpose) -> Arena:
        return Arena(self._rollouts, fixes, self._resets[stage])

    @property
    def _headroom(self) -> int:
        """An episode starts only if its longest course fits, so the last ones need that room."""
        return 2 * self._budget.horizon

    def finalists(self) -> list[Fix]:
        """Explore, propose and race, again and again on top of the winners so far."""
        accepted: list[Fix] = []
        n_rounds = int(np.clip(self._total // STEPS_PER_ROUND, MIN_ROUNDS, MAX_ROUNDS))
        for rounds_left in range(n_rounds, 0, -1):
            steps = (self._budget.left - self._headroom - AFTER_SEARCH * self._total) / rounds_left
            if steps < 20:
                break
            patches = patches_for(self._rollouts.system, accepted)
            stream = self._first.stream(Purpose.LEARNING)
            self._proposer.explore(self._rollouts, stream, patches, int(EXPLORING_SHARE * steps))
            candidates = [fix for fix in self._proposer.propose(patches) if fix not in accepted]
            self.race_steps = self.race_steps or (1 - EXPLORING_SHARE) * steps
            accepted = self._race(accepted, candidates, (1 - EXPLORING_SHARE) * steps)
        return self._without_redundant(accepted)

    def _race(self, accepted: list[Fix], candidates: list[Fix], allowance: float) -> list[Fix]:
        """Double the episodes for the candidates in doubt. A winner joins the base at once."""
        arena = self._new_arena([*accepted, *candidates], Purpose.SEARCH)
        count = FIRST_EPISODES
        while candidates:
            found = arena.compare(
                accepted, [[c] for c in candidates], count, allowance - arena.steps
            )
            if len(found[0].met) < 2:
                break
            is_last = len(found[0].met) < count or count >= MAX_EPISODES
            level = LATE_LEVEL if is_last else EARLY_LEVEL
            winners = []
            doubtful = []
            for fix, paired in zip(candidates, found, strict=True):
                self.verdicts[fix] = verdict = _verdict(arena, paired)
                gain = verdict.gain
                if gain.mean > 0 and gain.p_value < level:
                    winners.append(fix)
                if paired.met.sum() < MEETINGS_TO_DROP or gain.mean + 0.5 * gain.std_error > 0:
                    doubtful.append(fix)
            candidates = doubtful
            if winners:
                best = max(winners, key=lambda fix: self.verdicts[fix].gain.mean)
                accepted = _with(accepted, best)
                candidates = [c for c in candidates if c != best]
                count = count if is_last else FIRST_EPISODES
            elif is_last:
                break
            else:
                count *= 2
        return accepted

    def _without_redundant(self, accepted: list[Fix]) -> list[Fix]:
        """A way around a fault gains nothing once a later patch has mended the fault itself."""
        arena = self._new_arena(accepted, Purpose.SEARCH)
        allowance = 0.04 * self._total
        for fix in accepted[:-1]:
            others = [other for other in accepted if other != fix]
            episodes = self.verdicts[fix].gain.episodes
            if _overlaps(fix, others):
                continue  # The order matters then, and the confirmation keeps it.
            (paired,) = arena.compare(others, [[fix]], episodes, allowance - arena.steps)
            verdict = _verdict(arena, paired)
            if paired.met.sum() >= MEETINGS_TO_DROP and verdict.gain.interval(0.95)[1] <= 0:
                accepted = others
                self.verdicts[fix] = verdict
        return accepted

    def confirmed(self, finalists: Sequence[Fix]) -> list[Fix]:
        """Test each on top of those confirmed before it, with Bonferroni's correction."""
        arena = self._new_arena(finalists, Purpose.CONFIRMATION)
        confirmed = list[Fix]()
        for place, fix in enumerate(finalists):
            screened = self.verdicts[fix].gain
            planned = screened.episodes * (PLANNED_ERRORS * screened.std_error / screened.mean) ** 2
            # Later finalists reuse most of these episodes, so an earlier one gets over its share.
            share = 1.5 / (len(finalists) - place + 0.5)
            allowance = share * (self._budget.left - self._headroom - FOR_MEASURING * self._total)
            episodes = int(np.clip(planned, MIN_PLANNED, MAX_EPISODES))
            verdict = _verdict(arena, arena.compare(confirmed, [[fix]], episodes, allowance)[0])
            q_value = (
                bonferroni(verdict.gain.p_value, len(finalists))
                if verdict.gain.mean > 0 and not arena.is_cut
                else 1.0
            )
            del self.verdicts[fix]  # Finalists are entered anew, in the order of applying them.
            self.verdicts[fix] = verdict._replace(q_value=q_value, is_finalist=True)
            confirmed += [fix] * self.verdicts[fix].confirmed
        return confirmed

    def measured(self, confirmed: Sequence[Fix]) -> tuple[Paired, float]:
        """The returns before and after on episodes that chose nothing, and an episode's length."""
        arena = self._new_arena(confirmed, Purpose.MEASUREMENT)
        allowance = 1.5 * FOR_MEASURING * self._total
        (paired,) = arena.compare([], [confirmed], MAX_MEASURED, allowance)
        return paired, float(paired.after.steps.mean()) if len(paired.met) else math.inf


def _verdict(arena: Arena, paired: Paired) -> Verdict:
    """The example is the episode with the median gain, of those that gain."""
    differences = paired.gains
    gaining = np.argsort(differences, kind="stable")[(differences <= 0).sum() :]
    example = arena.seeds[gaining[len(gaining) // 2]].reset if len(gaining) else None
    return Verdict(Gain.of(differences), example)


def _with(accepted: Sequence[Fix], new: Fix) -> list[Fix]:
    """A new patch for the same state replaces the old one, or removes it if it changes nothing."""
    places = {patch[:2] for patch in new}
    kept = [fix for fix in accepted if not places.issuperset(patch[:2] for patch in fix)]
    is_idle = all(p.better_action is not None and p.better_action == p.policy_action for p in new)
    return kept + [new] * (not is_idle)


def _overlaps(fix: Fix, others: Sequence[Fix]) -> bool:
    """Could another patch apply at the same step, with another action?"""
    return any(
        a.policy_action == b.policy_action
        and a.better_action != b.better_action
        and (a.rule is not None or a.state == b.state)
        for a in fix
        for other in others
        for b in other
    )
