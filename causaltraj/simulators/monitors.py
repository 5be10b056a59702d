"""What inner layers of an environment signal: a monitor's true return, or a task's own end."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from causaltraj.simulators.environments import is_transparent
from causaltraj.simulators.signals import as_flag, as_number, last_info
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


class Witness:
    """Takes the place of one layer's `step`. A wrapper there would hide the layer's attributes."""

    def __init__(self, step: Callable[[Any], Any]) -> None:
        self._step = step
        self.start_episode()

    @classmethod
    def of(cls, layer: Any) -> "Witness":
        if not isinstance(layer.step, cls):
            layer.step = cls(layer.step)
        return layer.step

    def start_episode(self) -> None:
        self.last: tuple[Any, Any, Any] = 0.0, False, False  # reward, terminated, truncated
        self.has_terminated = False
        self._rewards: list[Any] = []

    def __call__(self, action: Any) -> Any:
        result = self._step(action)
        self.last = result[1:4]
        self._rewards.append(result[1])
        self.has_terminated |= result[2] is not False and as_flag(result[2])
        return result

    def take_reward(self) -> float:
        """All that was paid since the last call."""
        total = sum(map(as_number, self._rewards))
        self._rewards.clear()
        return float(total)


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
