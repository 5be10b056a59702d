"""Seeing what an inner layer of an environment signals, before wrappers change it."""

from collections.abc import Callable
from typing import Any

from causaltraj.simulators.signals import as_flag, as_number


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
