"""`forest`: an EconML causal forest on the states' features, for observations that seldom recur."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from econml.grf import CausalForest
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.tree import DecisionTreeRegressor

from causaltraj.core.errors import InputError
from causaltraj.core.reading.delimited import plain_name
from causaltraj.core.text import number
from causaltraj.core.types import Array
from causaltraj.effects.decisions import Decisions, decisions_of, numeric_columns
from causaltraj.effects.fit import Fit, Options
from causaltraj.effects.inference.contrast import EpisodeContrast
from causaltraj.logs.log import Log, state_features, step_features
from causaltraj.logs.observations import feature_names, flatten

TREES = 100
ROWS_PER_TREE = 10_000
ROWS_PER_LEAF = 25
FEATURES_PER_SPLIT = 12
MAX_ROWS = 100_000
HELD_OUT_EVERY = 4
CALIBRATION_GROUPS = 5
MIN_EPISODES = 20
MIN_ROWS_PER_ARM = 50


def forest(log: Log, options: Options) -> Fit:
    decisions = decisions_of(log, options, options.covariates)
    covariates = numeric_columns(decisions.frame, list(map(plain_name, options.covariates)))
    features = state_features(log)
    state = decisions.state
    n_states = log.rows.n_states
    if (per_step := step_features(log)) is not None:
        labels = feature_names(log.setup.provenance.step_feature_layout or ())
        own = pd.DataFrame(np.nan_to_num(per_step[log.rows.randomized]), columns=labels)
        features = None
        covariates = pd.concat([own, covariates], axis=1)
    if features is None and covariates.empty:
        raise InputError(
            "The estimator 'forest' needs features, and this log has none. Name numeric columns "
            "with --covariate, or build the state from them with convert --column state=a,b."
        )
    by_state = np.empty((n_states, 0)) if features is None else np.nan_to_num(features)
    layout = log.setup.provenance.observation_layout
    by_row = covariates.to_numpy()
    names = [*feature_names(layout)[: by_state.shape[1]], *covariates.columns]

    def inputs(rows: Array) -> Array:
        return np.column_stack([by_state[state[rows]], by_row[rows]])

    rng = np.random.default_rng(options.seed)
    held_out = rng.permutation(log.rows.n_episodes)[decisions["episode"]] % HELD_OUT_EVERY == 0
    train, test = (rng.permutation(np.flatnonzero(s))[:MAX_ROWS] for s in (~held_out, held_out))
    rows_per_arm = np.bincount(decisions["followed_policy"][train], minlength=2)
    if log.n_episodes < MIN_EPISODES or rows_per_arm.min() < MIN_ROWS_PER_ARM or not test.size:
        raise InputError(
            f"The estimator 'forest' needs {MIN_EPISODES} episodes, and {MIN_ROWS_PER_ARM} "
            "decisions in each arm to train on. Collect more episodes."
        )
    grow = _grower(decisions, train, inputs(train), int(rng.integers(2**31)))

    def effects_of(predict: Callable[[Array], Array]) -> Array:
        if covariates.empty:
            return predict(by_state)
        blocks = np.array_split(np.arange(len(state)), len(state) // MAX_ROWS + 1)
        predicted = pd.Series(np.concatenate([predict(inputs(block)) for block in blocks]))
        return predicted.groupby(state).mean().reindex(range(n_states)).to_numpy()

    predict, importance = grow(np.ones(log.rows.n_episodes))
    effect = effects_of(predict)
    status = np.where(np.isnan(effect), "never_randomized", "ok").astype(object)
    if not np.ptp(decisions["outcome"]):
        status[:] = "constant_outcome"
    drivers = pd.Series(importance, names, name="importance").sort_values(ascending=False)
    leading = ", ".join(f"{name} ({share:.0%})" for name, share in drivers.head(5).items())
    details = {"importances": drivers, "predict": partial(_score, predict, len(names))}
    notes = [
        f"The features that drive the effect most: {leading}.",
        "A forest smooths over states, so single states get no interval.",
    ]
    if options.resamples:
        details["calibration"] = table = _calibration(
            decisions, test, predict(inputs(test)), options
        )
        groups = "; ".join(
            f"{number(g.predicted)} against {number(g.observed)} ({number(g.ci_low)} to "
            f"{number(g.ci_high)})"
            for g in table.itertuples()
        )
        notes.append(f"Predicted against observed effects on held-out episodes: {groups}.")
    return decisions.fit(
        effect=effect,
        status=status,
        reweighted=lambda counts: effects_of(grow(counts)[0]),
        notes=tuple(notes),
        details=details,
    )


def _grower(decisions: Decisions, train: Array, inputs: Array, seed: int) -> Callable[..., Any]:
    """A function from episode weights to a predictor and its features' importances."""
    names = "episode", "followed_policy", "propensity", "outcome"
    episode, followed, propensity, outcome = (decisions[name][train] for name in names)
    varies = np.ptp(inputs, axis=0) > 0
    varies[0] |= not varies.any()
    inputs = inputs[:, varies]
    baseline = DecisionTreeRegressor(min_samples_leaf=4 * ROWS_PER_LEAF, random_state=seed)
    expected = cross_val_predict(baseline, inputs, outcome, groups=episode, cv=GroupKFold(2))

    def grow(counts: Array) -> tuple[Callable[[Array], Array], Array]:
        model = CausalForest(
            TREES,
            min_samples_leaf=ROWS_PER_LEAF,
            min_var_fraction_leaf=0.1,
            min_var_leaf_on_val=True,
            max_samples=min(0.45, ROWS_PER_TREE / len(train)),
            max_features=min(FEATURES_PER_SPLIT, inputs.shape[1]),
            inference=False,
            n_jobs=1,
            random_state=seed,
        )
        # The coin is centred on its known propensity, so no model of it is fitted.
        weight = counts[episode] / (propensity * (1 - propensity))
        model.fit(inputs, followed - propensity, outcome - expected, sample_weight=weight)
        importance = np.zeros(len(varies))
        importance[varies] = model.feature_importances_
        return partial(_predict, model, varies), importance

    return grow


def _predict(model: Any, varies: Array, rows: Array) -> Array:
    return model.predict(rows[:, varies])[:, 0]


def _score(predict: Callable[[Array], Array], width: int, observations: Sequence[Any]) -> Array:
    rows = [flatten(observation) for observation in observations]
    if {len(row) for row in rows} != {width}:
        raise InputError(f"Give a list of observations, each of {width} numbers in all.")
    return predict(np.array(rows))


def _calibration(
    decisions: Decisions, test: Array, predicted: Array, options: Options
) -> pd.DataFrame:
    """Held-out decisions grouped by predicted effect, beside the effect that they really show."""
    cuts = np.quantile(predicted, np.arange(1, CALIBRATION_GROUPS) / CALIBRATION_GROUPS)
    _, group, sizes = np.unique(np.searchsorted(cuts, predicted), False, True, True)
    weighted = decisions.weights()[:, test], decisions["outcome"][test]
    contrast = EpisodeContrast.of(decisions["episode"][test], group, *weighted, len(sizes))
    observed = contrast.effects()
    return pd.DataFrame(
        {
            "group": np.arange(len(sizes)) + 1,
            "decisions": sizes,
            "predicted": np.bincount(group, predicted) / sizes,
            "observed": observed,
            **contrast.intervals(np.isfinite(observed), options),
        }
    )
