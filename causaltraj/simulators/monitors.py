"""Episode monitors, which hold the true return where outer wrappers clip or scale the rewards."""

import math
from collections.abc import Mapping
from typing import Any

from causaltraj.simulators.environments import is_transparent
from causaltraj.simulators.signals import as_number, last_info
from causaltraj.tasks.recognition import layers

MONITORS = {"RecordEpisodeStatistics", "Monitor"}
MONITORED = (
    "Rewards are those of the environment's episode monitor. What step returns differs from them, "
    "as under a wrapper that clips or scales."
)
PARTLY_MONITORED = (
    'The true return, in info["episode"]["r"], differs from the rewards that step returns, and '
    "some episodes end without it. Put the time limit inside the monitor, or leave out the "
    "wrappers that change the rewards."
)


def monitored_layer(env: Any) -> Any:
    """The layer whose rewards the innermost monitor adds up. None if they are the outer ones."""
    stack = list(layers(env))
    for depth in reversed(range(len(stack) - 1)):
        if any(kind.__name__ in MONITORS for kind in type(stack[depth]).__mro__):
            return None if all(map(is_transparent, stack[:depth])) else stack[depth + 1]
    return None


def reported_return(info: Any) -> float | None:
    """What a monitor of any other kind says at an episode's end."""
    report = last_info(info).get("episode")
    return as_number(report["r"]) if isinstance(report, Mapping) and "r" in report else None


def is_same_amount(ours: float, theirs: float) -> bool:
    """Monitors round their sums, or keep them in single precision."""
    return math.isclose(ours, theirs, rel_tol=1e-4, abs_tol=1e-4)
