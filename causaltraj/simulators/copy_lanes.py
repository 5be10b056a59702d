"""Copies of a scalar environment as lanes, each of which is reset by itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from causaltraj.core.moments import Observations, by_lane
from causaltraj.core.types import Array
from causaltraj.policies.actions import ActionSpace
from causaltraj.simulators.endings import Endings
from causaltraj.simulators.lanes import TERMINATED, TRUNCATED, Lanes
from causaltraj.simulators.monitors import Witness, is_same_amount, monitored_layer
from causaltraj.simulators.signals import RESET, STEP, as_flag, as_info, as_number, values_of

NUMBERS = (float, int, np.floating)


class CopyLanes(Lanes):
    def __init__(self, count: int, endings: Endings, has_meter: bool) -> None:
        """With `has_meter`, rewards are those that a monitor under the wrappers adds up."""
        self.count = count
        self._endings = endings
        self._has_meter = has_meter
        self._envs: list[Any] = [None] * count
        self._observations: list[Any] = [None] * count
        self._infos: list[Any] = [None] * count
        self._rewards = [0.0] * count
        self._flags = [0] * count
        self._meters: dict[int, Witness] = {}
        self._metered: set[int] = set()
        self._tensors = None

    def reset(self, lane: int, env: Any, seed: int | None) -> None:
        self._envs[lane] = env
        self._metered.discard(lane)
        if self._has_meter:
            self._meters[lane] = Witness.of(monitored_layer(env))
        self._observations[lane], info = values_of("reset", env.reset(seed=seed), RESET)
        self._infos[lane] = as_info(info)
        self._tensors = vars(env.unwrapped).get("simulator_tensors")
        for witness in filter(None, (self._meters.get(lane), self._endings.witness(env))):
            witness.start_episode()

    def observations(self, lanes: Array) -> Observations:
        rows = list(map(self._observations.__getitem__, lanes.tolist()))
        return Observations(lanes, rows, None, self._tensors)

    def infos(self, lanes: Array) -> list[Any]:
        return list(map(self._infos.__getitem__, lanes.tolist()))

    def envs(self, lanes: Array) -> list[Any]:
        return list(map(self._envs.__getitem__, lanes.tolist()))

    def advance(self, lanes: Array, actions: Array, space: ActionSpace) -> tuple[Array, Any]:
        numbers = lanes.tolist()
        rewards = by_lane(numbers, self._step, numbers, space.rows(actions))
        flags = list(map(self._flags.__getitem__, numbers))
        return np.array(rewards, float), np.array(flags) if any(flags) else None

    def _step(self, lane: int, action: Any) -> float:
        result = self._envs[lane].step(action)
        if type(result) is not tuple or len(result) != len(STEP):
            result = values_of("step", result, STEP)
        self._observations[lane], reward, terminated, truncated, info = result
        self._infos[lane] = info if type(info) is dict else as_info(info)
        self._flags[lane] = 0
        if terminated is not False or truncated is not False:
            self._flags[lane] = TERMINATED * as_flag(terminated) + TRUNCATED * as_flag(truncated)
        if not isinstance(reward, NUMBERS):
            reward = as_number(reward)
        if self._has_meter:
            given, reward = reward, self._meters[lane].take_reward()
            if not is_same_amount(given, reward):
                self._metered.add(lane)
        self._rewards[lane] = reward
        return reward

    def last_steps(self, lanes: Array) -> Sequence[tuple[Any, float, Any]]:
        own = lanes.tolist()
        return [(self._observations[n], float(self._rewards[n]), self._infos[n]) for n in own]

    def was_metered(self, lane: int) -> bool:
        return lane in self._metered
