"""A small regression tree with round numbers, whose leaves are rules."""

import numpy as np
from threadpoolctl import threadpool_limits

from causaltraj.core.types import Array
from causaltraj.models.splits import Wordiness
from causaltraj.models.tree_learning import Learner, summable_features
from causaltraj.models.tree_leaves import Means
from causaltraj.models.tree_numbers import rounded
from causaltraj.models.trees import Split, Tree, nodes, replaced, routed, tidied

# A rule needs this share of an even part of the steps, or its effect could not be told.
MIN_SHARE_OF_EVEN = 0.35
# Of these tolerances for rounding, the first that loses at most this share of the variance.
TOLERANCES, MAX_ROUNDING_LOSS = (0.15, 0.07, 0.03, 0.01, 0.003, 0.001), 0.025
# Rules are for reading, so they are shallow, and a further term must earn more than in a program.
MIN_DEPTH, MIN_IMPROVEMENT = 4, 1.2
ALIKE = 0.1  # the gap between two neighbours' means, in spreads of the target


def fit_tree(
    values: Array, target: Array | None, count: int, allows_sums: bool = False, max_depth: int = 0
) -> Tree:
    """`target` is [rows, outputs]. With none, the tree explains the features themselves."""
    if count < 2 or not values.size:
        return ()
    values = values.astype(np.float32)
    if target is None:
        spreads = values.std(axis=0)
        target = values / np.where(spreads > 0, spreads, 1)
    learner = Learner(
        values,
        np.ones(len(values)),
        Means(target.astype(float)),
        # A whole number, such as an hour, is read aloud by its values.
        summable_features(values) & (values != values.round()).any(axis=0) & allows_sums,
        np.random.default_rng(0),
        MIN_SHARE_OF_EVEN / count * len(values),
        Wordiness(
            min_improvement=MIN_IMPROVEMENT,
            max_depth=max_depth or max(MIN_DEPTH, (count - 1).bit_length()),
        ),
    )
    with threadpool_limits(1):
        *_, tree = learner.trees(sorted({1, max(2, count // 3), max(2, 2 * count // 3), count}))
    rows = np.arange(len(values))
    variance = float(target.var(axis=0).sum())
    allowed = learner.losses(tree, rows).mean() + MAX_ROUNDING_LOSS * variance
    for tolerance in TOLERANCES:
        rounder = tidied(rounded(tree, values, np.empty(0), tolerance), values)
        if learner.losses(rounder, rows).mean() <= allowed:
            break
    return _merged(rounder, values, target, ALIKE**2 * variance)


def _merged(tree: Tree, values: Array, target: Array, min_squared_gap: float) -> Tree:
    """Two neighbours that say the same become one rule."""
    means = {path: target[rows].mean(axis=0) for path, _, rows in routed(tree, values)}
    for path in reversed(means):
        node = dict(nodes(tree))[path]
        if type(node) is Split and Split not in (type(node.below), type(node.above)):
            gap = means[(*path, True)] - means[(*path, False)]
            if gap @ gap < min_squared_gap:
                tree = replaced(tree, path, tuple(means[path].tolist()))
    return tree
