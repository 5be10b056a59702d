"""The coins and the log behind a vector recorder, whichever library steps the copies."""

import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from causaltraj.core import limits
from causaltraj.core.batches import as_array, as_arrays, infos_of, objects
from causaltraj.core.errors import InputError, warn
from causaltraj.core.files import write_atomically
from causaltraj.core.moments import LazyList, Observations
from causaltraj.core.text import counted
from causaltraj.core.types import Array
from causaltraj.logs.observations import feature_names
from causaltraj.logs.parts import Part, seed_columns
from causaltraj.logs.schema import STEP_FEATURES
from causaltraj.logs.store import LogWriter
from causaltraj.logs.streams import DEFAULT_DRAW
from causaltraj.recording.copies import Copies
from causaltraj.recording.episodes import NONE, Columns, RunningEpisodes
from causaltraj.recording.opening import (
    SECONDS_BETWEEN_PARTS,
    open_recording,
    options_text,
    start_log,
)
from causaltraj.recording.rewards import true_rewards
from causaltraj.recording.twins import stack_of
from causaltraj.rollout.parts import PartBuilder
from causaltraj.simulators.signals import nan_row, nan_warning
from causaltraj.states.choice import has_floats
from causaltraj.states.features import UNEVEN

LEFT_OVER = "left-over"


