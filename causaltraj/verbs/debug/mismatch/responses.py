"""What a simulator's inputs do under random actions, in figures that no scale or offset changes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from causaltraj.core.types import Array

LAGS = 6  # of the actions that a change is regressed on


@dataclass(frozen=True, eq=False)
class Runs:
    """Short runs from a reset. Both arrays hold NaN past an episode's end."""

    inputs: Array  # [runs, steps + 1, inputs]
    actions: Array  # [runs, steps, actions], around 0 and of about the size 1

    def __len__(self) -> int:
        return len(self.inputs)

    def joined(self, other: "Runs") -> "Runs":
        return Runs(np.r_[self.inputs, other.inputs], np.r_[self.actions, other.actions])

    @cached_property
    def counts(self) -> Array:
        """[steps + 1, 1] Of the runs that got so far."""
        return np.maximum(np.isfinite(self.inputs).all(axis=2).sum(axis=0), 1)[:, None]

    @cached_property
    def means(self) -> Array:
        """[steps + 1, inputs]"""
        return np.nansum(self.inputs, axis=0) / self.counts

    @cached_property
    def centre(self) -> Array:
        return np.nanmean(self.inputs, axis=(0, 1))

    @cached_property
    def varies(self) -> Array:
        return np.nanmax(self.inputs, axis=(0, 1)) > np.nanmin(self.inputs, axis=(0, 1))

    @cached_property
    def spread(self) -> Array:
        """Over all runs and steps. 1 for a constant."""
        return np.where(self.varies, np.nanstd(self.inputs, axis=(0, 1)), 1)

    @cached_property
    def deviations(self) -> Array:
        """From each step's mean, in spreads, and 0 past the end."""
        return np.nan_to_num((self.inputs - self.means) / self.spread)

    @cached_property
    def spreads(self) -> Array:
        """[steps + 1, inputs] Between the runs, as shares of the whole spread."""
        return np.sqrt((self.deviations**2).sum(axis=0) / self.counts)

    @cached_property
    def changes(self) -> Array:
        """[runs, steps, inputs] In spreads, from each step's mean change.

        The inputs' own means jump when some runs end, which is no change in the others.
        """
        changes = np.diff(self.inputs, axis=1) / self.spread
        return np.nan_to_num(changes - np.nansum(changes, axis=0) / self.counts[1:])

    @cached_property
    def slopes(self) -> Array:
        """[inputs, actions, lags] The regression of each change on the last actions, in spreads."""
        runs, steps, width = self.actions.shape
        padded = np.pad(np.nan_to_num(self.actions), ((0, 0), (LAGS - 1, 0), (0, 0)))
        past = np.lib.stride_tricks.sliding_window_view(padded, LAGS, axis=1)[..., ::-1]
        is_played = np.isfinite(self.inputs[:, 1:]).all(axis=2)
        design = past[is_played].reshape(-1, width * LAGS)
        # One-hot actions add up to a constant, which the little ridge settles.
        normal = design.T @ design + 1e-6 * runs * steps * np.eye(width * LAGS)
        found = np.linalg.solve(normal, design.T @ self.changes[is_played])
        return found.T.reshape(-1, width, LAGS)

    @cached_property
    def drift(self) -> Array:
        """[lags, inputs] The first mean changes in own units, less what the actions' luck made."""
        means = np.nanmean(self.actions, axis=0)
        luck = [
            sum(self.slopes[..., lag] @ means[t - lag] for lag in range(t + 1)) for t in range(LAGS)
        ]
        return np.asarray(np.diff(self.means, axis=0)[:LAGS] - np.array(luck) * self.spread)

    @cached_property
    def responses(self) -> Array:
        """The slopes as correlations."""
        return self.slopes / _sizes(self.changes)[:, None, None]

    @cached_property
    def openings(self) -> tuple[Array, Array]:
        """[inputs, inputs and actions] The first change's slope on each, and its standard error.

        In own units a standard deviation. No physics has yet told the simulators' runs apart.
        """
        is_played = np.isfinite(self.inputs[:, 1]).all(axis=1)
        causes = np.hstack([self.deviations[:, 0], self.actions[:, 0]])[is_played]
        causes = (causes - causes.mean(axis=0)) / np.where(
            causes.std(axis=0) > 1e-9, causes.std(axis=0), np.inf
        )
        changes = self.changes[is_played, 0] * self.spread
        count = max(len(causes), 1)
        slopes = changes.T @ causes / count
        variances = (changes**2).T @ causes**2 / count - slopes**2
        return slopes, np.sqrt(np.maximum(variances, 0) / count) + 1e-12

    @cached_property
    def links(self) -> Array:
        """[3, inputs, inputs] Correlations: of levels, of changes, and of a change with a level."""
        levels, changes = (
            (own / _sizes(own)).reshape(-1, own.shape[2])
            for own in (self.deviations[:, 1:], self.changes)
        )
        pairs = (levels, levels), (changes, changes), (changes, levels)
        return np.array([left.T @ right for left, right in pairs]) / len(levels)


def _sizes(values: Array) -> Array:
    sizes = np.sqrt((values**2).mean(axis=(0, 1)))
    return np.where(sizes > 1e-9, sizes, np.inf)
