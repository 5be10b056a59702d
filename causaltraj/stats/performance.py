"""How well a policy does, in the one form that every verb reports it."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from causaltraj.core.text import RARE, one_in, percent, rate_words, told_apart
from causaltraj.core.types import Array
from causaltraj.stats.intervals import MIN_EPISODES, mean_interval, rate_interval

BOUNDS_AND_FAILURES = ("return_low", "return_high", "failed", "failed_low", "failed_high")
TOO_FEW = "too few episodes for a range"


@dataclass(frozen=True)
class Performance:
    """The failure rate is NaN unless every ending is known to be a failure or not."""

    mean_return: float = math.nan
    return_low: float = math.nan
    return_high: float = math.nan
    failed: float = math.nan
    failed_low: float = math.nan
    failed_high: float = math.nan
    episodes: int = 0

    @classmethod
    def of(cls, returns: Array, failed: Array, level: float) -> Self:
        """`failed` is 1 or 0 for each episode, or NaN where that is not known."""
        n = len(returns)
        if not n:
            return cls()
        rate = (math.nan,) * 3
        if not np.isnan(failed).any():
            count = int(failed.sum())
            rate = count / n, *rate_interval(count, n, level)
        return cls(float(returns.mean()), *mean_interval(returns, level), *rate, n)

    def bounds_and_failures(self) -> dict[str, float]:
        """The columns that a table adds to its `mean_return`."""
        return {name: getattr(self, name) for name in BOUNDS_AND_FAILURES}

    @property
    def return_text(self) -> str:
        text = estimate_text(self.mean_return, self.return_low, self.return_high)
        is_too_few = 0 < self.episodes < MIN_EPISODES and math.isnan(self.return_low)
        return f"{text} ({TOO_FEW})" if is_too_few else text

    @property
    def mean_text(self) -> str:
        """With the digits that `return_text` has."""
        return self.return_text.partition(" ")[0]

    @property
    def failed_text(self) -> str:
        return rate_text(self.failed, self.failed_low, self.failed_high)


def estimate_text(value: float, low: float, high: float) -> str:
    if not low < high:
        return told_apart(value)[0]
    return "{} ({} to {})".format(*told_apart(value, low, high))


def rate_text(rate: float, low: float, high: float) -> str:
    if not low < high:
        return rate_words(rate)
    if not rate and high < RARE and not low:
        return f"0% (at most {one_in(high)})"
    texts = list(map(one_in if 0 < rate < RARE and low > 0 else percent, (rate, low, high)))
    if texts[1] == texts[2] and rate >= RARE:  # Very many episodes
        texts = [f"{value:.2%}" for value in (rate, low, high)]
    return "{} ({} to {})".format(*texts)


def change_text(before: Performance, after: Performance, has_ranges: bool = True) -> str:
    """To follow words such as "With the patches,"."""
    returns = [before.return_text, after.return_text]
    rates = [before.failed_text, after.failed_text]
    if not has_ranges:
        returns = [before.mean_text, after.mean_text]
        rates = [rate_words(before.failed), rate_words(after.failed)]
    if returns[0] == returns[1] or not (
        before.return_low < before.return_high or after.return_low < after.return_high
    ):
        returns = told_apart(before.mean_return, after.mean_return)
        returns[1] += f" ({TOO_FEW})" * (has_ranges and 0 < after.episodes < MIN_EPISODES)
    text = "the mean return goes from {} to {}".format(*returns)
    if not math.isnan(before.failed + after.failed):
        text += ", and the failure rate from {} to {}".format(*rates)
    return text


def failure_cost(returns: Array) -> float:
    """What a search charges for a failure, on top of the return that it loses."""
    return 2 * float(returns.std()) if len(returns) else 0.0


def failing_words(own: Performance) -> str:
    """To follow words such as "it returns 200"."""
    if math.isnan(own.failed):
        return ""
    if not own.failed:
        return f", with no failure in {own.episodes:,} episodes"
    return f" and fails in {share_of_episodes(own.failed)}"


def share_of_episodes(rate: float) -> str:
    return f"{one_in(rate)} episodes" if 0 < rate < RARE else f"{percent(rate)} of episodes"
