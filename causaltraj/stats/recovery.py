"""The share of the reward that a pruned policy recovers, with a paired bootstrap interval."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from causaltraj.core.types import Array
from causaltraj.stats.paired import Gain, t_quantile

RESAMPLES = 1000
MIN_EPISODES = 10  # fewer than for a plain mean, since the two ends show the range of returns
NO_BETTER = (
    "The policy is not clearly better than the default action (mean returns {} and {}), "
    "so there is no reward to recover and only raw returns are given. Check the policy, or "
    "evaluate on more episodes."
)


@dataclass(frozen=True, eq=False)
class Recovery:
    original: Array  # [episodes] returns
    default: Array
    level: float
    seed: int

    @cached_property
    def is_defined(self) -> bool:
        """A ratio means something only if its denominator is clearly above zero."""
        return Gain.by_student(self.original - self.default).is_positive(0.025)

    def of_first(self, episodes: int) -> "Recovery":
        return Recovery(self.original[:episodes], self.default[:episodes], self.level, self.seed)

    def share(self, returns: Array) -> float:
        if not self.is_defined:
            return np.nan
        return float((returns - self.default).mean() / (self.original - self.default).mean())

    def safe_share(self, returns: Array) -> float:
        """The share less its standard error, which allows for a collapse that has not come up."""
        share = self.share(returns)
        lead = self.original - self.default
        if np.isnan(share):
            return share
        residuals = (returns - self.default - share * lead) / lead.mean()
        n = len(returns)
        return share - float(np.sqrt(((residuals**2).sum() + 1) / (n * (n - 1))))

    @cached_property
    def _weights(self) -> Array:
        shape = (RESAMPLES, len(self.original) + 1)
        return np.random.default_rng(self.seed).standard_exponential(shape, np.float32)

    def interval(self, returns: Array) -> tuple[float, float]:
        """Each bound allows for one more episode, with the lowest or the highest known return."""
        if not self.is_defined or len(returns) < MIN_EPISODES:
            return np.nan, np.nan
        share = self.share(returns)
        if any(np.shares_memory(returns, end) for end in (self.original, self.default)):
            return share, share  # 1 or 0, by definition
        lead = self.original - self.default
        known = np.r_[returns, self.original, self.default] - self.default.mean()
        columns = [np.r_[returns - self.default, unseen] for unseen in (known.min(), known.max())]
        gains = np.column_stack([*columns, np.r_[lead, lead.mean()]])
        lowest, highest, bottom = (self._weights @ gains.astype(np.float32)).T
        tails = _widened_tails(self.level, len(returns))
        low = float(np.quantile(lowest / bottom, tails[0]))
        high = float(np.quantile(highest / bottom, tails[1]))
        return min(low, share), max(high, share)


def _widened_tails(level: float, n: int) -> tuple[float, float]:
    """Percentiles that make up for a bootstrap's narrowness with few units, as Student's t does."""
    tail = float(special.ndtr(np.sqrt(n / (n - 1)) * -t_quantile(level, n - 1)))
    return tail, 1 - tail
