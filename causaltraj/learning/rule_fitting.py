"""Summarizing a gate in a few states: a tree's leaves, or bands of its score."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from causaltraj.core.types import Array
from causaltraj.learning.gate import LearnedGate
from causaltraj.states.gate_models import FeatureReader, NetworkGate
from causaltraj.states.rules import DEFAULT_BANDS, DEFAULT_RULES, ONLY_RULE, rule_text

# A rule needs this share of an even part of the steps, or its effect could not be told.
LEAST_SHARE_OF_EVEN = 0.35
MOST_ROWS = 40_000


def fit_rules(learned: LearnedGate, count: int | None) -> dict[str, Any]:
    """The fitted data of `Rules`."""
    gate, reader, inputs = learned.model, learned.reader, learned.steps.inputs
    if not isinstance(gate, NetworkGate) or not isinstance(reader, FeatureReader):
        raise TypeError("Rules summarize a gate over features.")
    score = gate.network(inputs)[:, 0].astype(float)
    fitted: dict[str, Any] = {"source": reader.features.source}
    held_out = np.arange(len(score)) >= 0.8 * len(score)
    if reader.features.is_readable or gate.is_flat:
        names, values = learned.names, inputs[:, : len(learned.names)]
        train = np.flatnonzero(~held_out)[:: len(score) // MOST_ROWS + 1]
        tree = _tree(
            values[train], None if gate.is_flat else score[train], names, count or DEFAULT_RULES
        )
    else:
        names, values, tree = ["score"], score[:, None], _bands(score, count or DEFAULT_BANDS)
        fitted |= {
            "gate": gate.to_data(),
            "action_space": reader.code.space,
            "repeats": reader.repeats,
        }
    by_key = pd.Series(score).groupby(_keys(tree, values.astype(float)))
    explained = None
    if not gate.is_flat and held_out.any() and (variance := score[held_out].var()):
        errors = (score - by_key.transform("mean"))[held_out]
        explained = round(max(0.0, 1 - float(np.mean(errors**2) / variance)), 3)
    means = by_key.mean().round(2).sort_values(ascending=False).to_dict()
    return fitted | {"tree": tree, "names": names, "explained": explained, "mean_scores": means}


def _tree(values: Array, score: Array | None, names: Sequence[str], count: int) -> Any:
    """With no score to explain, the tree explains the features themselves."""
    from sklearn.tree import DecisionTreeRegressor

    if count < 2 or not values.size:
        return ONLY_RULE
    spread = values.std(axis=0)
    # The tree takes values within 1e-7 for equal, whatever their scale.
    scale = np.where(spread > 0, spread, 1)
    model = DecisionTreeRegressor(
        max_leaf_nodes=count, min_samples_leaf=LEAST_SHARE_OF_EVEN / count, random_state=0
    )
    nodes = model.fit(values / scale, values / scale if score is None else score).tree_

    def subtree(node: int, rows: Array, bounds: Mapping[str, tuple[float, float]]) -> Any:
        if nodes.children_left[node] < 0:
            return rule_text(bounds)
        feature = int(nodes.feature[node])
        own, name = values[rows, feature].astype(float), names[feature]
        threshold = round_threshold(own, float(nodes.threshold[node] * scale[feature]))
        is_above, (low, high) = own > threshold, bounds.get(name, (-math.inf, math.inf))
        children = nodes.children_left[node], nodes.children_right[node]
        if is_above.all() or not is_above.any():  # Rounding above has left one side empty.
            return subtree(children[int(is_above.all())], rows, bounds)
        below = subtree(children[0], rows[~is_above], {**bounds, name: (low, threshold)})
        above = subtree(children[1], rows[is_above], {**bounds, name: (threshold, high)})
        return [feature, threshold, below, above]

    return subtree(0, np.arange(len(values)), {})


def round_threshold(values: Array, threshold: float) -> float:
    """The roundest number that moves few of the values to the other side."""
    is_above = values > threshold
    most_moved, coarsest = (
        0.08 * min(is_above.sum(), (~is_above).sum()),
        -math.floor(math.log10(np.abs(values).max() or 1)) - 1,
    )
    rounded = (round(threshold, digits) for digits in range(coarsest, coarsest + 16))
    if set(np.unique(values)) <= {0, 1}:
        return 0.5
    return next((r for r in rounded if ((values > r) != is_above).sum() <= most_moved), threshold)


def _bands(score: Array, count: int) -> Any:
    """Equally filled, and named by their place among the pilot's steps."""
    cuts = np.unique(np.quantile(score, np.arange(1, count) / count))
    cuts = cuts[cuts < score.max()]
    shares = [0, *((score <= cut).mean() for cut in cuts), 1]
    keys = [
        f"gate score band {n} of {len(cuts) + 1} (percentile {100 * low:.0f} to {100 * high:.0f})"
        for n, (low, high) in enumerate(pairwise(shares), 1)
    ]
    tree: Any = keys[0]
    for cut, key in zip(cuts.tolist(), keys[1:], strict=True):
        tree = [0, cut, tree, key]
    return tree


def _keys(tree: Any, values: Array) -> Array:
    if isinstance(tree, str):
        return np.full(len(values), tree, object)
    feature, threshold, below, above = tree
    return np.where(values[:, feature] > threshold, _keys(above, values), _keys(below, values))
