"""The search for small programs. Imitation proposes, and experiments tune, thin and round.

It may try anything and stop when it likes, since fresh episodes judge what it finds.
"""

from collections.abc import Callable, Sequence

import numpy as np

from causaltraj.logs.designs import StepDesign
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.models.tree_numbers import Coordinates, rounded, weight_count
from causaltraj.models.trees import Tree, leaves, tidied
from causaltraj.rollout.controllers import POLICY_ALONE
from causaltraj.verbs.simplify import thinning
from causaltraj.verbs.simplify.imitation import Dagger
from causaltraj.verbs.simplify.playing import Bench, controller_of, search_scores
from causaltraj.verbs.simplify.tuning import CrossEntropy

SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
# Of the whole budget, what may have been spent when each stage ends.
IMITATED, TUNED, THINNED = 0.17, 0.62, 0.78
# Shares of the budget: the first lessons, one test of a program, and the tuning between two.
FIRST_LESSONS, ONE_CHECK, ONE_TUNING = 0.015, 0.022, 0.035
EXPLORATION_RATE = 0.15
DAGGER_ROUNDS = 5
FIRST_LARGEST = 16
FIRST_EPISODES, MIN_EPISODES_TO_PASS, MAX_EPISODES = 8, 32, 1024
ERRORS_TO_DECIDE = 2.0
RIVALS = 4  # of one size, from all rounds of imitation
# Tuning goes on while it closes this share of the gap to the target, or a little longer near it.
MIN_PROGRESS, NEAR = 0.3, 0.15
SEARCH_FAILURES_ERROR_RATE = 0.15  # stricter than the judge, so that a finalist is not marginal
MAX_REFUSALS = 6
ROUNDING_CHECKS = 1.5  # for which thinning leaves steps
TOLERANCES = (0.2, 0.07, 0.025)  # of rounding
FINEST_TOLERANCE = 0.002


def size_of(tree: Tree) -> int:
    return len(leaves(tree))


def complexity(tree: Tree) -> tuple[int, int, int]:
    """Last come the digits."""
    return size_of(tree), weight_count(tree), len(repr(tree))


