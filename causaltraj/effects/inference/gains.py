"""The mean of paired differences between two ways of playing the same episodes."""

import math
from typing import NamedTuple, Self

import numpy as np
from scipy import stats

from causaltraj.core.types import Array
from causaltraj.effects.inference.randomization import Coins, p_values


class Gain(NamedTuple):
    mean: float
    std_error: float
    p_value: float
    episodes: int

    @classmethod
    def of(cls, differences: Array) -> Self:
        """The p-value is the larger of Student's and a sign-flip test's.

        The second holds where only a few episodes differ at all.
        """
        n = len(differences)
        if n < 2:
            return cls(float(differences.sum()), math.inf, 1.0, n)
        mean, error = float(differences.mean()), float(differences.std(ddof=1) / math.sqrt(n))
        sizes = np.abs(differences)
        if not sizes.any():
            return cls(0.0, 0.0, 1.0, n)
        signs = Coins(
            np.zeros(n, int), sizes / sizes.max(), np.full(n, 0.5), differences > 0, 1, False
        )
        student = 2 * stats.t.sf(abs(mean) / error, n - 1) if error else 0
        return cls(mean, error, float(max(student, p_values(signs)[0])), n)

    def interval(self, level: float) -> tuple[float, float]:
        if self.episodes < 2:
            return math.nan, math.nan
        margin = float(stats.t.ppf((1 + level) / 2, self.episodes - 1) * self.std_error)
        return self.mean - margin, self.mean + margin
