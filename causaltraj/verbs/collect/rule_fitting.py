"""Summarizing a gate in a few states: a tree's leaves, or bands of its score."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from causaltraj.core.types import Array
from causaltraj.models.rules import ONLY_RULE, Rule, Tree, leaves_of, round_threshold
from causaltraj.rollout.pilots.network_gate import LearnedGate
from causaltraj.states.gate_models import FeatureReader, NetworkGate
from causaltraj.states.rules import DEFAULT_BANDS, DEFAULT_RULES

# A rule needs this share of an even part of the steps, or its effect could not be told.
MIN_SHARE_OF_EVEN = 0.35
MAX_ROWS = 40_000


def fit_rules(learned: LearnedGate, count: int | None) -> dict[str, Any]:
    """The fitted data of `Rules`."""
    gate = learned.model
    reader = learned.reader
    inputs = learned.steps.inputs
    if not isinstance(gate, NetworkGate) or not isinstance(reader, FeatureReader):
        raise TypeError("Rules summarize a gate over features.")
    score = gate.network(inputs)[:, 0].astype(float)
    fitted: dict[str, Any] = {"source": reader.features.source}
    held_out = np.arange(len(score)) >= 0.8 * len(score)
    if reader.features.is_readable or gate.is_flat:
        names = learned.names
        values = inputs[:, : len(learned.names)]
        train = np.flatnonzero(~held_out)[:: len(score) // MAX_ROWS + 1]
        tree = _tree(
            values[train], None if gate.is_flat else score[train], names, count or DEFAULT_RULES
        )
    else:
        names = ["score"]
        values = score[:, None]
        tree = _bands(score, count or DEFAULT_BANDS)
        fitted |= {
            "gate": gate.to_data(),
            "action_space": reader.code.space,
            "repeats": reader.repeats,
        }
    keys = np.empty(len(score), object)
    for key, rule in leaves_of(tree):
        keys[rule.holds_in(values)] = key
    by_key = pd.Series(score).groupby(keys)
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
        max_leaf_nodes=count, min_samples_leaf=MIN_SHARE_OF_EVEN / count, random_state=0
    )
    nodes = model.fit(values / scale, values / scale if score is None else score).tree_

    def subtree(node: int, rows: Array, rule: Rule) -> Tree:
        left = nodes.children_left[node]
        right = nodes.children_right[node]
        if left < 0:
            return rule.text(names)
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
