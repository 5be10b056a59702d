"""The one interface to a simulator that steps many lanes at once."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from causaltraj.core.batches import as_array, infos_of, map_leaves, rows_of, stacked, with_rows
from causaltraj.core.errors import InputError
from causaltraj.core.tensors import Tensors
from causaltraj.core.types import Array
from causaltraj.policies.masks import observed_mask
from causaltraj.simulators.signals import IS_NEXT_START

FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation")


class Transition(NamedTuple):
    """Each has a row for every lane."""

    observations: Any
    rewards: Array
    terminated: Array
    truncated: Array
    infos: Any  # a dict of batches, or a list of dicts


class Lanes(ABC):
    """A reset starts an episode in every lane, and only that episode counts.

    What a lane does after its end is ignored. So the step that resets it belongs to no episode,
    and short episodes are no more frequent than long ones.
    """

    are_independent = False  # known to share no random draws
    shows_last_observation = True  # in an episode's last step, and not the next one's first

    def __init__(self, count: int, spaces: Sequence[Any], time_limit: int | None) -> None:
        self.count = count
        self.observation_space, self.action_space = spaces
        self.time_limit = time_limit
        self.tensors = Tensors()

    @abstractmethod
    def _reset(self, seed: int | None, options: Any) -> tuple[Any, Any]: ...

    @abstractmethod
    def _step(self, actions: Any, playing: Array) -> Sequence[Any]: ...

    def close_with(self, close: Callable[[], Any]) -> None:
        """Some simulators open only once in a process, so one serves until nothing needs it."""
        self.close = weakref.finalize(self, close)

    def reset(self, seed: int | None, options: Any) -> Transition:
        observations, infos = self._reset(seed, options)
        self.tensors.note(observations)
        never = np.zeros(self.count, bool)
        return self._arrive(observations, np.zeros(self.count), never, never, infos)

    def step(self, actions: Any, playing: Array) -> Transition:
        """`actions` has a row for every lane. Outside `playing`, they are made legal."""
        actions = self._legal(actions, playing)
        return self._arrive(*self._step(self.tensors.restored(actions), playing))

    def _arrive(self, *signals: Any) -> Transition:
        observations, rewards, terminated, truncated, infos = signals
        self.last = Transition(
            map_leaves(as_array, observations),
            self._column(rewards, "rewards", float),
            self._column(terminated, "terminated flags", bool),
            self._column(truncated, "truncated flags", bool),
            infos,
        )
        return self.last

    def _column(self, values: Any, what: str, kind: type) -> Array:
        column = as_array(values)
        if column.size != self.count:
            raise InputError(
                f"The simulator has {self.count:,} lanes, but gave {what} of the shape "
                f"{column.shape}. Give one for each lane."
            )
        return column.reshape(self.count).astype(kind)

    def _legal(self, actions: Any, playing: Array) -> Any:
        if len(playing) == self.count or not isinstance(self.action_space, gym.spaces.Discrete):
            return actions
        infos = self.last.infos
        if isinstance(infos, Mapping):
            masks = infos.get("action_mask")
        else:
            masks = [info.get("action_mask") for info in infos]
            masks = None if any(mask is None for mask in masks) else masks
        masks = observed_mask(self.last.observations) if masks is None else masks
        if masks is None:
            return actions
        masks = as_array(masks).astype(bool)
        start = self.action_space.start
        is_kept = masks[np.arange(self.count), actions - start]
        is_kept[playing] = True
        return np.where(is_kept, actions, start + masks.argmax(axis=1))

    def views(self, lanes: Array) -> tuple[list[Any], list[dict[str, Any]]]:
        """These lanes' observations and infos. Where an episode has just ended, its last ones."""
        observations = rows_of(self.last.observations, lanes)
        infos = infos_of(self.last.infos, lanes, self.count)
        for row in np.flatnonzero((self.last.terminated | self.last.truncated)[lanes]):
            info = infos[row]
            kept = [info[key] for key in FINAL_OBSERVATION_KEYS if info.get(key) is not None]
            if isinstance(info.get("final_info"), Mapping):
                # A monitor around the whole simulator reports beside the lane's own info.
                monitored = {key: info[key] for key in ("episode",) if key in info}
                infos[row] = monitored | info["final_info"]
            if kept:
                observations[row] = kept[0]
            elif not self.shows_last_observation:
                infos[row][IS_NEXT_START] = True
        return observations, infos

    def whole_batch(self, lanes: Array, observations: Sequence[Any]) -> Any:
        """Every lane's observation in its own row, where these lanes are shown those given."""
        return with_rows(self.last.observations, lanes, stacked(observations))


class LanesAsEnv(gym.Env[Any, Any]):
    """Shows one lane's spaces. A simulator of a single lane is also played through it."""

    def __init__(self, lanes: Lanes, is_alone: bool) -> None:
        self.simulator_lanes = lanes
        self.simulator_tensors = lanes.tensors
        self.is_alone = is_alone
        self.observation_space = lanes.observation_space
        self.action_space = lanes.action_space
        self._first = np.arange(1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self.simulator_lanes.reset(seed, options)
        (observation,), (info,) = self.simulator_lanes.views(self._first)
        return observation, info

    def step(self, action: Any) -> Any:
        _, rewards, terminated, truncated, _ = self.simulator_lanes.step(
            stacked([action]), self._first
        )
        (observation,), (info,) = self.simulator_lanes.views(self._first)
        return observation, rewards[0], terminated[0], truncated[0], info

    def close(self) -> None:
        if self.is_alone:
            self.simulator_lanes.close()
