"""Summarizing a gate in a few states: a tree's leaves, or bands of its score."""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from causaltraj.core.types import Array
from causaltraj.models.regression_tree import fit_tree
from causaltraj.models.rules import Rule, leaves_of
from causaltraj.rollout.pilots.network_gate import LearnedGate
from causaltraj.states.gate_models import FeatureReader, NetworkGate
from causaltraj.states.rules import DEFAULT_BANDS, DEFAULT_RULES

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
        target = None if gate.is_flat else score[train]
        tree = fit_tree(
            values[train], target, partial(Rule.text, names=names), count or DEFAULT_RULES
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
