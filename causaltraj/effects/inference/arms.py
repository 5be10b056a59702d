"""The contrast between the policy's arm and the default's."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from causaltraj.core.types import Array
from causaltraj.effects.fit import Options
from causaltraj.effects.inference.bootstrap import (
    HEAVY_TAILS,
    Means,
    intervals,
    outcome_ends,
    own_ranges,
    pseudo_share,
    tail_weight,
    widened_for_tails,
)
from causaltraj.effects.inference.testing import with_normal_test


def arm_weights(followed: Array, propensity: Array) -> Array:
    """One over the probability of the arm that was drawn."""
    return 1 / np.where(followed, propensity, 1 - propensity)


@dataclass(frozen=True, eq=False)
class Contrast:
    policy: Means
    default: Means
    ends: Array  # [groups, 2] where the pseudo-observations go
    pseudo_weights: Array  # [groups, 2] their weights in the policy's arm and in the default's
    null_error: Array  # [groups] the largest that the standard error can be if the means are equal
    notes: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        episode: Array,
        group: Array,
        followed: Array,
        weight: Array,
        outcome: Array,
        n_groups: int,
    ) -> Self:
        shape = (n_groups, int(episode.max()) + 1)
        policy, default = (
            Means.of(group[arm], episode[arm], weight[arm], outcome[arm], shape)
            for arm in (followed, ~followed)
        )
        n_draws = np.diff(policy.weights.indptr) + np.diff(default.weights.indptr)
        n_rows = np.maximum(np.bincount(group, minlength=n_groups), 1)
        centre = np.bincount(group, outcome, n_groups) / n_rows
        spread = np.sqrt(np.bincount(group, (outcome - centre[group]) ** 2, n_groups) / n_rows)
        ends = outcome_ends(group, outcome, n_draws)
        residual = outcome - np.where(followed, policy.mean()[group], default.mean()[group])
        heavy = tail_weight(residual)
        extremes, possible = (np.array([own.min(), own.max()]) for own in (residual, outcome))
        ends = widened_for_tails(ends, centre, heavy, extremes, possible)
        pseudo_weights = []
        for means, arm in ((policy, followed), (default, ~followed)):
            n_episodes = np.diff(means.weights.indptr)
            n_rows = np.maximum(np.bincount(group[arm], minlength=n_groups), 1)
            share = pseudo_share(n_rows / np.maximum(n_episodes, 1), n_episodes, spread, ends)
            pseudo_weights.append(means.episode_weight * share)
        # Within a range, the mean bounds the variance (Bhatia and Davis).
        least, most = own_ranges(group, outcome, n_groups).T
        most_variance = np.maximum((most - centre) * (centre - least), 0)
        cell = 2 * group + followed
        shares = weight / np.bincount(cell, weight)[cell]
        null_error = np.sqrt(most_variance * np.bincount(group, shares**2, n_groups))
        notes = (HEAVY_TAILS,) * (heavy == 1)
        return cls(policy, default, ends, np.transpose(pseudo_weights), null_error, notes)

    def only(self, groups: Array) -> "Contrast":
        arrays = (values[groups] for values in (self.ends, self.pseudo_weights, self.null_error))
        ends, pseudo_weights, null_error = arrays
        return Contrast(
            self.policy.only(groups), self.default.only(groups), ends, pseudo_weights, null_error
        )

    def effects(self, counts: Array | None = None) -> Array:
        return self.policy.mean(counts) - self.default.mean(counts)

    def draw(self, counts: Array, rng: np.random.Generator) -> Array:
        arms = zip((self.policy, self.default), self.pseudo_weights.T, strict=True)
        policy, default = (means.draw(counts, self.ends, weight, rng) for means, weight in arms)
        return policy - default

    def means(self) -> tuple[Array, Array]:
        return self.policy.mean(), self.default.mean()

    def robust_errors(self) -> Array:
        """[groups] Standard errors clustered by episode, which need many episodes in each arm."""
        deviations = self.policy.deviations() - self.default.deviations()
        return np.sqrt(deviations.power(2).sum(axis=1))

    def intervals(self, usable: Array, options: Options) -> dict[str, Array]:
        draw = self.only(np.flatnonzero(usable)).draw
        columns = intervals(draw, effect := self.effects(), usable, self.policy.n_episodes, options)
        return with_normal_test(columns, effect, np.minimum(columns["std_error"], self.null_error))


def adjusted_difference(followed: Array, regressors: Array, outcome: Array, weight: Array) -> float:
    """The arm's coefficient in a weighted regression; NaN if the regressors leave it no room."""
    root = np.sqrt(weight)[:, None]
    known = root * np.column_stack([np.ones(len(outcome)), regressors])
    targets = root * np.column_stack([followed, outcome])
    arm, rest = (targets - known @ np.linalg.lstsq(known, targets)[0]).T
    return float(arm @ rest / (arm @ arm)) if arm @ arm > 1e-10 * weight.sum() else np.nan
