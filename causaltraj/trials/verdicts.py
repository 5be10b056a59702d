"""The sequential test of whether a policy is worse than its baseline."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.types import Array
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.stats import sequential
from causaltraj.stats.sequential import BETTER, MAX_PAIRS, NO_WORSE, UNDECIDED, WORSE
from causaltraj.trials.guard import FAILED, Guarded
from causaltraj.trials.paired import PairedTrial, race
from causaltraj.trials.result import TrialResult

LEAD_SHARE, RETURN_SHARE, SPREAD_SHARE = 0.05, 0.05, 0.25
# A plain loop may go through its tasks in blocks, so its first few episodes can mislead.
FIRST_UNPAIRED_LOOK = 1024


class Tolerances(NamedTuple):
    returns: float
    failures: float
    origin: str = ""  # of the first, unless the user set it
    default_return: float = math.nan  # of random play, if that was measured for it


def default_tolerances(
    baseline: Outcomes, default: Outcomes, failures: float, default_words: str
) -> Tolerances:
    """Where random play does very badly, a share of the lead would hide a large loss."""
    own = baseline.returns
    lead = own.mean() - default.returns.mean()
    cap = max(
        (RETURN_SHARE * abs(own.mean()), f"{RETURN_SHARE:.0%} of the baseline's return"),
        (SPREAD_SHARE * own.std(), "a quarter of the standard deviation of the baseline's returns"),
    )
    gap = "lead over" if lead >= 0 else "lag behind"
    of_lead = LEAD_SHARE * abs(lead), f"{LEAD_SHARE:.0%} of the baseline's {gap} {default_words}"
    size, origin = min(of_lead, cap)
    return Tolerances(
        float(f"{size:.3g}"),
        failures,
        f"{origin} in earlier episodes",
        float(default.returns.mean()),
    )


class Measure(NamedTuple):
    """A mean gain with bounds that hold whenever the test stops. For a rate, a fall is a gain."""

    mean: float
    low: float
    high: float
    tolerance: float
    verdict: str


@dataclass(frozen=True, eq=False)
class SequentialTest:
    result: TrialResult
    tolerances: Tolerances

    @cached_property
    def returns(self) -> Measure:
        result = self.result
        known = np.r_[result.before.returns, result.after.returns]
        if len(result) < MAX_PAIRS:  # By then, a fall to random play's level is very rare.
            known = np.r_[known, self.tolerances.default_return]
        bounds = sequential.return_bounds(result.gains, float(np.nanmax(known) - np.nanmin(known)))
        return self._measure(result.gains, bounds, self.tolerances.returns)

    @cached_property
    def rates(self) -> dict[str, Measure]:
        """By the name of each rate that the guard watches."""
        rates = self.result.watch.rates
        n_moved = max(1, len({rate.added.tobytes() for rate in rates if rate.added.any()}))
        return {rate.name: self.rate(rate, n_moved) for rate in rates}

    def rate(self, rate: Guarded, n_rates: int = 1) -> Measure:
        low, high = sequential.rate_bounds(rate.added, n_rates)
        found = self._measure(-rate.added, (-high, -low), self.tolerances.failures)
        is_unknown = found.verdict == BETTER and rate.name != FAILED
        return found._replace(verdict=NO_WORSE) if is_unknown else found

    def _measure(self, gains: Array, bounds: tuple[float, float], tolerance: float) -> Measure:
        pairs = len(gains)
        if self.result.is_one_episode:
            bounds = gains[0], gains[0]
            pairs = MAX_PAIRS
        verdict = sequential.verdict_of(*bounds, tolerance, pairs)
        return Measure(float(gains.mean()), float(bounds[0]), float(bounds[1]), tolerance, verdict)

    @property
    def measured_verdict(self) -> str:
        """As if every episode had come to its own end."""
        measures = self.returns, *self.rates.values()
        return sequential.joint_verdict(*(measure.verdict for measure in measures))

    @property
    def verdict(self) -> str:
        verdict = self.measured_verdict
        return verdict if verdict == WORSE or self.result.is_whole else UNDECIDED


def sequential_test(
    trial: PairedTrial, baseline: Any, policy: Any, pairs: int, tolerances: Tolerances
) -> SequentialTest:
    """Play up to that many pairs, until the verdict is clear or the budget is spent."""

    def tested(result: TrialResult) -> SequentialTest:
        return SequentialTest(trial.without_copies(result), tolerances)

    def in_doubt(results: dict[Any, TrialResult], is_last: bool) -> list[Any]:
        is_open = not is_last and tested(results[policy]).measured_verdict == UNDECIDED
        return [policy] * is_open

    is_paired = trial.rollouts.reproducible.env
    first = sequential.FIRST_LOOK if is_paired else FIRST_UNPAIRED_LOOK
    looks = sequential.looks(pairs, max(first, math.ceil(pairs / 2 ** (sequential.MAX_LOOKS - 1))))
    return tested(race(trial, baseline, [policy], looks, in_doubt)[policy])
