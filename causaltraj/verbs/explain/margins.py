"""Safety margins: how many default actions in a row, from a step on, lose less than a tolerance."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from causaltraj.stats.paired import Gain, cautious_half_width
from causaltraj.verbs.explain.forks import Forker, ForkPlan, ForkResult
from causaltraj.verbs.explain.step_effects import StepEffect, coarse_to_fine

MAX_MARGIN = 16
FIRST_RUNS, MIN_RUNS_TO_PASS, MAX_RUNS = 8, 32, 512
TESTS_PER_MARGIN = 4
ONE_SIDED_LEVEL = 0.9
STEPS_PER_BATCH = 4
Known = dict[Hashable, ForkResult]


class Branch(NamedTuple):
    """All runs of random actions that lead to one situation."""

    prefix: tuple[int, ...]  # one of them
    prefix_value: float
    chance: float
    mask: Any
    situation: Hashable = None


class Margins:
    """From coarse to fine, while the budget lasts. `stake` is what a collapse would cost."""

    def __init__(self, forker: Forker, tolerance: float, stake: float) -> None:
        self.found: dict[int, int] = {}
        self.runs = 0  # the most behind one test; 0 if the margins are exact
        self._forker = forker
        self._tolerance = tolerance
        self._stake = stake
        self._values: dict[tuple[int, int], list[float]] = {}  # by step and count

    def measure(self, effects: Mapping[int, StepEffect], end: int, is_enumerable: bool) -> None:
        """Of the steps before `end`."""
        forker = self._forker
        self.found = {t: 0 for t in effects if t < end and effects[t].effect >= self._tolerance}
        order = dict.fromkeys([end - 1, *coarse_to_fine(end)] if end else [])
        steps = [step for step in order if step not in self.found]
        if is_enumerable:
            return self._enumerate(steps)
        forks = (forker.budget - forker.spent) / forker.fork_cost
        self.runs = int(
            np.clip(forks / TESTS_PER_MARGIN / max(len(steps), 1) * 2, MIN_RUNS_TO_PASS, MAX_RUNS)
        )
        size = int(np.clip(forks // (4 * TESTS_PER_MARGIN * self.runs), 1, STEPS_PER_BATCH))
        for start in range(0, len(steps), size):
            if not self._bisect(steps[start : start + size]):
                break
        return None

    def _enumerate(self, steps: Sequence[int]) -> None:
        forker = self._forker
        known: Known = {}
        for step in steps:
            own = forker.trajectory.own_result(step).value
            floor = own - self._tolerance * (1 - 1e-9)  # A tie must not hang on rounding.
            if (margin := _enumerated(forker, step, floor, known)) is None:
                break
            self.found[step] = margin

    def _bisect(self, steps: Sequence[int]) -> bool:
        """This takes it that more default actions never lose less. False if the budget ended."""
        spans = dict.fromkeys(steps, (0, MAX_MARGIN + 1))  # the most to pass, the least to fail
        while spans:
            # Safe steps are common, and the longest run settles those at once.
            counts = {
                step: MAX_MARGIN if failed > MAX_MARGIN else (passed + failed) // 2
                for step, (passed, failed) in spans.items()
            }
            if (verdicts := self._test(counts)) is None:
                return False
            for step, is_safe in verdicts.items():
                passed, failed = spans.pop(step)
                passed, failed = (counts[step], failed) if is_safe else (passed, counts[step])
                if failed - passed > 1:
                    spans[step] = passed, failed
                else:
                    self.found[step] = passed
        return True

    def _test(self, counts: Mapping[int, int]) -> dict[int, bool] | None:
        """A count is safe only if an upper bound on its paired loss is under the tolerance."""
        verdicts: dict[int, bool] = {}
        runs = FIRST_RUNS
        while open_ := {step: count for step, count in counts.items() if step not in verdicts}:
            if not self._play([(s, n) for s, count in open_.items() for n in (0, count)], runs):
                return None
            for step, count in open_.items():
                losses = np.subtract(self._values[step, 0][:runs], self._values[step, count][:runs])
                width = cautious_half_width(losses, self._stake, 2 * ONE_SIDED_LEVEL - 1)
                # Before the last look, a verdict must be twice as clear.
                is_last = runs >= self.runs
                is_safe = losses.mean() + width * (1 if is_last else 2) < self._tolerance
                is_unsafe = losses.mean() - 2 * Gain.by_student(losses).std_error > self._tolerance
                if is_last or is_safe or is_unsafe:
                    verdicts[step] = bool(is_safe)
            runs = min(2 * runs, self.runs)
        return verdicts

    def _play(self, wanted: Sequence[tuple[int, int]], runs: int) -> bool:
        forker = self._forker
        groups = {}
        for step, count in wanted:
            values = self._values.setdefault((step, count), [])
            if not count and forker.is_deterministic:
                values[:] = [forker.trajectory.own_result(step).value] * runs
            elif len(values) < runs:
                groups[step, count] = [self._plan(step, count, r) for r in range(len(values), runs)]
        found = forker.play(list(groups.values()), forker.budget) if groups else []
        for key, results in zip(groups, found, strict=False):
            self._values[key] += (result.value for result in results)
        return len(found) == len(groups)

    def _plan(self, step: int, count: int, replicate: int) -> ForkPlan:
        has_nudge = not count and self._forker.default.space.is_continuous
        return ForkPlan(step, (), count, replicate, has_nudge=has_nudge)


def _enumerated(forker: Forker, step: int, floor: float, known: Known) -> int | None:
    """Over every run of random actions, merging those that meet. None if the budget ends first."""
    frontier = [Branch((), 0.0, 1.0, forker.trajectory.masks[step])]
    gathered = 0.0
    for count in range(1, MAX_MARGIN + 1):
        moves = [
            (branch._replace(chance=branch.chance / len(legal)), action)
            for branch in frontier
            for legal in [forker.default.legal(branch.mask)]
            for action in legal
        ]
        if (peeked := _onward(forker, step, moves, known)) is None:
            return None
        reached: dict[Hashable, Branch] = {}
        for (branch, action), (value, place, mask, *_) in zip(moves, peeked, strict=True):
            gathered += branch.chance * value
            if place is not None:
                new = Branch((*branch.prefix, action), branch.prefix_value + value, 0, mask, place)
                old = reached.get(place, new)
                reached[place] = old._replace(chance=old.chance + branch.chance)
        frontier = list(reached.values())
        if (ends := _onward(forker, step, [(b, None) for b in frontier], known)) is None:
            return None
        rest = sum(b.chance * result.value for b, result in zip(frontier, ends, strict=True))
        if gathered + rest <= floor:
            return count - 1
    return MAX_MARGIN


def _onward(
    forker: Forker, step: int, moves: Sequence[tuple[Branch, Any]], known: Known
) -> list[ForkResult] | None:
    """What each action adds to its branch. With None for an action, the policy plays to the end.

    Neighbouring steps reach the same situations at the same times, and share them in `known`.
    """
    origin = None if forker.trajectory.discount == 1 else step
    keys = [(origin, step + len(b.prefix), b.situation, action) for b, action in moves]
    new = {key: move for key, move in zip(keys, moves, strict=True) if key not in known}
    forks = [
        ForkPlan(step, b.prefix)
        if action is None
        else ForkPlan(step, (*b.prefix, action), peeks=True)
        for b, action in new.values()
    ]
    if forks and not (found := forker.play([forks], forker.budget)):
        return None
    for place, (key, (branch, _)) in enumerate(new.items()):
        known[key] = found[0][place]._replace(value=found[0][place].value - branch.prefix_value)
    return [known[key] for key in keys]
