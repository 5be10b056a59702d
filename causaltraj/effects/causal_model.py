"""The causal graph of a decision, and our estimator as DoWhy sees it."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import networkx as nx
import numpy as np
import pandas as pd
from dowhy import CausalModel
from dowhy.causal_estimator import CausalEstimate, CausalEstimator

from causaltraj.core.types import Array
from causaltraj.effects.decisions import numeric_columns
from causaltraj.effects.inference.contrast import EpisodeContrast
from causaltraj.effects.weights import by_arm, inverse_propensities

TREATMENT = "followed_policy"
OUTCOME = "outcome"


def decision_graph(covariates: Sequence[str] = ()) -> nx.DiGraph:
    """The unlogged history causes everything but the coin, whose causes are all logged."""
    graph = nx.DiGraph([(TREATMENT, OUTCOME), ("history", OUTCOME)])
    graph.add_edges_from([("history", "propensity"), ("propensity", TREATMENT)])
    for known in ("state", *covariates):
        graph.add_edges_from([("history", known), (known, TREATMENT), (known, OUTCOME)])
    return graph


@contextmanager
def quiet_dowhy() -> Iterator[None]:
    """Hold back DoWhy's advice, which is meant for whoever wrote the call."""
    logger = logging.getLogger("dowhy")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def identify(frame: pd.DataFrame, graph: nx.DiGraph) -> tuple[CausalModel, Any]:
    """The model and its identified estimand."""
    with quiet_dowhy():  # The history is unobserved on purpose, and the episode is no variable.
        model = CausalModel(frame.copy(deep=False), TREATMENT, OUTCOME, graph=graph)
    # DoWhy's default also looks for a smaller set, among all subsets. No smaller one is valid.
    estimand = model.identify_effect(method_name="maximal-adjustment")
    estimand.set_identifier_method("backdoor")
    return model, estimand


def estimate_by_state(model: CausalModel, estimand: Any, **params: Any) -> CausalEstimate:
    method = f"backdoor.{__name__}.{StateEffects.__name__}"
    return model.estimate_effect(estimand, method, effect_modifiers=[], method_params=params)


def weights_for(frame: pd.DataFrame, estimand: Any) -> Array:
    if "propensity" in estimand.get_adjustment_set():
        return inverse_propensities(frame[TREATMENT].to_numpy(), frame["propensity"].to_numpy())
    return np.ones(len(frame))


def regressors_for(frame: pd.DataFrame, estimand: Any) -> pd.DataFrame:
    names = set(estimand.get_adjustment_set()) - {"state", "propensity"}
    return numeric_columns(frame, sorted(names))


def adjusted_difference(followed: Array, regressors: Array, outcome: Array, weight: Array) -> float:
    """The arm's coefficient in a weighted regression; NaN if the regressors leave it no room."""
    root = np.sqrt(weight)[:, None]
    known = root * np.column_stack([np.ones(len(outcome)), regressors])
    targets = root * np.column_stack([followed, outcome])
    arm, rest = (targets - known @ np.linalg.lstsq(known, targets)[0]).T
    return float(arm @ rest / (arm @ arm)) if arm @ arm > 1e-10 * weight.sum() else np.nan


class StateEffects(CausalEstimator):
    """Every state's effect in one pass, adjusted for the set that DoWhy identified.

    The propensity enters as inverse-probability weights, and any further variable as a
    regressor. The estimate's `value` is the mean over decisions; `conditional_estimates` has
    the states' own.
    """

    def __init__(
        self, estimand: Any, on_refit: Callable[[float], None] | None = None, **options: Any
    ) -> None:
        super().__init__(estimand, **options)
        self.on_refit = on_refit  # DoWhy's refuters report only the refits' mean

    def fit(self, data: pd.DataFrame, effect_modifier_names: Any = None) -> Self:
        self._set_effect_modifiers(data, [])
        return self

    def estimate_effect(
        self,
        data: pd.DataFrame,
        treatment_value: Any = 1,
        control_value: Any = 0,
        target_units: Any = "ate",
        **_: Any,
    ) -> CausalEstimate:
        self._target_units = target_units
        estimand = self._target_estimand
        keys = data["state"].cat.categories
        state = data["state"].cat.codes.to_numpy(np.int64)
        followed = data[TREATMENT].to_numpy(bool)
        outcome = data[OUTCOME].to_numpy()
        weights = weights_for(data, estimand)
        regressors = regressors_for(data, estimand).to_numpy()
        episode = data["episode"].to_numpy()
        contrast = EpisodeContrast.of(episode, state, by_arm(followed, weights), outcome, len(keys))
        effects = contrast.effects()
        if regressors.size:
            for code in np.flatnonzero(np.isfinite(effects)):
                own = state == code
                columns = followed[own], regressors[own], outcome[own], weights[own]
                effects[code] = adjusted_difference(*columns)
        known = effects[state][np.isfinite(effects[state])]
        value = float(known.mean()) if known.size else np.nan
        if self.on_refit is not None:
            self.on_refit(value)
        by_state = pd.Series(effects, keys)
        formula = "outcome ~ followed_policy | state"
        estimate = CausalEstimate(
            data,
            [TREATMENT],
            [OUTCOME],
            value,
            estimand,
            formula,
            0,
            1,
            by_state,
            contrast=contrast,
        )
        estimate.add_estimator(self)
        return estimate
