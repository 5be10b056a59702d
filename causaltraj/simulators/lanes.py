"""The one interface to a simulator, and what all vector simulators have in common."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from causaltraj.core.batches import (
    Tensors,
    as_array,
    as_arrays,
    infos_of,
    rows_of,
    stacked,
)
from causaltraj.core.errors import InputError
from causaltraj.core.moments import Observations
from causaltraj.core.types import Array
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.masks import observed_mask
from causaltraj.simulators.signals import IS_NEXT_START, as_infos

FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation")
TERMINATED, TRUNCATED = 1, 2  # a step's flags, which add up


class Transition(NamedTuple):
    """Each has a row for every lane."""

    observations: Any
    rewards: Array
    terminated: Array
    truncated: Array
    infos: Any  # a dict of batches, or a list of dicts


class Lanes(ABC):
    """A lane holds one episode at a time. Each method takes some lanes, in rising order."""

    count: int

    @abstractmethod
    def observations(self, lanes: Array) -> Observations: ...

    @abstractmethod
    def infos(self, lanes: Array) -> list[Any]: ...

    @abstractmethod
    def advance(self, lanes: Array, actions: Array, space: ActionSpace) -> tuple[Array, Any]:
        """One step's rewards and flags. The flags are None if none is set."""

    @abstractmethod
    def last_steps(self, lanes: Array) -> Sequence[tuple[Any, float, Any]]:
        """The last observation, reward and info of episodes that have just ended."""

    def masks(self, lanes: Array) -> Array | None:
        """Of the legal actions, if they come as one array."""
        return None

    def may_tell(self, keys: Sequence[str]) -> bool:
        """Could the last step's infos hold any of these?"""
        return True

    def was_metered(self, lane: int) -> bool:
        """Did a monitor correct a reward of this lane's episode?"""
        return False


class VectorLanes(Lanes):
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
        self._actions: Any = None
        never = np.zeros(self.count, bool)
        return self._arrive(observations, np.zeros(self.count), never, never, infos)

    def step(self, actions: Any, playing: Array) -> Transition:
        """`actions` has a row for every lane. Outside `playing`, they are made legal."""
        actions = self._legal(actions, playing)
        return self._arrive(*self._step(self.tensors.restored(actions), playing))

    def observations(self, lanes: Array) -> Observations:
        return Observations(lanes, None, self.last.observations, self.tensors)

    def infos(self, lanes: Array) -> list[Any]:
        return infos_of(self.last.infos, lanes, self.count)

    def masks(self, lanes: Array) -> Array | None:
        infos = self.last.infos
        masks = infos.get("action_mask") if isinstance(infos, Mapping) else None
        is_array = getattr(masks, "ndim", 0) > 1 and len(masks) == self.count  # type: ignore[arg-type]
        return as_array(masks)[lanes] if is_array else None

    def may_tell(self, keys: Sequence[str]) -> bool:
        infos = self.last.infos
        return not isinstance(infos, Mapping) or any(key in infos for key in keys)

    def advance(self, lanes: Array, actions: Array, space: ActionSpace) -> tuple[Array, Any]:
        rows = lanes if len(lanes) < self.count else slice(None)
        if self._actions is None:  # An idle lane needs an action too.
            self._actions = actions[:1].repeat(self.count, 0)
        self._actions[rows] = actions
        # A copy, since a simulator may clip its actions in place.
        _, rewards, terminated, truncated, _ = self.step(
            space.unflattened_rows(self._actions.copy()), lanes
        )
        flags = (terminated.view(np.uint8) + TRUNCATED * truncated.view(np.uint8))[rows]
        return rewards[rows], flags if flags.any() else None

    def last_steps(self, lanes: Array) -> Sequence[tuple[Any, float, Any]]:
        observations, infos = self.views(lanes)
        return list(zip(observations, self.last.rewards[lanes].tolist(), infos, strict=True))

    def _arrive(self, *signals: Any) -> Transition:
        observations, rewards, terminated, truncated, infos = signals
        self.last = Transition(
            as_arrays(observations),
            self._column(rewards, "rewards", float),
            self._column(terminated, "terminated flags", bool),
            self._column(truncated, "truncated flags", bool),
            as_infos(infos, self.count),
        )
        return self.last

    def _column(self, values: Any, what: str, kind: type) -> Array:
        try:
            column = as_array(values)
            column = column if column.dtype.kind in "biuf" else _numbers(column, kind)
        except (TypeError, ValueError):
            raise InputError(
                f"The simulator gave the {what} {str(values)[:60]}. Give one number for each lane."
            ) from None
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
        infos = self.infos(lanes)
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


def _numbers(cells: Array, kind: type) -> Array:
    """None is no flag, and no finite reward."""
    numbers = cells.astype(float)
    return np.nan_to_num(numbers) if kind is bool else numbers


class LanesAsEnv(gym.Env[Any, Any]):
    """Shows one lane's spaces. A simulator of a single lane is also played through it."""

    def __init__(self, lanes: VectorLanes, is_alone: bool) -> None:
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