class VectorExperiment:
    """Its caller tells it of each `restart` and step, and has it `see` what followed them."""

    def __init__(self, copies: Copies, size: int, given: Mapping[str, Any]) -> None:
        """`given` holds the arguments of `VectorRecorder` by name."""
        single = copies.single
        played = single if copies.is_shown_as_it_is else copies.envs
        given = {**given, **copies.options}
        recording = open_recording(single, copies.name, given, played, bool(copies.local))
        self._writer, self._setup, interface, self._turn_at = recording
        self._interface = interface
        self._copies = copies
        self._size = size
        self._true_rewards = true_rewards(copies.envs, copies.local, copies.first, copies.call)
        masking = (getattr(layer, "action_masks", None) for layer in stack_of(copies.envs))
        self._action_masks = next(filter(callable, masking), None)
        self._watches_nan = has_floats(single.observation_space)
        self._builder = PartBuilder(interface)
        self._last = interface.default.space.lowest(size)
        self._no_states = objects([""] * size)
        self._begin()

    def _begin(self) -> None:
        # A resumed log goes on with other coins than it began with.
        seed = self._setup.experiment.seed or 0
        self._rng = np.random.default_rng([seed, self._writer.n_episodes])
        self._episodes = RunningEpisodes(self._size)
        self.has_ended = np.zeros(self._size, bool)  # and not begun anew
        self._resets: dict[int, tuple[int | None, str | None]] = {}  # seeds and options
        self._written_at = time.monotonic()
        self._held_before = 0
        self._n_features: int | None = None
        self._seen: Columns | None = None
        self._is_closed = False

    def reopen(self) -> None:
        """In a fork, what is held is the parent's to write."""
        if self._is_closed:
            self._writer = LogWriter(self._writer.folder).__enter__()
        self._begin()

    def restart(self, chosen: Array, seeds: Sequence[Any], options: Sequence[Any]) -> None:
        """The user has reset the copies in this mask. The others have an entry for every copy."""
        self._episodes.begin(chosen)
        self.has_ended = self.has_ended & ~chosen
        if not self._copies.are_replayable:
            seeds = [None] * self._size
        for lane in chosen.nonzero()[0].tolist():
            if seeds[lane] is not None or options[lane]:
                seed = None if seeds[lane] is None else int(seeds[lane])
                self._resets[self._episodes.number[lane]] = seed, options_text(options[lane])

    def see(self, observations: Any, infos: Any, are_new: Array | None = None) -> None:
        """What the next actions are chosen from, and the copies that have reset themselves.

        A copy between two episodes takes no part, so no code reads an episode's last observation.
        """
        self._seen = None
        if are_new is not None and are_new.any():
            self._episodes.begin(are_new)
            self.has_ended = self.has_ended & ~are_new
        (lanes,) = (self._episodes.number != NONE).nonzero()
        self._lanes = lanes
        if not len(lanes):
            self._seen = {}
            return
        seen = Observations(lanes, whole=as_arrays(observations))
        turn = self._turn = self._turn_at(seen)
        turn.given_infos = LazyList(len(lanes), lambda: infos_of(infos, lanes, self._size))
        turn.envs = LazyList(len(lanes), lambda: self._copies.at(lanes.tolist()))
        turn.steps = self._episodes.step[lanes]
        if self._n_features is None:
            start_log(self._writer, self._setup, self._interface, seen[0], turn.envs[0])
            layout = (self._writer.setup or self._setup).provenance.step_feature_layout
            self._n_features = len(feature_names(layout or ()))
        if self._interface.default.masked:
            turn.given_masks = self._whole_masks(infos, lanes)
            _ = turn.masks  # Now, since the user's loop may write over them.
        if self._watches_nan and (row := nan_row(seen)) is not None:
            warn(nan_warning(f"copy {lanes[row]}"))
            self._watches_nan = False
        columns = self._builder.watch(turn)
        if STEP_FEATURES in columns and columns[STEP_FEATURES].shape[1] != self._n_features:
            raise InputError(UNEVEN)
        self._seen = columns

    def _whole_masks(self, infos: Any, lanes: Array) -> Array | None:
        """If they come as one array. Otherwise the turn finds each copy's, as in a `Recorder`."""
        own = infos if isinstance(infos, Mapping) else {}
        if "action_mask" not in own:
            return self._action_masks and as_array(self._action_masks())[lanes]
        is_whole = "_action_mask" not in own or as_array(own["_action_mask"])[lanes].all()
        is_array = getattr(own["action_mask"], "ndim", 0) > 1
        return as_array(own["action_mask"])[lanes] if is_whole and is_array else None

    def told(self, actions: Array | None = None) -> Columns:
        """What the infos gain, as it is where no coin is thrown."""
        states = self._no_states.copy()
        if self._seen:
            states[self._lanes] = self._seen["state"]
        return {
            "followed_policy": np.ones(self._size, bool),
            "propensity": np.ones(self._size),
            "state": states,
            "action": self._interface.default.space.lowest(self._size)
            if actions is None
            else actions,
        }

    def choose(self, actions: Any) -> Columns:
        """What the infos gain, of which `action` is to be taken."""
        if self._seen is None:
            raise InputError("No episode is under way. Call reset() before step().")
        lanes = self._lanes
        told = self.told(self._checked(actions))
        if not len(lanes):
            return told
        turn = self._turn
        turn.own = told["action"].take(lanes, 0)
        turn.last = self._last.take(lanes, 0)
        turn.draws = self._rng.random((len(lanes), DEFAULT_DRAW + self._last[0].size))
        choice = turn.choose()
        self._chosen = choice._asdict() | {"propensity": choice.propensity + np.zeros(len(lanes))}
        told["followed_policy"][lanes] = choice.followed
        told["propensity"][lanes] = choice.propensity
        told["action"][lanes] = choice.action
        self._last = told["action"].copy()
        return told

    def _checked(self, actions: Any) -> Array:
        """The action of a copy that has ended is ignored, so it may be any number."""
        space = self._interface.default.space
        with suppress(TypeError, ValueError):
            flat = as_array(actions).reshape(self._size, len(space.low))
            is_read = ~self.has_ended
            space.checked(flat.compress(is_read, 0), int(is_read.sum()))
            return space.shaped(flat)
        raise InputError(
            f"The actions must be one for each of {self._size:,} copies, of the space {space}."
        )

    def column(self, values: Any, what: str, kind: type) -> Array:
        with suppress(TypeError, ValueError):
            return as_array(values, kind).reshape(self._size).copy()
        raise InputError(
            f"The environment gave the {what} {str(values)[:60]}, which are not one number for "
            f"each of {self._size:,} copies. Reduce them to that in a wrapper."
        )

    def record(self, rewards: Any, terminated: Array, truncated: Array) -> str | None:
        """Gives a message if an episode had to be left out."""
        lanes = self._lanes
        self.has_ended = terminated | truncated
        rewards = self.column(self._true_rewards(rewards), "rewards", float)[lanes]
        if not self._seen:
            return None
        (bad,) = (~np.isfinite(rewards)).nonzero()
        spoiled = self._episodes.number[lanes[bad]]
        ends = {"terminated": terminated[lanes], "truncated": truncated[lanes]}
        self._episodes.add(lanes, {**self._seen, **self._chosen, "reward": rewards, **ends})
        self._episodes.drop(lanes[bad], spoiled)
        is_full = self._episodes.n_held > 2 * self._held_before + limits.ROWS_PER_CHUNK
        if is_full or len(bad) or time.monotonic() - self._written_at > SECONDS_BETWEEN_PARTS:
            self._write(self._episodes.take_settled())
        if not len(bad):
            return None
        return (
            f"Copy {lanes[bad[0]]} gave the reward {rewards[bad[0]]}, which is not a finite "
            "number. That episode is left out, and the recorder can go on."
        )

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._seen = None
            with closing(self._writer):
                self._write(self._episodes.take_settled(is_last=True))
                self._keep_apart(self._episodes.take_rest())

    def _keep_apart(self, rest: Columns | None) -> None:
        if rest is None or self._writer.folder is None:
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
        codes, own = pd.factorize(columns["episode"])
        first = self._writer.n_episodes
        seeds, options = np.full((2, len(own)), None)
        for row in np.flatnonzero(np.isin(own, list(self._resets))):
            seeds[row], options[row] = self._resets.pop(own[row])
        layouts = columns["layout"][columns["step"] == 0] if "layout" in columns else None
        episodes = {
            "episode": first + np.arange(len(own)),
            **seed_columns(seeds.tolist()),
            "layout": pa.array([None] * len(own) if layouts is None else layouts, pa.string()),
            "cut_short": np.zeros(len(own), bool),
        }
        if options.any():
            episodes["reset_options"] = pa.array(options, pa.string())
        return self._builder.part_of(columns | {"episode": first + codes}, episodes)


def with_told(infos: Any, told: Mapping[str, Any], is_masked: bool = True) -> Any:
    """In the form of `infos`: a list of dicts, or a dict of batches with Gymnasium's masks."""
    if isinstance(infos, Mapping):
        everywhere = np.ones(len(told["state"]), bool)
        return {**infos, **told, **{f"_{name}": everywhere for name in told if is_masked}}
    rows = infos_of(told, np.arange(len(infos)), len(infos))
    return [{**info, **row} for info, row in zip(infos, rows, strict=True)]
