"""Racing: the episodes double for the candidates that are still in doubt."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from causaltraj.trials.paired import PairedTrial
from causaltraj.trials.result import TrialResult

# Takes the results by candidate, and whether no more will come. Gives the candidates that go on.
Judge = Callable[[dict[Any, TrialResult], bool], Sequence[Any]]


def race(
    trial: PairedTrial,
    baseline: Any,
    candidates: Sequence[Any],
    looks: Iterable[int],
    judge: Judge,
    allowance: float = math.inf,
) -> dict[Any, TrialResult]:
    """Each candidate's last result. `looks` are the numbers of episodes at which to judge."""
    budget = trial.rollouts.budget
    stop = budget.spent + allowance
    looks = sorted(set(map(trial.rounded, looks)))
    results: dict[Any, TrialResult] = {}
    for count in looks:
        found = trial.compare(baseline, candidates, count, stop - budget.spent)
        latest = dict(zip(candidates, found, strict=True))
        results |= latest
        is_last = len(found[0]) < count or count == looks[-1]
        candidates = judge(latest, is_last)
        if is_last or not candidates:
            break
    return results
