"""Finished episodes as the tables of a log part."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.logs.observations import feature_layout, flatten
from causaltraj.logs.parts import Part, seed_columns
from causaltraj.logs.schema import POSE_COLUMNS, REQUIRED, STEP_FEATURES
from causaltraj.logs.settings import LogProvenance
from causaltraj.rollout.engine import Episode, Observer, Step
from causaltraj.rollout.requests import Fork, Reader, Request
from causaltraj.rollout.system import Interface
from causaltraj.tasks.grids import grid_world

EPISODES_PER_PART = 100
MAX_LANES_PER_PART = 1000  # whose steps are all in memory


@dataclass
class LoggedEpisode:
    """An episode or a fork, while it is watched and after."""

    episode: int
    fork: int = 0
    start: int = 0  # a fork's earlier steps are its parent's, and are not logged again
    layout: str | None = None
    reset_options: str | None = None  # as JSON, in a recorder's log
    poses: list[tuple[int, int, int]] = field(default_factory=list)
    features: list[Array] = field(default_factory=list)
    extra: Mapping[str, Array] = field(default_factory=dict)  # further columns, from `start` on
    played: Episode = field(init=False)


class PartBuilder:
    def __init__(self, interface: Interface) -> None:
        self.space = interface.default.space
        self._features = interface.features
        self.trajectories: list[LoggedEpisode] = []
        self._samples: dict[str, tuple[tuple[int, int], Array]] = {}

    def watch(self, env: Any, trajectory: LoggedEpisode) -> Observer:
        """An observer that notes poses, features and each state's first observation."""
        samples = self._samples
        poses = trajectory.poses
        number = (trajectory.episode, trajectory.fork)
        grid = grid_world(env)
        core = env.unwrapped
        features = self._features

        def observe(state: str, observation: Any, info: Any, draws: Any) -> None:
            # Batched episodes interleave, so "first" goes by episode number and not by time.
            sample = samples.get(state)
            if sample is None or sample[0] > number:
                samples[state] = number, flatten(observation)
            if grid is not None:
                if not poses:
                    trajectory.layout = grid.layout(core)
                poses.append(grid.pose(core))
            if features is not None:
                trajectory.features.append(features.row(observation, env, info))

        return observe

    def add(self, trajectory: LoggedEpisode, played: Episode) -> None:
        trajectory.played = played
        self.trajectories.append(trajectory)

    def build(self) -> Part:
        ordered = sorted(self.trajectories, key=lambda t: (t.episode, t.fork))
        steps = self._steps(ordered)
        parents = [trajectory for trajectory in ordered if not trajectory.fork]
        episodes = {
            "episode": pa.array([t.episode for t in parents], pa.int64()),
            **seed_columns([t.played.reset_seed for t in parents]),
            "layout": pa.array([t.layout for t in parents], pa.string()),
            "cut_short": [t.played.cut_short for t in parents],
        }
        if any(t.reset_options for t in parents):
            episodes["reset_options"] = pa.array([t.reset_options for t in parents], pa.string())
        states = steps["state"].unique()
        features = [self._samples[state][1] for state in states.to_pylist()]
        described = {"state": states, "features": _lists(features, np.float32)}
        return Part(steps, pa.table(episodes), pa.table(described))

    def _steps(self, ordered: list[LoggedEpisode]) -> pa.Table:
        rows = [row for t in ordered for row in t.played.steps[t.start :]]
        states, flags, propensities, rewards, actions, chosen = (
            list(map(itemgetter(index), rows)) for index in range(len(Step._fields))
        )
        lengths = [len(t.played.steps) - t.start for t in ordered]
        is_last = np.isin(np.arange(len(rows)), np.cumsum(lengths) - 1)
        episode = np.repeat([t.episode for t in ordered], lengths)
        state = pa.array(states, pa.string())
        followed = np.array(flags)
        reward = np.array(rewards)
        step = np.concatenate([np.arange(t.start, len(t.played.steps)) for t in ordered])
        columns = {
            "episode": episode,
            "step": step,
            "state": state,
            "followed_policy": followed,
            "propensity": np.array(propensities),
            "reward": reward,
            "action": self._actions(actions),
            "policy_action": self._actions(chosen),
            "terminated": is_last & np.repeat([t.played.terminated for t in ordered], lengths),
            "truncated": is_last & np.repeat([t.played.truncated for t in ordered], lengths),
        }
        for name in ordered[0].extra:
            columns[name] = np.concatenate([t.extra[name] for t in ordered])
        if ordered[0].poses:
            poses = [pose for t in ordered for pose in t.poses[t.start : len(t.played.steps)]]
            for axis, name in enumerate(POSE_COLUMNS):
                columns[name] = np.array([pose[axis] for pose in poses], np.int16)
        if self._features is not None:
            kept = [row for t in ordered for row in t.features[t.start : len(t.played.steps)]]
            if len(set(map(len, kept))) > 1:
                raise InputError("The features must be equally many at every step.")
            columns[STEP_FEATURES] = _lists(kept, np.float32)
        return pa.table(columns)

    def _actions(self, actions: list[Any]) -> Any:
        if self.space.is_discrete:
            return np.array(actions, np.int64)
        return _lists([action.ravel() for action in actions], self.space.dtype)


class PartReader(Reader):
    """Adds its episode to a part."""

    is_lazy = False

    def __init__(self, builder: PartBuilder, request: Request, env: Any) -> None:
        fork = request.fork or Fork(0)
        self._builder = builder
        self.logged = LoggedEpisode(request.seed.episode, fork.number, fork.step)
        self.observe = builder.watch(env, self.logged)

    def result(self, episode: Episode) -> Any:
        self._builder.add(self.logged, episode)
        return self.logged


def joined_parts(pieces: Sequence[Part]) -> Part:
    """The part that one builder would have made of all their episodes."""
    steps, episodes, states = (pa.concat_tables(tables) for tables in zip(*pieces, strict=True))
    _, firsts = np.unique(states["state"].to_numpy(), return_index=True)
    return Part(
        *(table.combine_chunks() for table in (steps, episodes, states.take(np.sort(firsts))))
    )


def scalar_columns(interface: Interface) -> list[str]:
    """The columns with one number a step that a log of this system will have."""
    actions = ("action", "policy_action") if interface.default.space.is_discrete else ()
    return [*REQUIRED, *actions, *(POSE_COLUMNS if interface.is_grid else ())]


def observation_layouts(
    interface: Interface, observation: Any, env: Any, info: Any
) -> LogProvenance:
    """The names and shapes of the numbers that a log keeps, from one observation."""
    if interface.features is None:
        return LogProvenance(feature_layout(observation))
    per_step = feature_layout(interface.features.values(observation, env, info))
    if not per_step:
        raise InputError("The features hold no number. Return numbers, an array or a dict of them.")
    return LogProvenance(feature_layout(observation), per_step)


def _lists(vectors: list[Array], dtype: Any) -> pa.Array:
    offsets = np.cumsum([0, *map(len, vectors)], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, np.concatenate(vectors, dtype=dtype))
