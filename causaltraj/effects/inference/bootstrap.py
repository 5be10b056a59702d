"""An episode bootstrap that stays valid for thinly visited states.

Episodes get exponential weights. Each mean also gets half a pseudo-observation at each end of
the outcome's range, as in Jeffreys' interval for a proportion: without them, a few equal
outcomes would give an interval of no width.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from causaltraj.core.limits import MAX_STATE_RESAMPLES, check_size
from causaltraj.core.types import Array
from causaltraj.effects.fit import Options

# A state's own range takes over from the log's as its draws grow past this number.
DRAWS_TO_TRUST_RANGE = 20
RESAMPLES_PER_BLOCK = 100
MOST_WEIGHTS_PER_BLOCK = 20_000_000


@dataclass(frozen=True, eq=False)
class Means:
    """Weighted means, kept as [groups, episodes] sums so that episodes can be reweighted."""

    weights: sparse.csr_array
    totals: sparse.csr_array

    @classmethod
    def of(
        cls, group: Array, episode: Array, weight: Array, outcome: Array, shape: tuple[int, int]
    ) -> Self:
        where = (group, episode)
        return cls(*(sparse.csr_array((v, where), shape) for v in (weight, weight * outcome)))

    def only(self, groups: Array) -> "Means":
        return Means(self.weights[groups], self.totals[groups])

    def mean(self, counts: Array | None = None) -> Array:
        """[groups], or [groups, resamples] for [episodes, resamples] counts. NaN where empty."""
        counts = np.ones(self.weights.shape[1]) if counts is None else counts[: self.n_episodes]
        with np.errstate(invalid="ignore", divide="ignore"):
            return (self.totals @ counts) / (self.weights @ counts)

    @property
    def n_episodes(self) -> int:
        return int(self.weights.shape[1])

    def draw(self, counts: Array, ends: Array, rng: np.random.Generator) -> Array:
        """[groups, resamples] means with pseudo-observations at `ends`, which is [groups, 2]."""
        # A pseudo-observation weighs like an episode, however many rows an episode brings.
        per_episode = self.weights.sum(axis=1) / np.diff(self.weights.indptr)
        pseudo = rng.gamma(0.5, size=(2, counts.shape[1]))
        counts = counts[: self.n_episodes]
        totals = self.totals @ counts + (per_episode[:, None] * ends) @ pseudo
        return totals / (self.weights @ counts + np.outer(per_episode, pseudo.sum(axis=0)))


def outcome_ends(
    group: Array, outcome: Array, n_draws: Array, reach: Sequence[float] = ()
) -> Array:
    """[groups, 2] Each group's own range, moved toward the whole log's while its draws are few.

    The log's range is stretched to hold the values in `reach`.
    """
    possible = np.r_[outcome.min(), outcome.max(), reach]
    own = np.tile([outcome.max(), outcome.min()], (len(n_draws), 1))
    np.minimum.at(own[:, 0], group, outcome)
    np.maximum.at(own[:, 1], group, outcome)
    pull = DRAWS_TO_TRUST_RANGE / np.maximum(n_draws, DRAWS_TO_TRUST_RANGE)
    pull[own[:, 0] == own[:, 1]] = 1  # Equal outcomes say nothing of how far a rare one may lie.
    return own + pull[:, None] * ([possible.min(), possible.max()] - own)


def intervals(
    draw: Callable[[Array, np.random.Generator], Array],
    effect: Array,
    usable: Array,
    n_episodes: int,
    options: Options,
) -> dict[str, Array]:
    """Standard errors and percentile intervals.

    `draw` turns [episodes, resamples] weights into [usable states, resamples] effects.
    """
    n_usable, resamples, level = int(usable.sum()), options.resamples, options.level
    check_size(n_usable * resamples, MAX_STATE_RESAMPLES, "states x resamples", "Lower resamples.")
    columns = {name: np.full(len(effect), np.nan) for name in ("std_error", "ci_low", "ci_high")}
    if not n_usable:
        return columns
    rng = np.random.default_rng(options.seed)
    block = int(np.clip(MOST_WEIGHTS_PER_BLOCK // n_episodes, 1, RESAMPLES_PER_BLOCK))
    draws = np.empty((n_usable, resamples))
    for start in range(0, resamples, block):
        counts = rng.standard_exponential((n_episodes, min(block, resamples - start)))
        draws[:, start : start + block] = draw(counts, rng)
    columns["std_error"][usable] = draws.std(axis=1, ddof=1)
    tails = [(1 - level) / 2, (1 + level) / 2]
    low, high = np.quantile(draws, tails, axis=1, method="weibull", overwrite_input=True)
    # Pseudo-observations pull inward, and could leave out an estimate at the range's very end.
    columns["ci_low"][usable] = np.minimum(low, effect[usable])
    columns["ci_high"][usable] = np.maximum(high, effect[usable])
    return columns
