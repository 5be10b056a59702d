"""Finding a rule that holds at some step of the failed episodes, and in few of the others."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import special

from causaltraj.core.types import Array
from causaltraj.models.rules import Condition, Rule, round_threshold

MAX_CONDITIONS = 4
MAX_VALUES = 1000  # of a whole feature, for each to be tried alone
# What a further condition must add to the log likelihood, beyond the log of the features' number.
PENALTY = 2.0
MIN_FAILURES = 3
MAX_ENDINGS = 3
SIGNS_PER_ENDING = 2
MAX_KEPT_NUMBERS = 8000  # of each episode that signs are found on
# An episode's last steps are the failure itself, and no warning of it.
LAST_STEPS, LAST_SHARE = 10, 0.1


def early_length(lengths: Any) -> Any:
    return lengths - np.minimum(LAST_STEPS, np.int64(LAST_SHARE * lengths))


def early_steps(values: Array) -> Array:
    return values[: early_length(len(values))]


def thinned(values: Array) -> Array:
    stride = 1 + values.size // MAX_KEPT_NUMBERS
    return values[::-stride][::-1].copy()


def find_signs(episodes: Sequence[Array], failures: Sequence[str]) -> Iterator[tuple[str, Rule]]:
    """`failures` names each episode's failure, and is empty for one that had none.

    An ending's second sign is sought among the episodes that the first does not flag.
    """
    for label, _ in Counter(filter(None, failures)).most_common(MAX_ENDINGS):
        left = list(range(len(episodes)))
        for _ in range(SIGNS_PER_ENDING):
            failed = np.array([failures[index] == label for index in left])
            if failed.sum() < MIN_FAILURES:
                break
            if (rule := find_sign([episodes[index] for index in left], failed)) is None:
                break
            yield label, rule
            left = [index for index in left if not rule.holds_in(episodes[index]).any()]


def find_sign(episodes: Sequence[Array], failed: Array) -> Rule | None:
    """Greedily, by the likelihood of two failure rates. An episode is [steps, features]."""
    values = np.concatenate(episodes).astype(float)
    episode = np.repeat(np.arange(len(episodes)), list(map(len, episodes)))
    rule = None
    score = float(_log_likelihood(failed.sum(), len(failed)))
    for _ in range(MAX_CONDITIONS):
        inside = (rule or Rule()).holds_in(values)
        candidates = [
            found
            for feature, column in enumerate(values[inside].T)
            for found in _conditions(feature, column, episode[inside], failed)
        ]
        if not candidates:
            break
        best, condition = max(candidates)
        if best < score + PENALTY + math.log(values.shape[1]):
            break
        score = best
        rule = (rule or Rule()).narrowed(condition)
    return rule


def _conditions(
    feature: int, column: Array, episode: Array, failed: Array
) -> Iterator[tuple[float, Condition]]:
    """The best upper tail, lower tail and single value of one feature, each with its score."""
    episode = episode[np.isfinite(column)]
    column = column[np.isfinite(column)]
    if not len(column) or not np.ptp(column):
        return
    starts = np.flatnonzero(np.diff(episode, prepend=-1))
    for sign in (1, -1):
        peaks = np.maximum.reduceat(sign * column, starts)
        order = np.argsort(-peaks, kind="stable")
        peaks = peaks[order]
        scores = _scores(
            np.cumsum(failed[episode[starts]][order]), np.arange(len(order)) + 1, failed
        )
        scores[:-1][np.diff(peaks) == 0] = -np.inf
        best = int(scores[:-1].argmax()) if len(scores) > 1 else 0
        if best + 1 < len(peaks) and np.isfinite(scores[best]):
            threshold = round_threshold(sign * peaks, sign * float(peaks[best : best + 2].mean()))
            bound = {"above" if sign > 0 else "at_most": threshold}
            yield float(scores[best]), Condition(feature, **bound)
    distinct, value = np.unique(column, return_inverse=True)
    if 2 < len(distinct) <= MAX_VALUES and (distinct == distinct.round()).all():
        pairs = np.unique(episode * len(distinct) + value)
        met_in, value = np.divmod(pairs, len(distinct))
        scores = _scores(np.bincount(value, failed[met_in]), np.bincount(value), failed)
        chosen = float(distinct[scores.argmax()])
        yield float(scores.max()), Condition(feature, chosen - 0.5, chosen + 0.5)


def _scores(failures: Array, flagged: Array, failed: Array) -> Array:
    """Minus infinity where the flagged episodes fail no more often than the others."""
    scores = _log_likelihood(failures, flagged)
    scores += _log_likelihood(failed.sum() - failures, len(failed) - flagged)
    return np.where(failures / flagged > failed.mean(), scores, -np.inf)


def _log_likelihood(count: Array, n: Array | int) -> Array:
    return special.xlogy(count, count) + special.xlogy(n - count, n - count) - special.xlogy(n, n)
