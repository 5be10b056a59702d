"""The endings that a log can tell apart, and those whose rate a patch must not raise."""

from collections.abc import Sequence

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.reading import cells
from causaltraj.core.text import listed
from causaltraj.core.types import Array
from causaltraj.logs.log import Log, column
from causaltraj.stats.paired import Gain

ERROR_RATE = 0.001  # of calling an ending good
FAILED, TRUNCATED = "failed", "truncated"
# A table's columns, and the value that means failure.
FLAGS = {"failed": True, "is_success": False, "success": False}
SIGNS = np.array([" with no reward", " with a positive reward", " with a negative reward"])


def ending_labels(log: Log) -> Array:
    """Per episode. Where all terminate at the same step, that is no ending of its own."""
    rows = log.rows
    for name in (name for name in FLAGS if name in log.steps):
        flags = cells.flags(log.steps[name].iloc[rows.source[rows.last]]).to_numpy()
        return np.where(flags == FLAGS[name], FAILED, "succeeded")
    steps = rows.step[rows.last]
    is_early = steps < steps.max()
    if "terminated" in log.steps:
        has_terminated = column(log, "terminated")[rows.last]
        is_early = has_terminated if is_early.any() or not has_terminated.all() else is_early
    signs = SIGNS[np.sign(rows.reward[rows.last]).astype(int)]
    return np.where(is_early, np.char.add("terminated", signs), TRUNCATED)


def guarded_endings(
    labels: Array, returns: Array, failures: Sequence[str] | None
) -> dict[str, Array]:
    """By name, their episodes. An ending counts unless its episodes return clearly more."""
    kinds = np.unique(labels).tolist()
    if failures is not None:
        named = {name: np.char.startswith(labels, name) for name in failures}
        for name in (name for name, own in named.items() if own.all() or not own.any()):
            raise InputError(
                f"{'Every' if named[name].all() else 'No'} episode of the log ends as {name!r}, so "
                f"that tells no failures apart. Its endings are {listed(kinds)}."
            )
        return named
    if FAILED in kinds or len(kinds) < 2:
        return {FAILED: labels == FAILED} if FAILED in kinds else {}

    def is_good(kind: str) -> bool:
        return Gain.by_welch(returns[labels != kind], returns[labels == kind]).is_positive(
            ERROR_RATE
        )

    # However well its episodes did before, an end that is punished where another is not is bad.
    has_rival = sum(kind.startswith("terminated") for kind in kinds) > 1
    bad = [kind for kind in kinds if (has_rival and kind.endswith(SIGNS[-1])) or not is_good(kind)]
    # A time-out in place of a crash is no harm, so time-outs count with the other bad ends.
    groups = [bad if kind == TRUNCATED else [kind] for kind in bad]
    return {" or ".join(group): np.isin(labels, group) for group in groups if group != kinds}
