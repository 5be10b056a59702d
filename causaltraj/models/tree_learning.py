"""Growing a tree best first, and refitting it by tree alternating optimization (TAO).

TAO (Carreira-Perpinan and Tavallali, 2018) refits one node at a time with all others fixed.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from causaltraj.core.types import Array
from causaltraj.models.splits import (
    Cut,
    Wordiness,
    best_cut,
    loss_saved,
    variance_reduction,
)
from causaltraj.models.tree_leaves import Linear, Targets
from causaltraj.models.trees import (
    Path,
    Split,
    Tree,
    leaf_rows,
    leaves,
    replaced,
    routed,
    rows_above,
    tidied,
)

MAX_ROWS = 3000  # in which one condition is sought
TAO_PASSES = 2
STUMP_PASSES = 3
MAX_MEDIAN_CUTS = 12


@dataclass(frozen=True, eq=False)
class Learner:
    values: Array  # float32 [rows, features]
    weights: Array
    targets: Targets
    summable: Array  # [features] may it enter a sum?
    rng: np.random.Generator
    min_weight: float = 1e-9  # of a leaf's rows
    wordiness: Wordiness = field(default_factory=Wordiness)
    _stumps: dict[bytes, tuple[float, Tree]] = field(default_factory=dict)

    def trees(self, sizes: Iterable[int]) -> Iterator[Tree]:
        """A tree for each number of leaves, in rising order, until more would not help."""
        everything = np.arange(len(self.values))
        tree = self._leaf(everything)
        for size in sizes:
            grown = tree
            while len(leaves(grown)) < size and (found := self.best_stump(grown)) is not None:
                grown = replaced(grown, *found)
            if grown is tree and size > 1:
                return
            for _ in range(TAO_PASSES):
                grown = self._refitted(grown, everything)
            tree = grown
            yield tidied(tree, self.values)

    def losses(self, tree: Tree, rows: Array) -> Array:
        losses = np.empty(len(self.values))
        for leaf, own in leaf_rows(tree, self.values, rows):
            losses[own] = self.targets.losses(leaf, own)
        return losses[rows] * self.weights[rows]

    def _leaf(self, rows: Array) -> Any:
        return self.targets.fit(rows, self.weights[rows])

    def best_stump(self, tree: Tree) -> tuple[Path, Split] | None:
        """The leaf that gains most from a condition, and what would take its place."""
        options = []
        for path, node, rows in routed(tree, self.values):
            if type(node) is not Split and len(rows) > 1 and len(path) < self.wordiness.max_depth:
                if (key := rows.tobytes()) not in self._stumps:
                    self._stumps[key] = self._stump(rows)
                options.append((*self._stumps[key], path))
        gain, stump, path = max(options, key=lambda option: option[0], default=(0, None, ()))
        return (path, stump) if stump and gain > 1e-9 * self.weights.sum() else None

    def _stump(self, rows: Array) -> tuple[float, Tree]:
        """The best split of these rows, and its gain."""
        leaf = self._leaf(rows)
        before = self.losses(leaf, rows).sum()
        sample = self._sample(rows)
        weights = self.weights[sample] * len(rows) / len(sample)
        signals = self.targets.signals(leaf, sample)
        statistics = np.column_stack([weights, weights[:, None] * signals])
        criterion = variance_reduction(self.min_weight)
        cut = best_cut(self.values[sample], statistics, criterion, self.summable, self.wordiness)
        if cut is None or before <= 0:
            return 0.0, leaf
        stump = self._with_leaves(cut, rows)
        if not isinstance(self.targets, Linear):
            return cut.gain * (type(stump) is Split), stump
        # A formula's errors can cancel on both sides of a kink, so medians are tried as well.
        stumps = [stump, *(self._with_leaves(one, sample) for one in self._median_cuts(sample))]
        stump = min(stumps, key=lambda one: self.losses(one, sample).sum())
        for _ in range(STUMP_PASSES):
            stump = self._refitted(stump, rows)
        return (before - self.losses(stump, rows).sum()) * (type(stump) is Split), stump

    def _median_cuts(self, rows: Array) -> Iterator[Cut]:
        for feature in self.rng.permutation(self.values.shape[1])[:MAX_MEDIAN_CUTS].tolist():
            yield Cut(0, ((feature, 1.0),), float(np.median(self.values[rows, feature])))

    def _with_leaves(self, cut: Cut, rows: Array) -> Tree:
        split = Split(cut.terms, cut.threshold, None, None)
        is_above = rows_above(split, self.values, rows)
        if is_above.all() or not is_above.any():
            return self._leaf(rows)
        return split._replace(below=self._leaf(rows[~is_above]), above=self._leaf(rows[is_above]))

    def _refitted(self, tree: Tree, rows: Array) -> Tree:
        """One pass of TAO, from the root down."""
        if not len(rows):
            return tree
        if type(tree) is not Split:
            return self._leaf(rows)
        tree = self._with_best_condition(tree, rows)
        is_above = rows_above(tree, self.values, rows)
        below = self._refitted(tree.below, rows[~is_above])
        return tree._replace(below=below, above=self._refitted(tree.above, rows[is_above]))

    def _with_best_condition(self, split: Split, rows: Array) -> Split:
        """Only the rows on which the two branches differ in loss have a say."""
        savings = np.zeros(len(self.values))
        savings[rows] = self.losses(split.above, rows) - self.losses(split.below, rows)
        deciding = np.flatnonzero(savings)
        if len(deciding) < 2:
            return split
        sample = self._sample(deciding)
        cut = best_cut(
            self.values[sample],
            savings[sample, None],
            loss_saved,
            self.summable,
            self.wordiness,
            split.terms,
        )
        if cut is None:
            return split
        new = split._replace(terms=cut.terms, threshold=cut.threshold)
        reached = leaf_rows(new, self.values, rows)
        if min(self.weights[own].sum() for _, own in reached) < self.min_weight:
            return split

        def gain(one: Split) -> float:
            saved = savings[deciding][~rows_above(one, self.values, deciding)].sum()
            return self.wordiness.gain(Cut(saved - max(savings.sum(), 0), one.terms, one.threshold))

        return max(split, new, key=gain)

    def _sample(self, rows: Array) -> Array:
        return rows if len(rows) <= MAX_ROWS else self.rng.choice(rows, MAX_ROWS, replace=False)


def summable_features(values: Array) -> Array:
    """A flag in a sum would only hide a second condition."""
    is_flag = ((values == values.min(axis=0)) | (values == values.max(axis=0))).all(axis=0)
    return ~is_flag
