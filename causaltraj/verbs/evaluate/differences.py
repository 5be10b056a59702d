"""A policy and its baseline, as the rows of the table and the episodes that lost most."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from causaltraj.trials.guard import Guarded
from causaltraj.trials.result import TrialResult
from causaltraj.trials.verdicts import SequentialTest
from causaltraj.verbs.evaluate.evaluation import LostEpisode
from causaltraj.verbs.evaluate.sample import (
    BASELINE,
    DIFFERENCE,
    FAILED,
    POLICY,
    RETURN,
    by_ending,
    ending_labels,
    row,
    side_rows,
)

LOST_EPISODES = 5


def endings_of(result: TrialResult) -> list[Guarded]:
    """Every ending, and each part of one that the guard watches apart."""
    labels = ending_labels(result.after, result.before)
    before, after = (by_ending(side, labels) for side in (result.before, result.after))
    parts = [rate for rate in result.watch.rates if rate.name not in (FAILED, *labels)]
    return [*(Guarded(name, before[name], after[name]) for name in after), *parts]


def verdict_rows(test: SequentialTest, level: float) -> list[dict[str, Any]]:
    result = test.result
    endings = endings_of(result)
    n = len(result)
    spread = float(result.gains.std(ddof=1)) if n > 1 else np.nan
    rows = [
        *side_rows(POLICY, result.after, {one.name: one.after for one in endings}, level),
        *side_rows(BASELINE, result.before, {one.name: one.before for one in endings}, level),
        row(DIFFERENCE, RETURN, test.returns.mean, test.returns[1:3], n, spread),
    ]
    if not result.watch.is_all_named:
        rows.append(row(DIFFERENCE, FAILED, np.nan, (np.nan, np.nan), n))
    for rate in [*result.watch.rates * result.watch.is_all_named, *endings]:
        fall = test.rates.get(rate.name) or test.rate(rate)
        rows.append(row(DIFFERENCE, rate.name, 0.0 - fall.mean, (-fall.high, -fall.low), n))
    return rows


def lost_most(result: TrialResult) -> list[int]:
    """The episodes that lost most return. Among equals, new failures come first."""
    added = result.steepest.added
    worst = np.lexsort((-added, result.gains))[:LOST_EPISODES]
    return [index for index in worst.tolist() if result.gains[index] < 0 or added[index] > 0]


def lost_episodes(result: TrialResult, seeds: Sequence[int]) -> list[LostEpisode]:
    before, after = result.before, result.after
    return [
        LostEpisode(
            seeds[index],
            float(after.returns[index]),
            float(before.returns[index]),
            after.labels[index],
            before.labels[index],
        )
        for index in (lost_most(result) if seeds else ())
    ]
