"""A candidate and its baseline on the same episodes, and what the guard makes of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import special

from causaltraj.core.text import counted, rate_words
from causaltraj.core.types import Array
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.rollout.service import Unfinished
from causaltraj.simulators.endings import CUT_SHORT
from causaltraj.stats.intervals import rise_score
from causaltraj.stats.performance import Performance, failure_cost, share_of_episodes
from causaltraj.trials.guard import ANY_GUARDED, FAILED, Guard, Guarded, Watch

ERROR_RATE = 0.05
CEILING = 0.05  # the rise in a guarded rate that a trial of fixed size must rule out
UNSEEN = 3  # An outcome with the chance 3 / n is missing from n episodes one time in twenty.
CUT_BLOCKS = (
    "Our own step limit ended some of these episodes, so nobody knows how they would have gone. "
    "Nothing passes until you choose the limit with --max-steps."
)


@dataclass(frozen=True, eq=False)
class TrialResult:
    before: Outcomes = field(default_factory=Outcomes)  # the baseline's
    after: Outcomes = field(default_factory=Outcomes)
    seeds: Sequence[EpisodeSeed] = ()
    guard: Guard = field(default_factory=Guard)
    unfinished: Unfinished | None = None  # of the next pair
    is_one_episode: bool = False  # there is no other, so its difference has no error

    def __len__(self) -> int:
        return len(self.after)

    def first(self, count: int) -> Self:
        before, after = self.before.first(count), self.after.first(count)
        return replace(self, before=before, after=after, seeds=self.seeds[:count])

    def joined(self, other: "TrialResult") -> "TrialResult":
        sides = Outcomes.side_by_side([(self.before, other.before), (self.after, other.after)])
        seeds = [*self.seeds, *other.seeds]
        return TrialResult(
            sides[0], sides[1], seeds, self.guard, self.unfinished or other.unfinished
        )

    @cached_property
    def gains(self) -> Array:
        differences = self.after.returns - self.before.returns
        return np.where(np.abs(differences) <= 1e-11 * np.abs(self.before.returns), 0, differences)

    def performances(self, level: float) -> tuple[Performance, Performance]:
        return self.before.performance(level), self.after.performance(level)

    @cached_property
    def watch(self) -> Watch:
        return self.guard.watch(self.before, self.after)

    @property
    def steepest(self) -> Guarded:
        """The rate that rose most. All failures together, unless a part of them rose further."""
        rates = self.watch.rates
        steepest = max(reversed(rates), key=lambda rate: rate.added.sum())
        return steepest if steepest.added.sum() > 0 else rates[0]

    @property
    def failed_change(self) -> float:
        return float(self.steepest.added.mean()) if len(self) else math.nan

    @property
    def scores(self) -> Array:
        """The gains that a search goes by, in which failures count against a candidate."""
        return self.gains - failure_cost(self.before.returns) * self.steepest.added

    def fails_more(self, error_rate: float = ERROR_RATE, tolerance: float = 0.0) -> bool:
        """Has a guarded rate clearly risen by more than the tolerance?"""
        rates = [rate for rate in self.watch.rates if rate.added.any()]
        critical = special.ndtri(1 - error_rate / max(len(rates), 1))
        return any(rise_score(rate.added, tolerance) > critical for rate in rates)

    @property
    def is_cut_short(self) -> bool:
        return any(CUT_SHORT in side.labels for side in (self.before, self.after))

    @property
    def is_whole(self) -> bool:
        """Did every episode that was begun come to an end of the task's own?"""
        return self.unfinished is None and not self.is_cut_short

    @property
    def clears_guard(self) -> bool:
        """No rate has clearly risen, and a rise by the ceiling is ruled out for each."""
        critical = special.ndtri(ERROR_RATE)
        is_bounded = all(rise_score(rate.added, CEILING) < critical for rate in self.watch.rates)
        return self.is_whole and is_bounded and not self.fails_more()

    def rise_words(self) -> str:
        """To follow a subject such as "it"."""
        name, before, after = self.steepest
        what = "fails" if name in (FAILED, ANY_GUARDED) else f"ends as “{name}”"
        return f"{what} in {share_of_episodes(after.mean())} against {rate_words(before.mean())}"

    def guard_sentence(self, subject: str, has_seeds: bool) -> str:
        """What the guard found, of a trial of fixed size."""
        if self.fails_more():
            return f"{subject} clearly fails more often: it {self.rise_words()}."
        if not self.is_whole:
            return " ".join(self.blocking_sentences(has_seeds))
        episodes = counted(len(self), "episode")
        rise = f"a rise of {100 * CEILING:g} percentage points"
        if self.watch.sees_no_end:
            few = (
                f"{subject} always ran to the time limit, but {episodes} cannot rule out other "
                "endings."
            )
            return self.unseen_sentence() if self.clears_guard else few
        if not self.clears_guard:
            seen = f"it {self.rise_words()}, and " * (self.failed_change > 0)
            return f"{subject} may fail more often: {seen}{episodes} cannot rule out {rise}."
        verdict = f"does not clearly fail more often, and {episodes} rule out {rise}"
        added = self.steepest.added
        by_chance = special.bdtr((added > 0).sum(), np.count_nonzero(added), 0.5)  # a sign test
        if by_chance < ERROR_RATE / 2:
            verdict = f"clearly fails less often, in the {episodes} of its tests"
        return f"{subject} {verdict}. {self.unseen_sentence()}"

    def blocking_sentences(self, has_seeds: bool) -> list[str]:
        unfinished = [self.unfinished.words(has_seeds)] if self.unfinished else []
        return [CUT_BLOCKS] * self.is_cut_short + unfinished

    def unseen_sentence(self) -> str:
        return (
            f"A large loss that is rarer than 1 in {len(self) // UNSEEN:,} episodes could have "
            "gone unseen."
        )
