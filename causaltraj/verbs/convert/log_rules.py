"""Rules from a log alone. Some episodes teach them, and only the others count toward effects."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import special
from threadpoolctl import threadpool_limits

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.effects.off_policy.logged import logged_feature_names
from causaltraj.effects.weights import arm_weights
from causaltraj.logs.designs import FORKING, SAMPLED, StepDesign
from causaltraj.logs.log import Log, step_features
from causaltraj.logs.parts import Part
from causaltraj.logs.schema import LEARNED_FROM, LOGGED_PROPENSITY, STEP_FEATURES
from causaltraj.logs.settings import FORMAT_VERSION, Setup
from causaltraj.logs.tables.recording import first_features
from causaltraj.models.advantages import Batch, Scaling, ValueModel
from causaltraj.models.boosting import boosted_fit
from causaltraj.models.mlp import HIDDEN, RATE, Trainer, updates_for
from causaltraj.models.regression_tree import fit_tree
from causaltraj.models.trees import Tree, leaf_rows, tree_to_data
from causaltraj.states.gists import gists_of
from causaltraj.states.need_maps import need_map
from causaltraj.states.rules import DEFAULT_RULES, Rules
from causaltraj.states.vocabulary import Vocabulary

LEARNING_SHARE = 0.4
MAX_LEARNING_ROWS = 400_000
MAX_TREE_ROWS = 40_000
MIN_EPISODES = 20
VALUE_ROUNDS = 4
NEEDS_COINS = (
    "Rules regroup the steps, which is sound only if each step had a coin of its own. This log's "
    "coins belong to its states, so analyse it by those, or record again with design step."
)
NEEDS_FEATURES = (
    "Rules are learned from each step's features, and this log has none. Name a table's columns "
    "with --feature, or record with features='observation'."
)


def with_learned_rules(
    logs: Sequence[Log], setup: Setup, parts: Iterable[Part], rules: Rules
) -> tuple[Setup, Iterator[Part]]:
    """The episodes that teach the rules all come from the first log."""
    log = logs[0].sample
    _check(log)
    rows = log.rows
    wanted = min(LEARNING_SHARE * sum(own.n_steps for own in logs), MAX_LEARNING_ROWS)
    share = min(wanted / log.n_steps, 1 if len(logs) > 1 else LEARNING_SHARE)
    # The rows' own numbering of episodes follows their outcomes, which the split must not.
    position = pd.factorize(log.steps["episode"])[0]
    teaches = np.random.default_rng(0).permutation(log.n_episodes) < share * log.n_episodes
    learning = np.flatnonzero(teaches[position][rows.source])
    values = np.asarray(step_features(log))[learning]
    need = _need(log, learning, values)

    names = logged_feature_names(setup)
    count = rules.argument if ":" in rules.name else DEFAULT_RULES
    thinned = slice(None, None, len(values) // MAX_TREE_ROWS + 1)
    vocabulary = Vocabulary.of(names, values)
    tree = vocabulary.named_leaves(fit_tree(values[thinned], need[thinned, None], count, True))
    fitted: dict[str, Any] = {
        "source": (setup.system and setup.system.features) or "observation",
        "tree": tree_to_data(tree),
        "names": names,
        "vocabulary": vocabulary.to_data(),
        "gists": gists_of(tree, values, vocabulary),
        "needs": {key: round(float(need[own].mean()), 4) for key, own in leaf_rows(tree, values)},
        "map": need_map(tree, values, need, rows.last[learning]),
        "learning_episodes": int(teaches.sum()),
    }
    return _setup_with(setup, rules.name, fitted), _regrouped(parts, tree, teaches)


def _check(log: Log) -> None:
    rows = log.rows
    if LEARNED_FROM in log.steps:
        raise InputError("This log's rules were learned from it already. Convert the original.")
    sticks = (rows.propensity == 0).any() or (log.design == "state" and not rows.randomized.all())
    if log.design in FORKING or sticks:
        raise InputError(NEEDS_COINS)
    if log.setup.provenance.step_feature_layout is None:
        raise InputError(NEEDS_FEATURES)
    if log.n_episodes < MIN_EPISODES:
        raise InputError(f"Rules need at least {MIN_EPISODES} episodes, not {log.n_episodes}.")


def _need(log: Log, learning: Array, values: Array) -> Array:
    """From 0 where the policy harms to 1 where it helps, by a DR-learner on GAE advantages."""
    rows = log.rows
    if not np.isfinite(values).all():
        raise InputError("The features hold NaN or infinity. Learning needs finite numbers.")
    last = rows.last[learning]
    blank = Batch._make([last] * len(Batch._fields))
    played = blank._replace(reward=rows.reward[learning])
    # With the step among its inputs, the value can treat a time-out as an end.
    timed = np.column_stack([values, rows.step[learning]]).astype(np.float32)
    timed = Scaling(timed)(timed)
    inputs = np.ascontiguousarray(timed[:, :-1])
    rng = np.random.default_rng(0)
    updates = 2 * updates_for(len(values))
    policy, default = (weights[learning] for weights in arm_weights(log))
    with threadpool_limits(1):
        model = ValueModel(timed.shape[1], 0, rng)
        for _ in range(VALUE_ROUNDS):
            advantage = model.advantages(played, timed, updates)[0]
        scores = (policy - default) * advantage
        if not scores.any():
            return np.full(len(values), 0.5)
        scores /= scores.std()
        smooth = Trainer([inputs.shape[1], *HIDDEN, 1], rng)
        smooth.fit_targets(inputs, scores[:, None], 2 * updates, RATE)
        effect = (smooth.network(inputs)[:, 0] + boosted_fit(inputs, scores)) / 2
    return special.expit(effect / np.abs(effect).mean())


def _setup_with(setup: Setup, name: str, fitted: dict[str, Any]) -> Setup:
    design = setup.experiment.design
    if design.name != SAMPLED:
        design = StepDesign(design.mutation_rate)
    system = setup.system and replace(
        setup.system, abstraction=name, fitted_abstraction={"rules": fitted}
    )
    provenance = replace(
        setup.provenance,
        observation_layout=setup.provenance.step_feature_layout or (),
        format_version=FORMAT_VERSION,
        pilot=setup.provenance.pilot and replace(setup.provenance.pilot, gate=None),
        rules=None if system else fitted,
    )
    return Setup(system, replace(setup.experiment, design=design), provenance)


def _regrouped(parts: Iterable[Part], tree: Tree, teaches: Array) -> Iterator[Part]:
    """A teaching episode stays in the log, but its coins are marked as known."""
    first = 0
    for part in parts:
        steps = part.steps
        values = pc.list_flatten(steps[STEP_FEATURES]).to_numpy().reshape(len(steps), -1)
        leaves = leaf_rows(tree, values.astype(np.float32))
        codes = np.empty(len(steps), int)
        for code, (_, rows) in enumerate(leaves):
            codes[rows] = code
        state = pa.array([key for key, _ in leaves]).take(codes)
        position = first + pd.factorize(steps["episode"].to_pandas())[0]
        has_taught = np.r_[teaches, False][position.clip(max=len(teaches))]
        propensity = steps["propensity"].to_numpy()
        known = np.where(has_taught, steps["followed_policy"].to_numpy(), propensity)
        for name, column in (("state", state), ("propensity", pa.array(known))):
            steps = steps.set_column(steps.schema.get_field_index(name), name, column)
        steps = steps.append_column(LEARNED_FROM, pa.array(has_taught))
        steps = steps.append_column(LOGGED_PROPENSITY, pa.array(propensity))
        yield Part(steps, part.episodes, first_features(state.to_pandas(), values))
        first += len(part.episodes)
