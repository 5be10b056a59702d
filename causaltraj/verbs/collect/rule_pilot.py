"""The pilot that learns a gate, and summarizes it in the rules that become a log's states."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from causaltraj.core.types import Array
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.models.advantages import Batch
from causaltraj.models.regression_tree import fit_tree
from causaltraj.models.trees import Split, Tree, leaf_rows, tree_to_data
from causaltraj.rollout.controllers import POLICY_ALONE
from causaltraj.rollout.pilots.network_gate import (
    MAX_SCORE,
    LearnedGate,
    References,
    feature_reader,
    learn_network_gate,
)
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import System
from causaltraj.states.gate_models import FeatureReader, GateModel, NetworkGate
from causaltraj.states.gists import gists_of
from causaltraj.states.need_maps import need_map
from causaltraj.states.rules import DEFAULT_BANDS, DEFAULT_RULES, Rules

MAX_ROWS = 40_000
HELD_OUT_SHARE = 0.2
PLAIN_RULES, NEARLY_AS_MUCH = 4, 0.95
GATE_SHARE = 0.7  # of the steps that the log will take, which leaves room for the other pilots
MIN_GATE_STEPS = 3
MAX_GATE_STEPS = 250_000
MAX_IMAGE_GATE_STEPS = 60_000
OWN_PLAY_SHARE = 0.04  # of the gate's steps


def learn_rules(
    rollouts: Rollouts,
    rules: Rules,
    references: References,
    log_episodes: int,
    seed: int,
    progress: bool,
) -> tuple[Rules, GateModel]:
    is_readable = rollouts.system.default_features.is_readable
    length = (references.policy_length + references.default_length) / 2
    max_steps = MAX_GATE_STEPS if is_readable else MAX_IMAGE_GATE_STEPS
    gate_steps = int(np.clip(GATE_SHARE * log_episodes * length, MIN_GATE_STEPS, max_steps))
    learning = rollouts.within(gate_steps)
    with learning.budget.shown("Learning the gate", progress):
        learned = learn_network_gate(learning, seed, references)

    own_play = None
    reader = feature_reader(rollouts.system)
    own_steps = int(OWN_PLAY_SHARE * gate_steps)
    # Less than an episode would give its first steps the weight of all.
    if reader.features.is_readable and own_steps >= references.policy_length:
        stream = EpisodeSeed(seed, Purpose.LEARNING, 0)
        reading = rollouts.reading(reader)
        own_play = reading.play_steps(POLICY_ALONE, stream, own_steps, references.policy_length)

    count = rules.argument if ":" in rules.name else None
    fitted = fit_rules(learned, own_play, count, rollouts.system)
    return rules.with_data({"rules": fitted}), learned.model


def fit_rules(
    learned: LearnedGate, own_play: Batch | None, count: int | None, system: System
) -> dict[str, Any]:
    """The fitted data of `Rules`.

    The gate learned where random actions lead, but a pruned policy mostly goes where the policy
    goes. So the steps of `own_play`, by the policy alone, count as much as the gate's.
    """
    gate = learned.model
    reader = learned.reader
    if not isinstance(gate, NetworkGate) or not isinstance(reader, FeatureReader):
        raise TypeError("Rules summarize a gate over features.")
    batches = [learned.steps] if own_play is None else [learned.steps, own_play]
    steps = Batch.joined(batches)
    train, held_out = _balanced_split([len(batch.last) for batch in batches])
    balanced = np.r_[train, held_out]
    score = gate.network(steps.inputs)[:, 0].astype(float)
    need = special.expit(score - _otsu_threshold(score[balanced]))
    fitted: dict[str, Any] = {"source": reader.features.source}
    if reader.features.is_readable or gate.is_flat:
        names = learned.names
        values = steps.inputs[:, : len(names)]
        target = None if gate.is_flat else score[train, None].clip(-MAX_SCORE, MAX_SCORE)
        tree = fit_tree(values[train], target, count or DEFAULT_RULES, allows_sums=not gate.is_flat)
        if target is not None and count is None:
            tree = _plainest(tree, values[train], target)
        vocabulary = system.vocabulary(reader.features, names, values)
        tree = vocabulary.without_units().named_leaves(tree)
        fitted["vocabulary"] = vocabulary.to_data()
        fitted["gists"] = gists_of(tree, values[balanced], vocabulary)
    else:
        names = ["score"]
        values = score[:, None].astype(np.float32)
        tree = _bands(values[:, 0], count or DEFAULT_BANDS)
        fitted |= {
            "gate": gate.to_data(),
            "action_space": reader.code.space,
            "repeats": reader.repeats,
        }
    keys = np.empty(len(score), object)
    for key, rows in leaf_rows(tree, values):
        keys[rows] = key
    means = (
        pd.DataFrame({"need": need, "score": score}).iloc[balanced].groupby(keys[balanced]).mean()
    )
    explained = None
    if not gate.is_flat and len(held_out) and (variance := need[held_out].var()):
        errors = need[held_out] - means["need"][keys[held_out]].to_numpy()
        explained = round(max(0.0, 1 - float(np.mean(errors**2) / variance)), 3)
        fitted["needs"] = means["need"].round(4).to_dict()
        if "vocabulary" in fitted and len(names) > 1:
            fitted["map"] = need_map(tree, values, need, steps.last)
    mean_scores = means["score"].round(2).sort_values(ascending=False).to_dict()
    fitted |= {"tree": tree_to_data(tree), "names": names}
    return fitted | {"explained": explained, "mean_scores": mean_scores}


def _plainest(tree: Tree, values: Array, target: Array) -> Tree:
    """Rules of one or two plain conditions, if they explain nearly as much."""
    plain = fit_tree(values, target, PLAIN_RULES, max_depth=2)

    def explained(own: Tree) -> float:
        parts = (target[rows] for _, rows in leaf_rows(own, values) if len(rows))
        return float(target.var() - sum(part.var() * len(part) for part in parts) / len(target))

    return plain if explained(plain) >= NEARLY_AS_MUCH * explained(tree) else tree


def _balanced_split(sizes: Sequence[int]) -> tuple[Array, Array]:
    """Row numbers to fit on and to hold out, of joined batches. Each batch gives equally many."""
    count = min(max(sizes), MAX_ROWS // len(sizes))
    starts = np.cumsum(sizes) - sizes
    rows = starts[:, None] + np.outer(sizes, np.arange(count)) // count
    n_train = math.ceil((1 - HELD_OUT_SHARE) * count)
    return rows[:, :n_train].ravel(), rows[:, n_train:].ravel()


def _otsu_threshold(score: Array) -> float:
    """The cut that best parts the steps that need the policy from those that do not."""
    ordered = np.sort(score.clip(*np.quantile(score, [0.05, 0.95])))
    below = np.arange(1, len(ordered))
    if not len(below):
        return 0.0
    sums = np.cumsum(ordered - ordered.mean())[:-1]
    best = (sums**2 / (below * (len(ordered) - below))).argmax()
    return float(ordered[best : best + 2].mean())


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
        tree = Split(((0, 1.0),), cut, tree, key)
    return tree
