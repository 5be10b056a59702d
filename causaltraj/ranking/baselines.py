"""Rankings that know nothing of causes: spectrum-based fault localization, frequency, chance."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from causaltraj.core.errors import warn
from causaltraj.core.types import Array
from causaltraj.effects.state_sums import sum_log
from causaltraj.logs.log import Log
from causaltraj.logs.rows import Rows
from causaltraj.ranking.scores import RankOptions, Scores

ORIENTATIONS = ("mutated", "kept")


class Spectrum(NamedTuple):
    """Per state, the visiting episodes by whether they cover it and are of the sought kind."""

    hits: Array  # covered, sought
    false_alarms: Array  # covered, not sought
    misses: Array  # not covered, sought
    rejections: Array  # not covered, not sought


def _ratio(top: Array, bottom: Array) -> Array:
    return np.divide(top, bottom, out=np.zeros(len(top)), where=bottom > 0)


def ochiai(s: Spectrum) -> Array:
    return _ratio(s.hits, np.sqrt((s.hits + s.misses) * (s.hits + s.false_alarms)))


def tarantula(s: Spectrum) -> Array:
    sought = _ratio(s.hits, s.hits + s.misses)
    return _ratio(sought, sought + _ratio(s.false_alarms, s.false_alarms + s.rejections))


def zoltar(s: Spectrum) -> Array:
    penalty = _ratio(10_000 * s.misses * s.false_alarms, s.hits)
    return _ratio(s.hits, s.hits + s.misses + s.false_alarms + penalty)


def wong2(s: Spectrum) -> Array:
    return s.hits - s.false_alarms


def spectrum(rows: Rows, passed: Array, orientation: str) -> Spectrum:
    """An episode counts as mutating a state if it took the default there at least once."""

    def count(episodes: Array) -> tuple[Array, Array]:
        mutated = rows.episodes_per_state(episodes[rows.episode] & ~rows.followed)
        return 1.0 * rows.episodes_per_state(episodes[rows.episode]) - mutated, 1.0 * mutated

    (kept_pass, mutated_pass) = count(passed)
    (kept_fail, mutated_fail) = count(~passed)
    if orientation == "mutated":
        return Spectrum(mutated_fail, mutated_pass, kept_fail, kept_pass)
    return Spectrum(kept_pass, kept_fail, mutated_pass, mutated_fail)


def even_threshold(returns: Array) -> float:
    """The return that, as the least one to pass, splits the episodes most evenly."""
    values, counts = np.unique(returns, return_counts=True)
    failing = np.cumsum(counts) - counts
    return float(values[np.abs(2 * failing - len(returns)).argmin()])


def passing(log: Log, threshold: float | None) -> tuple[float, Array, str]:
    """The threshold, the episodes that pass it, and the note that says so."""
    returns = log.rows.episode_returns()
    threshold = even_threshold(returns) if threshold is None else threshold
    # A printed threshold, typed back in, must pass the episodes whose sum rounds just below it.
    passed = returns >= threshold - 1e-9 * abs(threshold)
    note = f"Pass threshold {threshold:.10g}: {passed.sum():,} of {len(passed):,} episodes pass."
    return threshold, passed, note


def sbfl(formula: Callable[[Spectrum], Array], log: Log, options: RankOptions) -> Scores:
    orientation = options.variant or "mutated"
    _, passed, note = passing(log, options.pass_threshold)
    if passed.all() or not passed.any():
        warn(f"{note} SBFL needs both passing and failing episodes to say anything.")
    scores = formula(spectrum(log.rows, passed, orientation))
    return Scores(log.rows.keys, scores, f"{formula.__name__}:{orientation}", (note,))


def frequency(log: Log, options: RankOptions) -> Scores:
    found = sum_log(log, _episodes_met, options)
    return Scores(found.keys.to_numpy(), 1.0 * found.sums["met"], "frequency")


def _episodes_met(log: Log) -> dict[str, Array]:
    return {"met": log.rows.episodes_per_state(log.rows.fork == 0)}


def random(log: Log, options: RankOptions) -> Scores:
    keys = log.rows.keys
    return Scores(keys, np.random.default_rng([options.seed, 1]).random(len(keys)), "random")
