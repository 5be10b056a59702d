"""Paired tests: the mean difference between two ways of playing the same episodes."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from causaltraj.core.types import Array
from causaltraj.stats.randomization import p_values, sign_coins


class Gain(NamedTuple):
    mean: float
    std_error: float
    p_value: float  # two-sided
    episodes: int  # one more than the degrees of freedom

    @classmethod
    def by_student(cls, differences: Array, effective_episodes: int | None = None) -> Self:
        """The paired t-test. Where few episodes carry the information, give their number."""
        n = len(differences)
        if n < 2:
            return cls(float(differences.sum()), math.inf, 1.0, n)
        mean = float(differences.mean())
        error = float(differences.std(ddof=1) / math.sqrt(n))
        n = effective_episodes or n
        p_value = 2 * special.stdtr(n - 1, -abs(mean) / error) if error else mean == 0
        return cls(mean, error, float(p_value), n)

    @classmethod
    def by_welch(cls, before: Array, after: Array) -> Self:
        """For episodes that are not paired."""
        sides = cls.by_student(before), cls.by_student(after)
        mean = sides[1].mean - sides[0].mean
        error = math.hypot(*(side.std_error for side in sides))
        if not 0 < error < math.inf:
            return cls(mean, error, float(mean == 0 or error > 0), min(len(before), len(after)))
        degrees = int(error**4 / sum(side.std_error**4 / (side.episodes - 1) for side in sides))
        degrees = max(degrees, 1)
        return cls(mean, error, float(2 * special.stdtr(degrees, -abs(mean) / error)), degrees + 1)

    @classmethod
    def of(cls, differences: Array) -> Self:
        """The p-value is the larger of Student's and a sign-flip test's.

        The second holds where only a few episodes differ at all.
        """
        gain = cls.by_student(differences)
        if gain.p_value == 1:
            return gain
        scaled = differences / np.abs(differences).max()
        signs = sign_coins(np.zeros(len(scaled), int), scaled, 1)
        return gain._replace(p_value=max(gain.p_value, float(p_values(signs)[0])))

    def is_positive(self, error_rate: float) -> bool:
        """By the one-sided test."""
        return self.mean > 0 and self.p_value / 2 < error_rate

    def interval(self, level: float) -> tuple[float, float]:
        if self.episodes < 2:
            return math.nan, math.nan
        margin = t_quantile(level, self.episodes - 1) * self.std_error
        return self.mean - margin, self.mean + margin


def t_quantile(level: float, degrees: float) -> float:
    """The half width of Student's interval, in standard errors."""
    return float(special.stdtrit(degrees, (1 + level) / 2))


def t_test(estimate: Any, std_error: Any, degrees: Any, level: float) -> dict[str, Any]:
    """Student's interval and two-sided test as a result's columns, for numbers or for arrays."""
    margin = special.stdtrit(degrees, (1 + level) / 2) * std_error
    with np.errstate(invalid="ignore", divide="ignore"):
        p_value = 2 * special.stdtr(degrees, -np.abs(estimate) / std_error)
    bounds = {"ci_low": estimate - margin, "ci_high": estimate + margin}
    return {"std_error": std_error, **bounds, "p_value": p_value}


def cautious_half_width(differences: Array, span: float, level: float) -> float:
    """Student's, with half an observation at each end of the range: equal values prove little."""
    n = len(differences)
    squares = np.sum((differences - differences.mean()) ** 2) + span**2
    return t_quantile(level, n) * math.sqrt(squares / (n * (n + 1)))
