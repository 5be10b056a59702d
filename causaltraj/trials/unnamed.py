"""Endings that nobody named: how they are told apart, and which are shown to be good."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from causaltraj.core.types import Array
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.simulators.endings import CUT_SHORT
from causaltraj.stats.intervals import is_commoner, rate_interval
from causaltraj.stats.paired import Gain

CLEAR = 0.01  # the error rate of each one-sided test
SELDOM = 0.25  # a bound on the share of random play's episodes
MIN_TO_COMPARE = 5
MARGIN = 0.25  # Last rewards differ only by more than this share of their usual size.
FAR = 3  # in median absolute deviations


class Payoff(IntEnum):
    """The last reward. A penalty lies below that of every earlier step, and a bonus above.

    One that is low or high lies far from what its ending usually pays.
    """

    PENALTY = -2
    LOW = -1
    ORDINARY = 0
    HIGH = 1
    BONUS = 2


class Kind(NamedTuple):
    label: str
    is_early: bool
    payoff: Payoff


@dataclass(frozen=True, eq=False)
class UnnamedEndings:
    """Its arrays run over the baseline's episodes, then the candidate's, then random play's."""

    baseline: Outcomes
    candidate: Outcomes
    random: Outcomes
    is_named: Array

    @cached_property
    def _all(self) -> Outcomes:
        return Outcomes.joined([self.baseline, self.candidate, self.random])

    @cached_property
    def _sides(self) -> tuple[Array, Array, Array]:
        side = np.repeat([0, 1, 2], [len(self.baseline), len(self.candidate), len(self.random)])
        return side == 0, side == 1, side == 2

    @cached_property
    def _step_reward(self) -> float:
        """The sum of the baseline's, before its last steps. Its sign says whether lasting pays."""
        return float((self._all.returns - self._all.last_rewards)[self._sides[0]].sum())

    @cached_property
    def _is_full(self) -> Array:
        return self._all.steps == self._all.steps.max()

    @cached_property
    def _earlier_rewards(self) -> Array:
        """Each episode's mean before its last step."""
        return (self._all.returns - self._all.last_rewards) / np.maximum(self._all.steps - 1, 1)

    @cached_property
    def _payoffs(self) -> Array:
        is_policy = ~self._sides[2]
        last = self._all.last_rewards
        lowest = self._all.lowest_rewards[is_policy].min()
        highest = self._all.highest_rewards[is_policy].max()
        if lowest > highest:  # Episodes of one step.
            lowest = highest = 0.0
        margin = MARGIN * np.median(np.abs(self._earlier_rewards[is_policy]))
        labels = self._all.labels
        outliers = np.zeros(len(last), int)
        # Where all episodes of a label are equally long, the last step is one like any other.
        for label in set(labels[is_policy & ~self._is_full]):
            outliers += (labels == label) * self._outliers(labels == label)
        return np.select(
            [last < lowest - margin, outliers < 0, last > highest + margin],
            [Payoff.PENALTY, Payoff.LOW, Payoff.BONUS],
            outliers,
        )

    def _outliers(self, has_label: Array) -> Array:
        """-1 or 1 where the last reward lies far below or above what is usual for the label.

        It must do so beside its episode's earlier rewards too, or all steps may have changed alike.
        """
        usual = has_label & self._sides[0]
        usual = usual if usual.sum() >= MIN_TO_COMPARE else has_label & ~self._sides[2]
        last = self._all.last_rewards
        earlier = self._earlier_rewards
        alone, beside = (v - np.median(v[usual]) for v in (last, last - earlier))
        size = max(abs(np.median(last[usual])), np.median(np.abs(earlier[usual])))
        far = max(MARGIN * size, FAR * np.median(np.abs(alone[usual])))
        is_low = (alone < -far) & (beside < -MARGIN * size)
        is_high = (alone > far) & (beside > MARGIN * size)
        # A policy whose steps all pay more has a wider spread too.
        for side in (side for side in self._sides if (has_label & side).sum() >= MIN_TO_COMPARE):
            own = beside[has_label & side]
            is_high &= ~side | (beside > FAR * np.median(np.abs(own - np.median(own))))
        return np.asarray(1 * is_high - is_low)

    @cached_property
    def kinds(self) -> dict[Kind, Array]:
        """Those that either policy met, each with its episodes."""
        terminated = self._all.terminated
        # Where steps cost, or the end pays, an end that comes sooner is still the same end.
        is_race = terminated & ((self._step_reward < 0) | (self._payoffs == Payoff.BONUS))
        labels = self._all.labels
        is_early = ~(self._is_full | is_race)
        is_met = ~self.is_named & ~self._sides[2]
        met = zip(
            labels[is_met], is_early[is_met].tolist(), self._payoffs[is_met].tolist(), strict=True
        )
        return {
            Kind(label, early, Payoff(payoff)): ~self.is_named
            & (labels == label)
            & (is_early == early)
            & (self._payoffs == payoff)
            for label, early, payoff in sorted(set(met))
        }

    @cached_property
    def good(self) -> list[Kind]:
        """At the full length, a higher last reward cannot spoil an ending that is good."""
        shown = [kind for kind in self.kinds if self._is_shown_good(kind)]
        return [
            kind
            for kind in self.kinds
            if kind in shown
            or (self._lasts(kind) and any(_is_at_most(other, kind) for other in shown))
        ]

    @property
    def guarded(self) -> list[Kind]:
        return [kind for kind in self.kinds if kind not in self.good]

    def at_most(self, kind: Kind) -> list[Kind]:
        """With its guarded likes that pay less, so that a better last reward is no rise."""
        return [other for other in self.guarded if _is_at_most(other, kind)]

    def episodes(self, kinds: list[Kind]) -> Array:
        none = np.zeros(len(self.is_named), bool)
        return np.any([none, *(self.kinds[kind] for kind in kinds)], axis=0)

    def _is_fixed(self, kind: Kind) -> bool:
        """Do the two policies always end this way at the full length?"""
        return bool(self._is_full[(self._all.labels == kind.label) & ~self._sides[2]].all())

    def _lasts(self, kind: Kind) -> bool:
        return self._is_fixed(kind) or bool(self._is_full[self.kinds[kind]].all())

    def _misses_a_bonus(self, kind: Kind) -> bool:
        """Does the baseline at times end with a bonus, which this ending is not paid?"""
        is_paid = (self._payoffs == Payoff.BONUS) & self._sides[0]
        return kind.payoff < Payoff.BONUS and bool(is_paid.sum() >= MIN_TO_COMPARE)

    def _is_shown_good(self, kind: Kind) -> bool:
        if kind.label == CUT_SHORT or (kind.payoff == Payoff.PENALTY and not self._is_fixed(kind)):
            return False
        is_kind = self.kinds[kind]
        baseline, candidate, random = (is_kind[side] for side in self._sides)
        returns = self._all.returns
        own, new = (returns[is_kind & side] for side in self._sides[:2])
        is_other = ~is_kind & self._sides[0]
        lasts = self._lasts(kind)

        # The baseline's habit, which chance does not explain or which the rewards ask for.
        is_sought = is_commoner(baseline, random, CLEAR)
        is_asked = self._step_reward > 0 if lasts else self._step_reward < 0 and not kind.is_early
        rivals = returns[is_other & (self._payoffs != Payoff.PENALTY)]
        if baseline.mean() > 0.5 and (is_sought or is_asked):
            # Where steps cost, a crash can return more than the goal that pays a bonus.
            return not (_returns_more(rivals, own) or (not lasts and self._misses_a_bonus(kind)))
        if kind.payoff == Payoff.PENALTY:
            return False
        if is_sought:
            return _returns_more(own, returns[is_other])

        # Any other must pay, and be no cheap way out.
        if not _returns_more(np.r_[own, new], returns[is_other]):
            return False
        if lasts and self._is_full[is_other].mean() < SELDOM:  # A crash can come in the last step.
            return True
        is_seldom = _rate_bound(random) < SELDOM
        if self._is_rewarded(kind):
            return is_seldom or lasts or self._step_reward <= 0
        return is_seldom and candidate.mean() > 0.5

    def _is_rewarded(self, kind: Kind) -> bool:
        """With a bonus that no other way of ending gets."""
        others = self._all.last_rewards[(self._all.labels != kind.label) & ~self._sides[2]]
        usual = np.median(self._all.last_rewards[self.kinds[kind]])
        return kind.payoff == Payoff.BONUS and bool(usual > others.max(initial=0))

    def words(self, kinds: list[Kind]) -> str:
        """Of likes, the best paid last. They say no more than tells them from the other kinds."""
        kind = kinds[-1]
        others = [other for other in self.kinds if other.label == kind.label and other not in kinds]
        words = kind.label
        if any(other.is_early != kind.is_early for other in others):
            words += " early" if kind.is_early else " at the full length" * self._lasts(kind)
        is_told = words != kind.label or not others
        if not is_told or any(other.is_early == kind.is_early for other in others):
            words += f" {PAYOFF_WORDS[kind.payoff]}{' or less' * (len(kinds) > 1)}"
        return words


PAYOFF_WORDS = {
    Payoff.PENALTY: "with a penalty",
    Payoff.LOW: "with a low reward",
    Payoff.ORDINARY: "with an ordinary reward",
    Payoff.HIGH: "with a high reward",
    Payoff.BONUS: "with a bonus",
}


def _is_at_most(one: Kind, other: Kind) -> bool:
    return one[:2] == other[:2] and one.payoff <= other.payoff


def _returns_more(these: Array, those: Array) -> bool:
    if min(len(these), len(those)) < MIN_TO_COMPARE:
        return False
    return Gain.by_welch(those, these).is_positive(CLEAR)


def _rate_bound(hits: Array) -> float:
    return rate_interval(int(hits.sum()), len(hits), 1 - 2 * CLEAR)[1]
