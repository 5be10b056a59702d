"""The coins and the log behind a vector recorder, whichever library steps the copies."""

import copy
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, cast

import gymnasium as gym
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from causaltraj.core import limits
from causaltraj.core.batches import as_arrays, rows_of
from causaltraj.core.errors import InputError, warn
from causaltraj.core.files import write_atomically
from causaltraj.core.moments import LazyList, Observations
from causaltraj.core.text import counted
from causaltraj.core.types import AnyPath, Array
from causaltraj.logs.parts import Part
from causaltraj.logs.settings import Setup, SystemOptions
from causaltraj.logs.streams import DEFAULT_DRAW
from causaltraj.policies.masks import observed_mask, stacked_masks
from causaltraj.recording.episodes import NONE, Columns, RunningEpisodes
from causaltraj.recording.opening import SECONDS_BETWEEN_PARTS, open_recording
from causaltraj.rollout.parts import PartBuilder, observation_layouts
from causaltraj.rollout.system import Interface
from causaltraj.simulators.environments import own_kwargs, own_max_steps
from causaltraj.states.abstractions import Bins, continuous_names, split_continuous
from causaltraj.tasks.names import observation_names

MAX_PILOT_ROWS = 5000
LEFT_OVER = "left-over"
PILOT_STEPS = 200
VECTOR_KWARGS = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers", "max_episode_steps")


class VectorExperiment:
    def __init__(
        self,
        single: Any,
        name: str,
        size: int,
        out: AnyPath,
        options: SystemOptions,
        asked: tuple[str, float, int | None],
        pilot: Callable[[int], list[Any]],
    ) -> None:
        """`single` stands for one copy.

        `pilot` gives batches of observations from random play, and then leaves the copies seeded
        with its argument.
        """

        def fit_bins(interface: Interface, setup: Setup) -> Bins:
            batches = pilot((setup.experiment.seed or 0) % 2**31)
            return _fitted(cast(Bins, interface.abstraction), batches, size, single)

        recording = open_recording(single, name, out, options, asked, fit_bins)
        self._writer, self._setup, interface, self._turn_at = recording
        self._interface = interface
        self._size = size
        # A resumed log goes on with other coins than it began with.
        self._rng = np.random.default_rng(
            [self._setup.experiment.seed or 0, self._writer.n_episodes]
        )
        self._builder = PartBuilder(replace(interface, is_grid=False))
        self._episodes = RunningEpisodes(size)
        self._last = interface.default.space.lowest(size)
        self._written_at = time.monotonic()
        self._held_before = 0
        self._seen: Columns = {}
        self.observed_masks: Any = None
        self._is_closed = False

    @property
    def needs_masks(self) -> bool:
        return self._interface.default.masked

    def restart(self, observations: Any) -> None:
        """All copies were reset, whether or not their episodes had ended."""
        if self._is_closed:
            raise InputError("The recorder is closed. Make a new one, which extends the log.")
        self._settle()
        layouts = observation_layouts(self._interface, _as_lanes(observations, self._size)[0])
        self._writer.start(replace(self._setup, provenance=layouts))
        self.see(observations, np.ones(self._size, bool))

    def see(self, observations: Any, are_new: Array) -> None:
        """The observations for the next actions, and the copies in which they begin an episode."""
        if are_new.any():
            self._episodes.begin(are_new)
        self.observed_masks = copy.deepcopy(observed_mask(observations))
        turn = self._turn = self._turn_at(_as_lanes(observations, self._size))
        turn.infos = LazyList(self._size, lambda: [{}] * self._size)
        turn.envs = LazyList(self._size, lambda: [None] * self._size)
        self._seen = self._builder.watch(turn)

    def choose(self, actions: Any, masks: Any) -> tuple[Array, Array]:
        """The actions to take, and where they are the policy's."""
        if not self._seen or self._is_closed:
            raise InputError("No episode is under way. Call reset() before step().")
        if self.needs_masks and masks is None:
            raise InputError("action_mask needs info['action_mask'] or the method action_masks().")
        turn = self._turn
        turn.own = self._checked(actions)
        turn.masks = masks if masks is None else stacked_masks(rows_of(masks, turn.seen.lanes))
        turn.steps = self._episodes.step
        turn.last = self._last
        turn.draws = self._rng.random((self._size, DEFAULT_DRAW + self._last[0].size))
        choice = turn.choose()
        self._last = choice.action
        self._chosen = choice._asdict() | {"propensity": choice.propensity + np.zeros(self._size)}
        return choice.action.copy(), choice.followed.copy()

    def _checked(self, actions: Any) -> Array:
        space = self._interface.default.space
        with suppress(TypeError, ValueError):
            return space.checked(np.asarray(actions), self._size)
        raise InputError(
            f"The actions must be one for each of {self._size:,} copies, of the space {space}."
        )

    def record(self, rewards: Any, terminated: Any, truncated: Any) -> str | None:
        """Gives a message if an episode had to be left out."""
        rewards = np.array(rewards, float).reshape(self._size)
        is_bad = ~np.isfinite(rewards) & (self._episodes.number != NONE)
        ends = {"terminated": np.array(terminated, bool), "truncated": np.array(truncated, bool)}
        self._episodes.add({**self._seen, **self._chosen, "reward": rewards, **ends}, is_bad)
        is_full = self._episodes.n_held > 2 * self._held_before + limits.ROWS_PER_CHUNK
        if is_full or is_bad.any() or time.monotonic() - self._written_at > SECONDS_BETWEEN_PARTS:
            self._write(self._episodes.take_settled())
        if not is_bad.any():
            return None
        return (
            f"Copy {is_bad.argmax()} gave the reward {rewards[is_bad][0]}, which is not a finite "
            "number. That episode is left out, and the recorder can go on."
        )

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            with closing(self._writer):
                self._settle()

    def _settle(self) -> None:
        self._write(self._episodes.take_settled(is_last=True))
        if (rest := self._episodes.take_rest()) is None or self._writer.folder is None:
            return
        folder = self._writer.folder / LEFT_OVER
        path = folder / f"{len(list(folder.glob('*.parquet'))) + 1}.parquet"
        part = self._part(rest)
        sink = pa.BufferOutputStream()
        pq.write_table(part.steps, sink, compression="zstd")
        write_atomically(path, bytes(sink.getvalue()))
        if len(part.episodes) > self._writer.n_episodes / 10:
            warn(
                f"The log has {counted(self._writer.n_episodes, 'episode')}. Another "
                f"{len(part.episodes):,} ended, but began after one that never did, so they are "
                f"shorter than is typical. They are kept apart, in {path}. A longer run leaves a "
                "smaller share out."
            )

    def _write(self, columns: Columns | None) -> None:
        if columns is not None:
            self._writer.append(self._part(columns))
        self._written_at = time.monotonic()
        self._held_before = self._episodes.n_held

    def _part(self, columns: Columns) -> Part:
        episode = self._writer.n_episodes + pd.factorize(columns["episode"])[0]
        numbers = np.arange(episode[0], episode[-1] + 1)
        episodes = {
            "episode": numbers,
            "seed": pa.nulls(len(numbers), pa.int64()),
            "layout": pa.nulls(len(numbers), pa.string()),
            "cut_short": np.zeros(len(numbers), bool),
        }
        return self._builder.part_of(columns | {"episode": episode}, episodes)


