"""How much of a ranking's top would survive another sample of episodes?"""

import warnings
from collections.abc import Callable

import numpy as np

from causaltraj.effects.fit import Diagnostic
from causaltraj.logs.log import Log, resample

NAME = "Ranking stability"
TOP_STATES = 20
MAX_ROWS = 500_000
MIN_RESAMPLES, MAX_RESAMPLES = 4, 20
MIN_OVERLAP = 0.6


def stability_check(
    log: Log, order: list[str], order_of: Callable[[Log, int], list[str]], seed: int
) -> Diagnostic:
    """`order_of` ranks a log's states, given a seed for its ties."""
    top = int(np.clip(len(order) // 3, 1, TOP_STATES))
    affordable = min(MAX_ROWS // len(log.steps), 5000 // len(order))
    count = int(np.clip(affordable, MIN_RESAMPLES, MAX_RESAMPLES))
    rng = np.random.default_rng(seed)
    with warnings.catch_warnings(action="ignore"):
        tops = [
            order_of(resample(log, rng, MAX_ROWS), int(rng.integers(2**31)))[:top]
            for _ in range(count)
        ]
    overlap = float(np.mean([len(set(other) & set(order[:top])) / top for other in tops]))
    verdict = f"Over {count} resamples of the episodes, {overlap:.0%} of the top {top} stay there."
    if top == 1:
        verdict = (
            f"The top state stays there in {overlap:.0%} of {count} resamples of the episodes."
        )
    if overlap < MIN_OVERLAP:
        return Diagnostic(NAME, False, f"{verdict} Read the top as one of many plausible ones.")
    return Diagnostic(NAME, True, verdict)
