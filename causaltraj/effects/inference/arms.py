"""The contrast between the policy's arm and the default's."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from causaltraj.core.types import Array
from causaltraj.effects.fit import Options
from causaltraj.effects.inference.bootstrap import Means, intervals, outcome_ends


def arm_weights(followed: Array, propensity: Array) -> Array:
    """One over the probability of the arm that was drawn."""
    return 1 / np.where(followed, propensity, 1 - propensity)


@dataclass(frozen=True, eq=False)
class Contrast:
    policy: Means
    default: Means
    ends: Array  # [groups, 2] where the pseudo-observations go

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
        return cls(policy, default, outcome_ends(group, outcome, n_draws))

    def only(self, groups: Array) -> "Contrast":
        return Contrast(self.policy.only(groups), self.default.only(groups), self.ends[groups])

    def effects(self, counts: Array | None = None) -> Array:
        return self.policy.mean(counts) - self.default.mean(counts)

    def draw(self, counts: Array, rng: np.random.Generator) -> Array:
        return self.policy.draw(counts, self.ends, rng) - self.default.draw(counts, self.ends, rng)

    def intervals(self, usable: Array, options: Options) -> dict[str, Array]:
        draw = self.only(np.flatnonzero(usable)).draw
        return intervals(draw, self.effects(), usable, self.policy.n_episodes, options)


def adjusted_difference(followed: Array, regressors: Array, outcome: Array, weight: Array) -> float:
    """The arm's coefficient in a weighted regression; NaN if the regressors leave it no room."""
    root = np.sqrt(weight)[:, None]
    known = root * np.column_stack([np.ones(len(outcome)), regressors])
    targets = root * np.column_stack([followed, outcome])
    arm, rest = (targets - known @ np.linalg.lstsq(known, targets)[0]).T
    return float(arm @ rest / (arm @ arm)) if arm @ arm > 1e-10 * weight.sum() else np.nan
