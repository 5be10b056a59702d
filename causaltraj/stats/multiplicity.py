"""Adjusting p-values for the number of tests."""

import numpy as np

from causaltraj.core.types import Array

DISCOVERY_LEVEL = 0.05


def bonferroni(p_value: float, n_tests: int) -> float:
    return min(1.0, n_tests * p_value)


def holm(p: Array) -> Array:
    """Holm's step-down adjustment. That of statsmodels collects garbage for half a second."""
    ascending = np.argsort(p)
    adjusted = np.maximum.accumulate(p[ascending] * np.arange(len(p), 0, -1)).clip(max=1)
    return adjusted[np.argsort(ascending)]


def q_values(p: Array) -> Array:
    """Benjamini and Hochberg's adjustment over the states that have a p-value."""
    tested = np.flatnonzero(np.isfinite(p))
    descending = tested[np.argsort(-p[tested], kind="stable")]
    ranks = np.arange(len(tested), 0, -1)
    q = np.full(len(p), np.nan)
    q[descending] = np.minimum.accumulate(p[descending] * (len(tested) / ranks)).clip(max=1)
    return q