def _as_lanes(observations: Any, size: int) -> Observations:
    return Observations(np.arange(size), whole=as_arrays(observations))


def _fitted(bins: Bins, batches: list[Any], size: int, single: Any) -> Bins:
    # An odd stride does not dwell on a few copies.
    places = range(0, len(batches) * size, 2 * (len(batches) * size // MAX_PILOT_ROWS // 2) + 1)
    seen = [_as_lanes(batches[place // size], size)[place % size] for place in places]
    names = observation_names(single) or continuous_names(seen[0])
    return bins.fit([split_continuous(observation)[0] for observation in seen], names)


class _Spaces(gym.Env[Any, Any]):
    """Stands for one copy where only its spaces are known."""

    def __init__(self, spaces: tuple[Any, Any]) -> None:
        self.observation_space, self.action_space = spaces


def open_experiment(
    spec: Any,
    is_changed: bool,
    name: str,
    spaces: tuple[Any, Any],
    size: int,
    out: AnyPath,
    options: dict[str, Any],
    pilot: Callable[[int], list[Any]],
) -> VectorExperiment:
    """One of Gymnasium's own tasks is made once more, for the names of its numbers and actions."""
    asked = options.pop("design"), options.pop("mutation_rate"), options.pop("seed")
    single: Any = _Spaces(spaces)
    if spec is not None:
        name = spec.id
        single.spec = copy.copy(spec)
        single.spec.kwargs = {k: v for k, v in spec.kwargs.items() if k not in VECTOR_KWARGS}
        single.spec.max_episode_steps = spec.kwargs.get("max_episode_steps", spec.max_episode_steps)
    system = SystemOptions(
        **options, env_kwargs=own_kwargs(single), max_steps=own_max_steps(single)
    )
    if spec is not None and not is_changed and str(spec.entry_point).startswith("gymnasium.envs."):
        stock = gym.make(spec.id, **system.env_kwargs)
        single = stock if (stock.observation_space, stock.action_space) == spaces else single
    with closing(single):
        return VectorExperiment(single, name, size, out, system, asked, pilot)
