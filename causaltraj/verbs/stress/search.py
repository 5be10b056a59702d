"""Spending the budget: whole targets first, then the parts of those that break, then precision."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from causaltraj.edits.disturbances import BIAS, GAIN, NOISE, SD, VARY
from causaltraj.rollout.budgets import Budget
from causaltraj.stats.paired import Gain
from causaltraj.verbs.stress.dosing import BudgetSpent, Sample, Series, play
from causaltraj.verbs.stress.ladders import Ladder, Subject
from causaltraj.verbs.stress.stressors import KIND_ORDER, Stressor, Stressors, Together

# In requests: a first search ends once it has both bounds and the least, or has had the most.
LEAST, USUAL, MOST, MOST_REFINED = 40, 56, 80, 4000
COARSE, FINE = 3, 1.35  # the factors between bounds that are near enough, at first and in the end
CHECK, CHECK_LOOKS, CHECK_SHARE, CHECK_ATTEMPTS = 8, 3, 1 / 8, 3
SHOWN_CHECK = 24  # of a weak point, whose figures are quoted
OTHER_LIMIT = 1.25  # Limits that differ by less are not compared.
COMPARING_LOOKS, COMPARING_SHARE, COMPARING_ERROR_RATE = (16, 32, 64, 128, 256), 0.15, 0.025


@dataclass(eq=False)
class Row:
    stressor: Stressor
    ladders: Sequence[Ladder]  # the policy's, and any baseline's
    parts: list["Row"] = field(default_factory=list)
    is_more_brittle: bool = False

    @property
    def own(self) -> Ladder:
        return self.ladders[0]


class Search:
    def __init__(
        self, subjects: Sequence[Subject], stressors: Stressors, budget: Budget, splits: bool
    ) -> None:
        self.subjects = subjects
        self.rows: list[Row] = []
        self.together: Ladder | None = None
        self._stressors = stressors
        self._budget = budget
        self._splits = splits
        self._has_checked = False

    def run(self, stressors: Sequence[Stressor]) -> None:
        self._new_rows(stressors)
        # What the checks leave of their reserve goes to further targets.
        stages = self._explore, self._refine, self._combine, self._check, self._compare
        for stage in (*stages, self._explore, self._check, self._refine_together):
            with suppress(BudgetSpent):
                stage()

    def _explore(self) -> None:
        while count := max(self._affordable(), not self._reached()):
            waiting = [row for row in self.rows if not row.own.search.requests]
            if not (wave := (waiting or self._next_wave())[:count]):
                return
            self._climb(_ladders(wave), _is_coarse_enough)

    def list_unreached(self) -> None:
        for row in self._to_split():
            row.parts = self._new_rows(self._stressors.parts(row.stressor))

    def distortion(self, row: Row) -> float:
        own, limit = row.stressor, row.own.limit
        if own.target is None or not limit.breaks:
            return math.nan
        return self._stressors.distortions.of(own.kind, own.target, limit.crossing, own.unit == SD)

    def weak_points(self) -> list[Row]:
        """Of each kind and each keyword the weakest, in the order of their distortions."""
        weakest: dict[str, Row] = {}
        for row in sorted((r for r in self.rows if r.own.limit.breaks), key=self.weakness):
            weakest.setdefault(
                row.stressor.kind + row.stressor.name * (row.stressor.kind == VARY), row
            )
        rows = sorted(
            weakest.values(), key=lambda row: np.nan_to_num(self.distortion(row), nan=np.inf)
        )
        return sorted(rows, key=lambda row: row.own.is_doubted_by_check)

    def weakness(self, row: Row) -> float:
        """Within a kind. Only noise and bias have sizes that cannot be compared as they are."""
        if row.stressor.kind in (NOISE, BIAS):
            return float(np.nan_to_num(self.distortion(row), nan=np.inf))
        return row.own.limit.crossing

    def _new_rows(self, stressors: Iterable[Stressor]) -> list[Row]:
        rows = [
            Row(own, [Ladder(subject, own, offset) for subject in self.subjects])
            for offset, own in enumerate(stressors, len(self.rows))
        ]
        self.rows += rows
        return rows

    def _reached(self) -> list[Ladder]:
        return [ladder for ladder in _ladders(self.rows) if ladder.search.requests]

    def _to_split(self) -> list[Row]:
        searched = [row for row in self.rows if self._splits and row.own.search.requests]
        ignored = {
            row.stressor.name
            for row in searched
            if row.stressor.kind == NOISE and all(ladder.has_held for ladder in row.ladders)
        }

        def may_hide_a_break(row: Row) -> bool:
            # Like changes to several numbers can cancel, unless the policy ignores them all.
            may_cancel = row.stressor.kind in (BIAS, GAIN) and row.stressor.name not in ignored
            is_missed = self._stressors.misses_constants(row.stressor)
            return may_cancel or is_missed or any(own.limit.breaks for own in row.ladders)

        return [row for row in searched if not row.parts and may_hide_a_break(row)]

    def _next_wave(self) -> list[Row]:
        """For each kind, the parts of one target: named groups first, and then the weakest's."""
        groups = self._stressors.system.targets.groups
        parts = {
            row: own for row in self._to_split() if (own := self._stressors.parts(row.stressor))
        }

        def urgency(row: Row) -> tuple[bool, float]:
            return groups.keys().isdisjoint(own.name for own in parts[row]), self.weakness(row)

        wave = []
        for kind in KIND_ORDER:
            if rows := [row for row in parts if row.stressor.kind == kind]:
                row = min(rows, key=urgency)
                row.parts = self._new_rows(parts[row])
                wave += row.parts
        return wave

    def _request_cost(self) -> float:
        """In steps. Most are played near a limit, where episodes last nearly as usual."""
        stream = self.subjects[0].searching
        usual = stream.sides()[0].steps
        steps = np.concatenate(
            [usual, *(own.search.sample.disturbed.steps for own in self._reached())]
        )
        return float(max(steps.mean(), (steps.mean() + usual.mean()) / 2)) * stream.width

    def _spare(self) -> float:
        """The requests that the budget allows, besides those of the last stages."""
        broken = [own for own in self._reached() if own.limit.breaks]
        checks = [_check_size(own) for own in broken if not own.is_checked]
        reserved = 2.0 * sum(checks) + 2 * CHECK  # The last are for new references.
        left = float(self._budget.left)
        if not self._has_checked:
            n_whole = sum(row.stressor.parent is None for row in self.rows)
            reserved += SHOWN_CHECK * min(n_whole, len(KIND_ORDER)) / 2
            reserved += 2 * max([SHOWN_CHECK, *checks]) * len(self.subjects)  # their references
            most = max((own.search.requests for own in broken), default=0)
            for_all_together = USUAL * self.subjects[0].effort + most / 2 + SHOWN_CHECK
            reserved += for_all_together * (n_whole > 1)
            left -= COMPARING_SHARE * self._budget.limit * (len(self.subjects) - 1)
        elif len(self.subjects) > 1:  # Further rows could no longer be compared.
            return 0
        return left / self._request_cost() - reserved

    def _affordable(self) -> int:
        cost = (USUAL + 2 * CHECK) * sum(subject.effort for subject in self.subjects)
        return max(0, int(self._spare() / cost))

    def _climb(self, ladders: Sequence[Ladder], is_done: Callable[[Ladder], bool]) -> None:
        while ladders := [own for own in ladders if not is_done(own)]:
            _take_turn(ladders)

    def _refine(self) -> None:
        while True:
            ladders = [own for own in self._reached() if not _is_fine_enough(own)]
            ladders.sort(key=lambda own: own.search.requests)
            costs = np.cumsum([1.2 * len(own.next_doses()) for own in ladders])
            if not (ladders := ladders[: costs.searchsorted(self._spare())]):
                return
            _take_turn(ladders)

    def _check(self) -> None:
        self._has_checked = True
        for _ in range(CHECK_ATTEMPTS):
            together = [self.together] if self.together else []
            unchecked = [own for own in (*self._reached(), *together) if not own.is_checked]
            for ladder in unchecked:
                ladder.reopen()
            shown = [*(row.own for row in self.weak_points()), *together]
            ladders = [own for own in unchecked if own.limit.breaks]
            ladders.sort(key=lambda own: own not in shown)
            for _ in range(CHECK_LOOKS):
                sizes = (max(_check_size(own), SHOWN_CHECK * (own in shown)) for own in ladders)
                try:
                    play(
                        (own.check, [own.limit.dose] * n)
                        for own, n in zip(ladders, sizes, strict=True)
                    )
                finally:
                    for ladder in ladders:
                        ladder.judge_check()
                ladders = [own for own in ladders if not own.is_checked]
                shown = []

    def _combine(self) -> None:
        """The whole targets' limits, each in its weaker direction."""
        weaker: dict[tuple[str, str], tuple[Stressor, float]] = {}
        for row in sorted(self.rows, key=lambda row: row.own.limit.dose):
            if row.own.limit.breaks and row.stressor.parent is None:
                own = row.stressor
                weaker.setdefault((own.kind, own.name), (own, row.own.limit.dose))
        if len(weaker) > 1:
            self.together = Ladder(self.subjects[0], Together.of(list(weaker.values())), 0)
            self._climb([self.together], _is_coarse_enough)

    def _refine_together(self) -> None:
        if self.together and self.together.is_checked:
            self._climb([self.together], _is_fine_enough)

    def _compare(self) -> None:
        """On fresh episodes at a dose between the two limits, is the policy's harm greater?"""
        pairs = {row: _fresh_pair(row) for row in self.rows if seems_more_brittle(row)}
        error_rate = COMPARING_ERROR_RATE / max(len(pairs), 1) / len(COMPARING_LOOKS)
        for count in np.diff(COMPARING_LOOKS, prepend=0).tolist():
            pairs = {row: pair for row, pair in pairs.items() if not row.is_more_brittle}
            play(
                (series, [_between(row)] * count) for row, pair in pairs.items() for series in pair
            )
            for row, pair in pairs.items():
                if len(pair[0].sample) == len(pair[1].sample) > 0:
                    ours, theirs = (
                        s.excess(p.sample) for s, p in zip(self.subjects, pair, strict=True)
                    )
                    gains = (Gain.of(a - b) for a, b in zip(ours, theirs, strict=False))
                    row.is_more_brittle = any(own.is_positive(error_rate / 2) for own in gains)


