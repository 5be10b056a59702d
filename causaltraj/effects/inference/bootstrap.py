"""An episode bootstrap that stays valid for thinly visited states.

Episodes get exponential weights. Each mean also gets half a pseudo-observation at each end of
the outcome's range, as in Jeffreys' interval for a proportion: without them, a few equal
outcomes would give an interval of no width.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from causaltraj.core.limits import MAX_STATE_RESAMPLES, check_size
from causaltraj.core.progress import late_progress_bar
from causaltraj.core.types import Array
from causaltraj.effects.fit import Options

# A state's own range takes over from the log's as its draws grow past this number.
DRAWS_TO_TRUST_RANGE = 20
RESAMPLES_PER_BLOCK = 100
MAX_NUMBERS_PER_BLOCK = 10_000_000
# How far out one episode's mean may lie, in its standard errors.
TYPICAL_EXTREME = 2.5
EPISODES_TO_TRUST_SPREAD = 10
TEST_LEVEL = 0.05
# The most extreme 2% of normal outcomes carry 15% of their variance, and of exponential ones 45%.
EXTREME_ROWS, HEAVY_TAIL_SHARES = 0.02, (0.5, 0.8)
# Turns [episodes, resamples] weights into [usable states, resamples] effects.
Draw = Callable[[Array, np.random.Generator], Array]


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

    def mean(self, counts: Array | None = None) -> Array:
        """[groups], or [groups, resamples] for [episodes, resamples] counts. NaN where empty."""
        counts = np.ones(self.weights.shape[1]) if counts is None else counts[: self.n_episodes]
        with np.errstate(invalid="ignore", divide="ignore"):
            return (self.totals @ counts) / (self.weights @ counts)

    @property
    def n_episodes(self) -> int:
        return int(self.weights.shape[1])

    @property
    def episodes(self) -> Array:
        """[groups] How many episodes have rows there."""
        return np.diff(self.weights.indptr)

    def sampler(self, usable: Array, ends: Array, share: Array | float = 1.0) -> Draw:
        """Means with pseudo-observations at `ends`, each with a `share` of an episode's weight."""
        weight = (self.weights.sum(axis=1) / np.maximum(self.episodes, 1) * share)[usable]
        weights = self.weights[usable]
        totals = self.totals[usable]

        def draw(counts: Array, rng: np.random.Generator) -> Array:
            pseudo = rng.gamma(0.5, size=(2, counts.shape[1]))
            counts = counts[: self.n_episodes]
            total = totals @ counts + (weight[:, None] * ends[usable]) @ pseudo
            return total / (weights @ counts + np.outer(weight, pseudo.sum(axis=0)))

        return draw

    def deviations(self) -> sparse.csr_array:
        """[groups, episodes] Each episode's part in the error of the mean."""
        centred = self.totals - sparse.diags_array(np.nan_to_num(self.mean())) @ self.weights
        return sparse.diags_array(1 / np.maximum(self.weights.sum(axis=1), 1e-300)) @ centred


def own_ranges(group: Array, outcome: Array, n_groups: int) -> Array:
    """[groups, 2] The least and the greatest outcome, infinite in a group that has none."""
    own = np.tile([np.inf, -np.inf], (n_groups, 1))
    np.minimum.at(own[:, 0], group, outcome)
    np.maximum.at(own[:, 1], group, outcome)
    return own


def outcome_ends(ranges: Array, possible: Array, n_draws: Array) -> Array:
    """[groups, 2] Each group's own range, moved toward the `possible` while its draws are few."""
    own = np.where(np.isfinite(ranges), ranges, possible)
    pull = DRAWS_TO_TRUST_RANGE / np.maximum(n_draws, DRAWS_TO_TRUST_RANGE)
    # Equal outcomes say nothing of how far a rare one may lie.
    pull[np.ptp(own, axis=1) <= 1e-9 * np.ptp(possible)] = 1
    return own + pull[:, None] * (possible - own)


def tail_weight(residual: Array) -> float:
    """From 0 to 1, how far the log's variance comes from a few extreme outcomes.

    If it does, a state that has shown none of them may merely have been lucky.
    """
    squares = residual**2
    n_extreme = int(EXTREME_ROWS * len(residual))
    if not n_extreme or not squares.any():
        return 0.0
    share = np.partition(squares, -n_extreme)[-n_extreme:].sum() / squares.sum()
    return float(np.interp(share, HEAVY_TAIL_SHARES, (0, 1)))


def pseudo_share(rows_per_episode: Array, n_episodes: Array, spread: Array, ends: Array) -> Array:
    """[groups] The part of an episode's weight that a pseudo-observation gets.

    It stands for one extreme row, and for the episode's other rows together. Those have coins of
    their own, so in a contrast they add up as noise does, by the square root of their number.
    """
    half_range = np.maximum(np.ptp(ends, axis=1) / 2, 1e-300)
    unsure = EPISODES_TO_TRUST_SPREAD / np.maximum(n_episodes, 1)
    reach = np.minimum(1, np.maximum(TYPICAL_EXTREME * spread / half_range, unsure))
    return np.sqrt(1 + (rows_per_episode - 1) * reach**2) / rows_per_episode


def check_bootstrap_size(n_states: int, resamples: int) -> None:
    check_size(n_states * resamples, MAX_STATE_RESAMPLES, "states x resamples", "Lower resamples.")


def intervals(
    draw: Draw, effect: Array, usable: Array, n_episodes: int, options: Options
) -> dict[str, Array]:
    """Standard errors, percentile intervals, and a p-value where the 95% interval holds zero."""
    places = np.flatnonzero(usable)
    resamples = options.resamples
    check_bootstrap_size(len(places), resamples)
    names = ("std_error", "ci_low", "ci_high", "p_value")
    columns = {name: np.full(len(effect), np.nan) for name in names}
    if not places.size:
        return columns
    rng = np.random.default_rng(options.seed)
    most = MAX_NUMBERS_PER_BLOCK
    block = int(np.clip(most // max(n_episodes, len(effect)), 1, RESAMPLES_PER_BLOCK))
    # Single precision halves the one large array, and suffices for departures from the estimate.
    departures = np.empty((len(places), resamples), np.float32)
    with late_progress_bar("Resampling episodes", resamples, show=options.progress) as advance:
        for start in range(0, resamples, block):
            counts = rng.standard_exponential((n_episodes, min(block, resamples - start)))
            departures[:, start : start + block] = draw(counts, rng) - effect[places, None]
            advance(counts.shape[1])
    for start in range(0, len(places), size := max(1, most // resamples)):
        own = places[start : start + size]
        found = _summaries(departures[start : start + size], effect[own], options.level)
        for name, values in zip(names, found, strict=True):
            columns[name][own] = values
    return columns


def _summaries(departures: Array, effect: Array, level: float) -> tuple[Array, ...]:
    draws = departures + effect[:, None]
    tails = [(1 - level) / 2, TEST_LEVEL / 2]
    ends = np.quantile(draws, [*tails, *np.subtract(1, tails)], axis=1, method="weibull")
    # Pseudo-observations pull inward, and could leave out an estimate at the range's very end.
    low, test_low = np.minimum(ends[:2], effect)
    high, test_high = np.maximum(ends[2:], effect)
    beyond = (draws * np.sign(effect)[:, None] <= 0).mean(axis=1)
    holds_zero = (test_low <= 0) & (test_high >= 0)
    p_value = np.where(holds_zero, np.clip(2 * beyond, TEST_LEVEL, 1), 0)
    return draws.std(axis=1, ddof=1), low, high, p_value
