"""Finding a rule that holds at some step of the failed episodes, and in few of the others."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import special

from causaltraj.core.types import Array
from causaltraj.models.rule_finder import best_rule
from causaltraj.models.rules import Rule

MAX_CONDITIONS = 4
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
    """By the likelihood of two failure rates. An episode is [steps, features]."""
    episode = np.repeat(np.arange(len(episodes)), list(map(len, episodes)))
    alike = _log_likelihood(failed.sum(), len(failed))

    def objective(rows: Array, bins: Array, first: Array, end: Array) -> Array:
        met = np.zeros((end.max() + 1, len(failed)), np.int16)
        met[bins + 1, episode[rows]] = 1
        met = met.cumsum(axis=0, dtype=np.int16)
        flagged = met[end] > met[first]
        scores = _scores(flagged[:, failed].sum(axis=1), flagged.sum(axis=1), failed)
        return np.maximum(scores, alike)

    rule = best_rule(np.concatenate(episodes), objective, MAX_CONDITIONS)
    return rule if rule.conditions else None


def _scores(failures: Array, flagged: Array, failed: Array) -> Array:
    """Minus infinity where the flagged episodes fail no more often than the others."""
    scores = _log_likelihood(failures, flagged)
    scores += _log_likelihood(failed.sum() - failures, len(failed) - flagged)
    return np.where(failures > failed.mean() * flagged, scores, -np.inf)


def _log_likelihood(count: Array, n: Array | int) -> Array:
    return special.xlogy(count, count) + special.xlogy(n - count, n - count) - special.xlogy(n, n)