def seems_more_brittle(row: Row) -> bool:
    own, *others = (ladder.limit for ladder in row.ladders)
    return own.breaks and any(other.dose >= OTHER_LIMIT * own.dose for other in others)


def _between(row: Row) -> float:
    own, other = (ladder.limit.dose for ladder in row.ladders)
    rungs = row.stressor.rungs
    return float(rungs[rungs <= math.sqrt(own * min(other, 16 * own))].max())


def _fresh_pair(row: Row) -> list[Series]:
    used = max(ladder.check.requests for ladder in row.ladders)
    return [
        Series(own.check.stream, own.stressor, own.check.offset, Sample(), used)
        for own in row.ladders
    ]


def _ladders(rows: Iterable[Row]) -> list[Ladder]:
    return [ladder for row in rows for ladder in row.ladders]


def _take_turn(ladders: Sequence[Ladder]) -> None:
    try:
        play((own.search, own.next_doses()) for own in ladders)
    finally:
        for ladder in ladders:
            ladder.fit()


def _is_coarse_enough(ladder: Ladder) -> bool:
    has_bounds = ladder.limit.breaks and ladder.limit.held > 0
    quota = (LEAST if has_bounds else MOST) * ladder.subject.effort
    return ladder.is_within(COARSE) or ladder.search.requests >= quota


def _is_fine_enough(ladder: Ladder) -> bool:
    return ladder.is_within(FINE) or ladder.search.requests >= MOST_REFINED


def _check_size(ladder: Ladder) -> int:
    return int(max(CHECK * ladder.subject.effort, CHECK_SHARE * ladder.search.requests))
