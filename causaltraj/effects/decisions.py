"""A log's randomized decisions, each with the return that followed it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from causaltraj.core.errors import InputError
from causaltraj.core.reading.cells import refuse_first
from causaltraj.core.reading.delimited import plain_name
from causaltraj.core.types import Array
from causaltraj.effects.fit import Fit, Options, arm_status
from causaltraj.effects.inference.contrast import EpisodeContrast
from causaltraj.effects.weights import by_arm, held_out_episodes, inverse_propensities
from causaltraj.logs.log import Log, column
from causaltraj.stats.randomization import Coins, arm_coins

NOT_COVARIATES = {
    *("episode", "state", "followed_policy", "mutated", "propensity", "action"),
    *("reward", "terminated", "truncated", "outcome", "history"),
}
MAX_CATEGORIES = 50


@dataclass(frozen=True, eq=False)
class Decisions:
    log: Log
    # Columns episode, state (categorical), followed_policy, propensity, outcome and covariates.
    frame: pd.DataFrame
    discount: float
    n_policy: Array
    n_default: Array

    @property
    def state(self) -> Array:
        return self.frame["state"].cat.codes.to_numpy(np.int64)

    def __getitem__(self, name: str) -> Array:
        return self.frame[name].to_numpy()

    def status(self) -> Array:
        return arm_status(self.n_policy, self.n_default, self["outcome"])

    def with_outcome(self, outcome: Array) -> Self:
        return replace(self, frame=self.frame.assign(outcome=outcome))

    def coins(self) -> Coins:
        columns = self["followed_policy"], self["propensity"], self["outcome"]
        return arm_coins(self.state, *columns, len(self.n_policy))

    def weights(self) -> Array:
        """[arms, decisions]"""
        followed = self["followed_policy"]
        return by_arm(followed, inverse_propensities(followed, self["propensity"]))

    def contrast(self) -> EpisodeContrast:
        weighted = self.weights(), self["outcome"]
        return EpisodeContrast.of(self["episode"], self.state, *weighted, len(self.n_policy))

    def fit(self, **results: Any) -> Fit:
        """An estimator's results, with what all estimators of these decisions share."""
        n_episodes = len(held_out_episodes(self.log))
        if "means" not in results:  # The weighted means, moved equally to differ by the effect.
            middle = np.mean(self.contrast().means(), axis=0)
            half = results["effect"] / 2
            results["means"] = np.array([middle + half, middle - half])
        return Fit(
            keys=self.log.rows.keys,
            n_policy=self.n_policy,
            n_default=self.n_default,
            estimand=self.log.setup.experiment.design.estimand,
            discount=self.discount,
            visits=np.bincount(self.state, minlength=self.log.rows.n_states) / n_episodes,
            **results,
        )


def decisions_of(log: Log, options: Options, covariates: Sequence[str] = ()) -> Decisions:
    rows = log.rows
    discount = options.return_discount
    drawn = rows.randomized
    frame = pd.DataFrame(
        {
            "episode": rows.episode[drawn],
            "state": pd.Categorical.from_codes(rows.state[drawn], pd.Index(rows.keys)),
            "followed_policy": rows.followed[drawn],
            "propensity": rows.propensity[drawn],
            "outcome": rows.returns_onward(discount)[drawn],
        }
    )
    for name in dict.fromkeys(map(plain_name, covariates)):
        frame[name] = _covariate(log, name, drawn)
    return Decisions(log, frame, discount, *rows.episodes_per_arm())


def numeric_columns(frame: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """Covariates as floats, text as indicator columns."""
    return pd.get_dummies(frame[list(names)], drop_first=True).astype(float) if names else frame[[]]


def check_covariate(name: str, columns: Collection[str]) -> None:
    if name in NOT_COVARIATES:
        raise InputError(
            f"{name!r} cannot be a covariate. Covariates are further columns whose values were "
            "known before the coin was thrown."
        )
    if name not in columns:
        known = ", ".join(c for c in columns if c not in NOT_COVARIATES)
        raise InputError(f"The log has no column {name!r}. Its possible covariates are: {known}.")


def _covariate(log: Log, name: str, drawn: Array) -> pd.Series:
    check_covariate(name, list(log.steps))
    position = pd.Index(log.rows.source[drawn] + 1, name="log row")
    values = pd.Series(column(log, name)[drawn], position, name=name)
    if pd.api.types.is_numeric_dtype(values):
        refuse_first(values, ~np.isfinite(values), "is missing. A covariate needs every value.")
        return values.astype(float).reset_index(drop=True)
    values = values.astype(str)
    refuse_first(values, values.isna(), "is missing. A covariate needs every value.")
    if values.nunique() > MAX_CATEGORIES:
        raise InputError(
            f"The covariate {name!r} is not numeric and has over {MAX_CATEGORIES} values, such "
            f"as {values.iloc[0]!r}. Make it numeric, or group its values."
        )
    return values.reset_index(drop=True)
