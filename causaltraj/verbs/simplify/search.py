"""The search for small programs. Imitation proposes, and experiments tune, thin and round.

It may try anything and stop when it likes, since fresh episodes judge what it finds.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np

from causaltraj.core.moments import Controller
from causaltraj.core.types import Array
from causaltraj.logs.designs import StepDesign
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.models.tree_numbers import Coordinates, rounded, weight_count
from causaltraj.models.trees import Tree, leaves, tidied
from causaltraj.rollout.controllers import POLICY_ALONE
from causaltraj.stats.sequential import looks
from causaltraj.trials.evolution import EvolutionStrategy, settled
from causaltraj.trials.paired import race
from causaltraj.trials.result import TrialResult
from causaltraj.verbs.simplify import thinning
from causaltraj.verbs.simplify.imitation import Dagger
from causaltraj.verbs.simplify.playing import WARY_ERROR_RATE, ProgramTrial, controller_of

SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
# Of the whole budget, what may have been spent when each stage ends.
IMITATED, TUNED, THINNED = 0.13, 0.6, 0.78
# Shares of the budget: the first labels, one test of a program, and the tuning between two.
FIRST_LABELS, ONE_CHECK, ONE_TUNING = 0.012, 0.02, 0.04
EXPLORATION_RATE = 0.15
DAGGER_ROUNDS = 5
FIRST_LARGEST = 8
FIRST_EPISODES, MIN_EPISODES_TO_PASS, MAX_EPISODES = 8, 32, 1024
ERRORS_TO_REJECT = 1.0
RACING_EPISODES = 128
RIVALS = 3  # of one size, from all rounds of imitation
# Tuning goes on while it closes this share of the gap to the target, or a little longer near it.
MIN_PROGRESS, NEAR = 0.3, 0.15
COARSE_SIGMA, FINE_SIGMA = 0.3, 0.15
LEARNING_RATE = 2.0
MAX_REFUSALS = 6
ROUNDING_CHECKS = 2.5  # for which thinning leaves steps
TOLERANCES = (0.15, 0.05)  # of rounding
FINEST_TOLERANCE = 0.01


def size_of(tree: Tree) -> int:
    return len(leaves(tree))


def complexity(tree: Tree) -> tuple[int, int, int]:
    """Last come the digits."""
    return size_of(tree), weight_count(tree), len(repr(tree))


class Search:
    def __init__(
        self,
        trial: ProgramTrial,
        dagger: Dagger,
        first: EpisodeSeed,
        target: float,
        max_leaves: int,
        allows_sums: bool,
    ) -> None:
        self.passed: list[Tree] = []
        self.tested: dict[Tree, None] = {}
        self.proposed: dict[Tree, float] = {}  # with a rough score, from few episodes
        self._trial = trial
        self._dagger = dagger
        self._budget = trial.rollouts.budget
        self._target = target
        self._sizes = [*(size for size in SIZES if size < max_leaves), max_leaves]
        self._variants = [True, False] if allows_sums else [False]
        self._largest = FIRST_LARGEST
        self._seeds = first.stream(Purpose.TUNING).replayables()
        self._rng = np.random.default_rng(first.seed)

    def run(self) -> None:
        self._dagger.teach([POLICY_ALONE, StepDesign(EXPLORATION_RATE)], self._steps(FIRST_LABELS))
        self._imitate()
        self._climb()
        while not self.passed and self._left(TUNED - IMITATED) > 0:
            known = len(self.proposed)
            spent = self._budget.spent
            self._imitate()  # There was little to tune, so more labels are the best use of steps.
            if len(self.proposed) == known or self._budget.spent == spent:
                break
            self._climb()
        if not self.passed:
            self._settle_for_failures()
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
        """One for each rung of the ladder of sizes."""
        trees = sorted({**self.proposed, **self.tested}, key=self._cautious_score)
        by_rung = {bisect_left(self._sizes, size_of(tree)): tree for tree in trees}
        return [by_rung[rung] for rung in sorted(by_rung)]

    def _cautious_score(self, tree: Tree) -> float:
        kept = self._trial.recovered(tree)
        if kept.episodes < 2:
            return self.proposed.get(tree, 0) - 1e6
        return kept.score - kept.error

    def _left(self, stage: float) -> float:
        return stage * self._budget.limit - self._budget.spent

    def _steps(self, share: float) -> float:
        return share * self._budget.limit

    def _see_dataset(self) -> None:
        rows, self._counts = self._dagger.dataset()
        self.values, self._targets = self._dagger.layout.parts(rows)
        self._half_ranges = thinning.half_ranges_of(self._targets)

    def _rounded(self, tree: Tree, tolerance: float = FINEST_TOLERANCE) -> Tree:
        return tidied(rounded(tree, self.values, self._half_ranges, tolerance), self.values)

    def _imitate(self) -> None:
        """Larger trees are proposed only while no smaller one looks good enough."""
        stop = max(self._steps(IMITATED), self._budget.spent + self._steps(IMITATED) / 2)
        for rounds_left in range(DAGGER_ROUNDS, 0, -1):
            self._see_dataset()
            sizes = [size for size in self._sizes if size <= self._largest]
            ladders = {
                has_sums: list(map(self._rounded, self._dagger.trees(sizes, has_sums)))
                for has_sums in self._variants
            }
            trees = list(dict.fromkeys(tree for ladder in ladders.values() for tree in ladder))
            self._try_out(trees, max((stop - self._budget.spent) / rounds_left, 1))
            good = [size_of(tree) for tree in trees if self.proposed[tree] >= self._target]
            self._largest = max(FIRST_LARGEST, 2 * min(good, default=self._largest))
            # Sums can lose to plain thresholds, so each kind stays until it is well behind.
            scores = {
                kind: max(map(self.proposed.__getitem__, own)) for kind, own in ladders.items()
            }
            if rounds_left < DAGGER_ROUNDS:
                self._variants = [
                    k for k, own in scores.items() if own >= max(scores.values()) - NEAR
                ]
        self._see_dataset()

    def _try_out(self, trees: Sequence[Tree], steps: float) -> None:
        """The policy labels these episodes too."""
        controllers = [controller_of(tree, self._trial.rollouts) for tree in trees]
        found = self._dagger.teach([POLICY_ALONE, *controllers], steps)
        own, *scores = map(self._trial.scores, found)
        for tree, score in zip(trees, scores, strict=True):
            self.proposed[tree] = 1 + float((score - own).mean()) if len(own) else -np.inf

    def _climb(self) -> None:
        """From the smallest size up, until a program passes."""
        for below, size in zip([0, *self._sizes], self._sizes, strict=False):
            rivals = [tree for tree in self.proposed if below < size_of(tree) <= size]
            rivals = sorted(rivals, key=self.proposed.__getitem__, reverse=True)[:RIVALS]
            if not rivals:
                continue
            rivals += self._grown_from_tuned(size, self.proposed[rivals[0]])
            is_near = self.proposed[rivals[0]] > self._target - 2 * NEAR
            count = RACING_EPISODES if is_near else FIRST_EPISODES
            self._trial.play_trees(rivals, count, self._steps(ONE_CHECK) / 2)
            count = min(self._trial.recovered(tree).episodes for tree in rivals)
            start = max(rivals, key=lambda tree: self._trial.recovered(tree, count).score)
            if self._passes(start) or self._tune(start) or self._left(THINNED) <= 0:
                return

    def _settle_for_failures(self) -> None:
        """If even the best program fails more than the policy, a smaller one may fail as often."""
        best = self.best()
        self._trial.play_trees([best], MAX_EPISODES, self._steps(ONE_CHECK))
        kept = self._trial.recovered(best)
        if kept.share >= self._target and kept.fails_more(WARY_ERROR_RATE):
            self._trial.tolerated_failures = kept.added_failures
            self._climb()

    def _grown_from_tuned(self, size: int, rival_score: float) -> list[Tree]:
        """A smaller program that tuning has taken past its rivals gets one more line."""
        smaller = [t for t in self.tested if size_of(t) < size and t not in self.proposed]
        best = max(smaller, key=self._cautious_score, default=None)
        if best is None or self._cautious_score(best) < rival_score - NEAR / 2:
            return []
        self._dagger.teach(
            [controller_of(best, self._trial.rollouts)], self._steps(FIRST_LABELS) / 2
        )
        self._see_dataset()
        grown = self._dagger.grown(best, self._variants[0])
        return [rounded(tree, self.values, self._half_ranges, FINEST_TOLERANCE) for tree in grown]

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
        trial = self._trial
        best = trial.recovered(start).score
        sigma = FINE_SIGMA if self._target - best < NEAR / 2 else COARSE_SIGMA

        def controller_at(point: Array) -> Controller:
            return controller_of(coordinates.tree_at(sigma * point), trial.rollouts)

        strategy = EvolutionStrategy(
            trial.rollouts, self._seeds, self._rng, controller_at, trial.scores
        )
        path = [np.zeros(coordinates.size)]
        generations = 0
        larger = [tree for tree in self.proposed if size_of(tree) == size_of(start) + 1]
        next_best = max(map(self.proposed.__getitem__, larger), default=best)
        patience = 3 if is_last else 2 if self._target - best < 2 * NEAR else 1
        while patience and self._left(TUNED) > 0:
            steps = self._steps(ONE_TUNING) / (1 if self._target - best < 2 * NEAR else 2)
            if len(path := strategy.path(path[-1], steps, LEARNING_RATE)) == 1:
                return False
            generations += len(path) - 1
            tree = self._rounded(coordinates.tree_at(sigma * settled(path)))
            if self._passes(tree):
                return True
            score = trial.recovered(tree).score
            is_slow = self._target - score > (1 - MIN_PROGRESS) * max(self._target - best, 0)
            best = max(best, score)
            # Many numbers take many generations, which are well spent if no next size is ahead.
            is_young = generations < coordinates.size and best >= next_best - NEAR
            patience -= is_slow and not is_young
        return False

    def _passes(self, tree: Tree) -> bool:
        """The episodes double until the answer is clear, or a test's steps are spent."""
        trial = self._trial
        self.tested[tree] = None
        is_refuted = False

        def in_doubt(results: dict[Tree, TrialResult], is_last: bool) -> list[Tree]:
            nonlocal is_refuted
            kept = trial.recovered(tree, len(results[tree]))
            is_short = kept.share + ERRORS_TO_REJECT * kept.error < self._target
            is_refuted = is_short or kept.fails_more()
            is_clear = kept.episodes >= MIN_EPISODES_TO_PASS and kept.keeps(self._target, 3)
            return [] if is_refuted or is_clear else [tree]

        steps = self._steps(ONE_CHECK) - trial.outcomes(tree).steps.sum()
        if (spare := min(steps, self._left(THINNED))) > 0:
            race(trial, POLICY_ALONE, [tree], looks(MAX_EPISODES, FIRST_EPISODES), in_doubt, spare)
        if is_refuted:
            return False
        if trial.recovered(tree).keeps(self._target) and tree not in self.passed:
            self.passed.append(tree)
        return tree in self.passed

    def _is_as_good(self, tree: Tree, original: Tree) -> bool:
        """Only a line is worth some return. Where nothing passes, not even that is."""
        trial = self._trial
        if original not in self.passed:
            if self._passes(tree):
                return True
            trial.play_trees(
                [tree], trial.recovered(original).episodes, max(self._left(THINNED), 0)
            )
            return self._cautious_score(tree) >= self._cautious_score(original)
        if not self._passes(tree):
            return False
        own = trial.recovered(tree)
        before = trial.recovered(original, own.episodes)
        is_free = own.score >= before.score - own.error or own.keeps(self._target, 3)
        is_free &= own.added_failures <= before.added_failures
        if size_of(tree) < size_of(original) or is_free:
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
