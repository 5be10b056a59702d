"""A small regression tree with round thresholds, whose leaves are rules."""

from collections.abc import Callable

import numpy as np

from causaltraj.core.types import Array
from causaltraj.models.rules import ONLY_RULE, Rule, Tree, round_threshold

# A rule needs this share of an even part of the steps, or its effect could not be told.
MIN_SHARE_OF_EVEN = 0.35


def fit_tree(values: Array, score: Array | None, words: Callable[[Rule], str], count: int) -> Tree:
    """With no score to explain, the tree explains the features themselves."""
    from sklearn.tree import DecisionTreeRegressor

    if count < 2 or not values.size:
        return ONLY_RULE
    spread = values.std(axis=0)
    # The tree takes values within 1e-7 for equal, whatever their scale.
    scale = np.where(spread > 0, spread, 1)
    model = DecisionTreeRegressor(
        max_leaf_nodes=count, min_samples_leaf=MIN_SHARE_OF_EVEN / count, random_state=0
    )
    nodes = model.fit(values / scale, values / scale if score is None else score).tree_

    def subtree(node: int, rows: Array, rule: Rule) -> Tree:
        left = nodes.children_left[node]
        right = nodes.children_right[node]
        if left < 0:
            return words(rule)
        feature = int(nodes.feature[node])
        own = values[rows, feature].astype(float)
        threshold = round_threshold(own, float(nodes.threshold[node] * scale[feature]))
        is_above = own > threshold
        if is_above.all() or not is_above.any():  # Rounding has left one side empty.
            return subtree(right if is_above.all() else left, rows, rule)
        below, above = rule.split(feature, threshold)
        branches = subtree(left, rows[~is_above], below), subtree(right, rows[is_above], above)
        return [feature, threshold, *branches]

    return subtree(0, np.arange(len(values)), Rule())
