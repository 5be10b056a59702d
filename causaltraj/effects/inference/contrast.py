"""The contrast between the weighted means of the policy's arm and of the default's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from causaltraj.core.types import Array
from causaltraj.effects.fit import Options
from causaltraj.effects.inference.bootstrap import (
    Draw,
    Means,
    intervals,
    outcome_ends,
    own_ranges,
    pseudo_share,
    tail_weight,
)
from causaltraj.effects.inference.testing import with_normal_test

HEAVY_TAILS = (
    "A few extreme returns make up most of the variance, so every interval allows for one as "
    "extreme as the log has shown. No method can allow for an outcome that it has never shown."
)


def arm_sums(
    episode: Array, group: Array, weights: Array, outcome: Array, n_groups: int
) -> tuple[list[Means], dict[str, Any]]:
    """From [arms, rows] weights: each arm by episode, and the sums that a `Contrast` needs."""
    used = weights.any(axis=0)
    shape = n_groups, int(episode[used].max(initial=0)) + 1
    arms = [
        Means.of(group[w > 0], episode[w > 0], w[w > 0], outcome[w > 0], shape) for w in weights
    ]
    ones = np.ones(shape[1])

    def by_group(*columns: Any) -> Array:
        return np.column_stack([np.bincount(group, own, n_groups) for own in columns])

    return arms, {
        "weights": np.column_stack([arm.weights @ ones for arm in arms]),
        "totals": np.column_stack([arm.totals @ ones for arm in arms]),
        "squared_weights": by_group(*weights**2),
        "rows": by_group(*weights > 0),
        "episodes": np.column_stack([arm.episodes for arm in arms]),
        "moments": by_group(used, used * outcome, used * outcome**2),
        "ranges": own_ranges(group[used], outcome[used], n_groups),
    }


def arm_means(sums: Mapping[str, Any]) -> Array:
    """[groups, arms] NaN where an arm is empty."""
    with np.errstate(invalid="ignore"):
        return sums["totals"] / sums["weights"]


def group_means(sums: Mapping[str, Any]) -> Array:
    """[groups] The plain mean over both arms."""
    return sums["moments"][:, 1] / np.maximum(sums["moments"][:, 0], 1)


def residuals(means: Array, group: Array, weights: Array, outcome: Array) -> Array:
    """Of the rows that have a weight, from their arm's mean."""
    return (outcome - means[group, 1 * (weights[0] == 0)])[weights.any(axis=0)]


@dataclass(frozen=True, eq=False)
class Contrast:
    """The estimates and their pseudo-observations. A subclass says how to resample them."""

    sums: Mapping[str, Any]  # The first axis is the groups', and one of arms has the policy first.
    variance: Array  # [groups] of the outcome
    tail_weight: float
    extreme_residuals: Array  # the least and the greatest

    @property
    def notes(self) -> tuple[str, ...]:
        return (HEAVY_TAILS,) * (self.tail_weight == 1)

    @property
    def possible(self) -> Array:
        """The least and the greatest outcome of all."""
        least, most = self.sums["ranges"].T
        return np.array([least.min(), most.max()])

    def means(self) -> Array:
        """[arms, groups]"""
        return arm_means(self.sums).T

    def effects(self) -> Array:
        return np.subtract(*self.means())

    def null_error(self, variance: Array) -> Array:
        """[groups] The standard error, if both arms' rows were independent with this variance."""
        shares = self.sums["squared_weights"] / np.maximum(self.sums["weights"] ** 2, 1e-300)
        return np.sqrt(variance * shares.sum(axis=1))

    def pseudo_observations(self, n_draws: Array) -> tuple[Array, Array]:
        """[groups, 2] Where they go, and [groups, arms] their share of an episode's weight."""
        ends = outcome_ends(self.sums["ranges"], self.possible, n_draws)
        if self.tail_weight:
            reach = group_means(self.sums)[:, None] + self.tail_weight * self.extreme_residuals
            low, high = reach.clip(*self.possible).T
            ends = np.column_stack([np.minimum(ends[:, 0], low), np.maximum(ends[:, 1], high)])
        rows, episodes = (np.maximum(self.sums[name], 1).T for name in ("rows", "episodes"))
        return ends, pseudo_share(rows / episodes, episodes, np.sqrt(self.variance), ends).T


@dataclass(frozen=True, eq=False)
class EpisodeContrast(Contrast):
    """It keeps each episode's sums, so the episodes themselves are resampled."""

    policy: Means
    default: Means

    @classmethod
    def of(
        cls, episode: Array, group: Array, weights: Array, outcome: Array, n_groups: int
    ) -> Self:
        arms, sums = arm_sums(episode, group, weights, outcome, n_groups)
        squares = weights.any(axis=0) * (outcome - group_means(sums)[group]) ** 2
        variance = np.bincount(group, squares, n_groups) / np.maximum(sums["moments"][:, 0], 1)
        residual = residuals(arm_means(sums), group, weights, outcome)
        extremes = np.array([residual.min(), residual.max()])
        return cls(sums, variance, tail_weight(residual), extremes, *arms)

    def reweighted(self, counts: Array) -> Array:
        return self.policy.mean(counts) - self.default.mean(counts)

    def sampler(self, usable: Array) -> Draw:
        ends, shares = self.pseudo_observations(self.sums["episodes"].sum(axis=1))
        policy = self.policy.sampler(usable, ends, shares[:, 0])
        default = self.default.sampler(usable, ends, shares[:, 1])
        return lambda counts, rng: policy(counts, rng) - default(counts, rng)

    def robust_errors(self) -> Array:
        """[groups] Standard errors clustered by episode, which need many episodes in each arm."""
        deviations = self.policy.deviations() - self.default.deviations()
        return np.sqrt(deviations.power(2).sum(axis=1))

    def intervals(self, usable: Array, options: Options) -> dict[str, Array]:
        effect = self.effects()
        columns = intervals(self.sampler(usable), effect, usable, self.policy.n_episodes, options)
        # Within a range, the mean bounds the variance (Bhatia and Davis).
        centre = group_means(self.sums)
        least, most = self.sums["ranges"].T
        largest = self.null_error(np.where(usable, (most - centre) * (centre - least), 0).clip(0))
        return with_normal_test(columns, effect, np.minimum(columns["std_error"], largest))