class Search:
    def __init__(
        self,
        bench: Bench,
        dagger: Dagger,
        first: EpisodeSeed,
        target: float,
        max_leaves: int,
        allows_sums: bool,
    ) -> None:
        self.passed: list[Tree] = []
        self.tested: dict[Tree, None] = {}
        self.proposed: dict[Tree, float] = {}  # with a rough score, from few episodes
        self._bench = bench
        self._dagger = dagger
        self._budget = bench.rollouts.budget
        self._target = target
        self._sizes = [*(size for size in SIZES if size < max_leaves), max_leaves]
        self._allows_sums = allows_sums
        self._seeds = first.stream(Purpose.TUNING).replayables()
        self._rng = np.random.default_rng(first.seed)

    def run(self) -> None:
        self._imitate()
        self._climb()
        self._descend()
        self._thin(self.best())

    def best(self) -> Tree:
        """The simplest that passed, or else the one that came nearest."""
        if self.passed:
            return min(self.passed, key=complexity)
        return max(self.tested or self.proposed, key=self._cautious_score)

    def finalists(self) -> list[Tree]:
        """The simplest first. The others are there in case fresh episodes do not bear it out."""
        best = self.best()
        if not self.passed:
            return [best]
        by_score = sorted(self.passed, key=self._cautious_score)
        sturdiest = {size_of(tree): tree for tree in by_score}.values()
        larger = [tree for tree in self.best_of_each_size() if size_of(tree) > size_of(best)]
        return sorted(dict.fromkeys([best, *sturdiest, *larger]), key=complexity)

    def best_of_each_size(self) -> list[Tree]:
        by_size = {
            size_of(tree): tree for tree in sorted(self.proposed, key=self.proposed.__getitem__)
        }
        by_size |= {size_of(tree): tree for tree in sorted(self.tested, key=self._cautious_score)}
        return [by_size[size] for size in sorted(by_size)]

    def _cautious_score(self, tree: Tree) -> float:
        showing = self._bench.showing(tree)
        if showing.episodes < 2:
            return self.proposed.get(tree, 0) - 1e6
        return showing.score - showing.error

    def _left(self, stage: float) -> float:
        return stage * self._budget.limit - self._budget.spent

    def _see_dataset(self) -> None:
        rows, self._counts = self._dagger.dataset()
        self.values, self._targets = self._dagger.layout.parts(rows)
        self._half_ranges = thinning.half_ranges_of(self._targets)

    def _rounded(self, tree: Tree, tolerance: float = FINEST_TOLERANCE) -> Tree:
        return tidied(rounded(tree, self.values, self._half_ranges, tolerance), self.values)

    def _imitate(self) -> None:
        """Larger trees are proposed only while no smaller one looks good enough."""
        dagger = self._dagger
        dagger.teach(
            [POLICY_ALONE, StepDesign(EXPLORATION_RATE)], FIRST_LESSONS * self._budget.limit
        )
        largest = FIRST_LARGEST
        for rounds_left in range(DAGGER_ROUNDS, 0, -1):
            self._see_dataset()
            sizes = [size for size in self._sizes if size <= largest]
            trees = list(dict.fromkeys(map(self._rounded, dagger.trees(sizes, self._allows_sums))))
            controllers = [controller_of(tree, self._bench.rollouts) for tree in trees]
            steps = max(self._left(IMITATED) / rounds_left, 1)
            own, *found = dagger.teach([POLICY_ALONE, *controllers], steps)
            for tree, outcomes in zip(trees, found, strict=True):
                gaps = search_scores(outcomes, self._bench.lead) - search_scores(
                    own, self._bench.lead
                )
                self.proposed[tree] = 1 + float(gaps.mean()) if len(gaps) else -np.inf
            good = [size_of(tree) for tree in trees if self.proposed[tree] >= self._target]
            largest = max(FIRST_LARGEST // 2, 2 * min(good, default=largest))
        self._see_dataset()

    def _climb(self) -> None:
        """From the smallest size up, until a program passes."""
        for below, size in zip([0, *self._sizes], self._sizes, strict=False):
            rivals = [tree for tree in self.proposed if below < size_of(tree) <= size]
            rivals = sorted(rivals, key=self.proposed.__getitem__, reverse=True)[:RIVALS]
            if not rivals:
                continue
            self._bench.play(rivals, 2 * FIRST_EPISODES, ONE_CHECK * self._budget.limit)
            start = max(rivals, key=self._cautious_score)
            if self._passes(start) or self._tune(start) or self._left(THINNED) <= 0:
                return

    def _descend(self) -> None:
        """The steps that are left for tuning go to the best of the smaller programs."""
        while self._left(TUNED) > 0:
            best = self._without_lines(self.best()) if self.passed else self.best()
            smaller = [tree for tree in self.tested if size_of(tree) < size_of(best)]
            starts = smaller if self.passed else [best]
            if not starts or not self._tune(max(starts, key=self._cautious_score), is_last=True):
                return

    def _tune(self, start: Tree, is_last: bool = False) -> bool:
        """For as long as the gap to the target closes quickly enough. Has a program passed?"""
        coordinates = Coordinates(start, self.values, self._half_ranges)
        if not coordinates.size:
            return False
        bench = self._bench
        tuner = CrossEntropy(coordinates, bench.rollouts, self._seeds, self._rng, bench.lead)
        best = bench.showing(start).score
        patience = 3 if is_last else 2 if self._target - best < NEAR else 1
        while patience and self._left(TUNED) > 0:
            tree = self._rounded(tuner.tuned(ONE_TUNING * self._budget.limit))
            if self._passes(tree):
                return True
            score = bench.showing(tree).score
            patience -= self._target - score > (1 - MIN_PROGRESS) * max(self._target - best, 0)
            best = max(best, score)
        return False

    def _passes(self, tree: Tree) -> bool:
        """The episodes double until the answer is clear, or a test's steps are spent."""
        bench = self._bench
        self.tested[tree] = None
        steps = ONE_CHECK * self._budget.limit
        count = FIRST_EPISODES
        showing = bench.showing(tree, 0)
        while (spare := min(steps - showing.program.steps.sum(), self._left(THINNED))) > 0:
            bench.play([tree], count, spare)
            showing = bench.showing(tree, count)
            if showing.recovered + ERRORS_TO_DECIDE * showing.error < self._target:
                return False
            is_clear = count >= MIN_EPISODES_TO_PASS and showing.keeps(self._target, 3)
            if is_clear or showing.episodes < count or count >= MAX_EPISODES:
                break
            count *= 2
        showing = bench.showing(tree)
        is_kept = showing.keeps(self._target) and not showing.fails_more(SEARCH_FAILURES_ERROR_RATE)
        if is_kept and tree not in self.passed:
            self.passed.append(tree)
        return tree in self.passed

    def _is_as_good(self, tree: Tree, original: Tree) -> bool:
        """Only a line is worth some return. Where nothing passes, not even that is."""
        bench = self._bench
        if original not in self.passed:
            self.tested[tree] = None
            bench.play([tree], bench.showing(original).episodes, max(self._left(THINNED), 0))
            return self._cautious_score(tree) >= self._cautious_score(original)
        if not self._passes(tree):
            return False
        own = bench.showing(tree)
        is_free = own.score >= bench.showing(original, own.episodes).score - own.error
        if size_of(tree) < size_of(original) or is_free or own.keeps(self._target, 3):
            return True
        self.passed.remove(tree)
        return False

    def _thin(self, tree: Tree) -> None:
        tree = self._without_lines(tree)
        tree = self._with_sparser_formulas(tree)
        tree = self._dropped(tree, thinning.without_a_condition_term, ROUNDING_CHECKS * ONE_CHECK)
        for tolerance in TOLERANCES:
            option = self._rounded(tree, tolerance)
            if option == tree or self._is_as_good(option, tree):
                return

    def _without_lines(self, tree: Tree) -> Tree:
        return self._dropped(tree, thinning.without_a_line, 2 * ROUNDING_CHECKS * ONE_CHECK)

    def _dropped(self, tree: Tree, simpler: Callable[..., Sequence[Tree]], reserved: float) -> Tree:
        """Take the first simpler version that is as good, again and again."""
        while True:
            options = simpler(tree, self.values, self._counts, self._targets)
            for option in map(self._rounded, options[: max(MAX_REFUSALS, size_of(tree))]):
                if self._left(THINNED - reserved) <= 0:
                    return tree
                is_refused = option in self.tested and option not in self.passed
                if not is_refused and self._is_as_good(option, tree):
                    tree = option
                    break
            else:
                return tree

    def _with_sparser_formulas(self, tree: Tree) -> Tree:
        """Bisect the number of terms to drop."""
        options = [tree, *thinning.sparser_formulas(tree, self.values, self._targets)]
        good = 0
        bad = len(options)
        while bad - good > 1 and self._left(THINNED - ROUNDING_CHECKS * ONE_CHECK) > 0:
            middle = (good + bad) // 2
            if self._is_as_good(option := self._rounded(options[middle]), tree):
                tree = option
                good = middle
            else:
                bad = middle
        return tree
