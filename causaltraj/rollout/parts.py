"""Finished episodes as the tables of a log part."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa

from causaltraj.core.batches import objects
from causaltraj.core.errors import InputError
from causaltraj.core.moments import Moment
from causaltraj.core.types import Array
from causaltraj.logs.observations import feature_layout, flatten, row_lists
from causaltraj.logs.parts import Part, seed_columns
from causaltraj.logs.schema import POSE_COLUMNS, REQUIRED, STEP_FEATURES
from causaltraj.logs.settings import LogProvenance
from causaltraj.rollout.requests import Episodes, Fork, Reader, Request
from causaltraj.rollout.system import Interface
from causaltraj.simulators.endings import CUT_SHORT
from causaltraj.tasks.grids import GridWorld, grid_world

EPISODES_PER_PART = 100
Order = tuple[int, int]  # an episode's number, and its fork's


@dataclass
class LoggedEpisodes:
    """An episode, a fork, or several episodes with running numbers."""

    order: Order
    played: Episodes
    start: int = 0  # a fork's earlier steps are its parent's, and are not logged again
    reset_options: str | None = None  # as JSON, in a recorder's log
    extra: Mapping[str, Array] = field(default_factory=dict)  # further columns, from `start` on


class PartBuilder(Reader):
    """As a reader, it adds the episodes that it reads to its part."""

    def __init__(self, interface: Interface) -> None:
        self._interface = interface
        self.logged: list[LoggedEpisodes] = []
        self._samples: dict[str, tuple[Order, Array]] = {}

    def columns(self, moment: Moment) -> dict[str, Any]:
        # A vector simulator's lanes always play in the same order, so time decides among them.
        requests = moment.requests if moment.seen.whole is None else ()
        return self.watch(moment, list(map(_order, requests)))

    def watch(self, moment: Moment, orders: Sequence[Order] = ()) -> dict[str, Any]:
        """The step's columns. Each state keeps an observation of its first episode, or tick."""
        samples = self._samples
        states = moment.states.tolist()
        rows: Any = range(len(states)) if orders else ()
        if not orders and (new := set(states) - samples.keys()):
            rows = map(dict(zip(states, count())).__getitem__, new)
        for row in rows:
            order = orders[row] if orders else (0, 0)
            if (sample := samples.get(states[row])) is None or sample[0] > order:
                samples[states[row]] = order, flatten(moment.seen[row])
        columns = {"state": moment.states}
        if self._interface.is_grid:
            columns |= {"pose": poses(moment.envs), "layout": first_layouts(moment)}
        if (features := self._interface.features) is not None:
            columns[STEP_FEATURES] = features.rows(moment)
        return columns

    def result(self, request: Request, episodes: Episodes, env: Any) -> Any:
        self.logged.append(
            LoggedEpisodes(_order(request), episodes, (request.fork or Fork(0)).step)
        )
        return self.logged[-1]

    def build(self) -> Part:
        ordered = sorted(self.logged, key=lambda own: own.order)
        played = Episodes.joined([own.played for own in ordered])
        counts = [len(own.played.outcomes) for own in ordered]
        numbers = np.concatenate(
            [own.order[0] + np.arange(n) for own, n in zip(ordered, counts, strict=True)]
        )
        episode, is_last, outcomes = played.episode, played.is_last, played.outcomes
        first_rows = episode.searchsorted(np.arange(len(outcomes)))
        steps = {
            "episode": numbers[episode],
            "step": np.arange(len(episode)) - first_rows[episode],
            **played.steps,
            "terminated": is_last & outcomes.terminated[episode],
            "truncated": is_last & outcomes.truncated[episode],
        }
        if any(own.start for own in ordered):
            is_new = steps["step"] >= np.repeat([own.start for own in ordered], counts)[episode]
            steps = {name: column[is_new] for name, column in steps.items()}
        for name in ordered[0].extra:
            steps[name] = np.concatenate([own.extra[name] for own in ordered])
        parents = [
            own
            for own, n in zip(ordered, counts, strict=True)
            for _ in range(n)
            if not own.order[1]
        ]
        is_parent = np.repeat([not own.order[1] for own in ordered], counts)
        layouts = played.steps["layout"][first_rows[is_parent]] if self._interface.is_grid else None
        described = {
            **seed_columns([own.played.reset_seed for own in parents]),
            "layout": pa.array([None] * len(parents) if layouts is None else layouts, pa.string()),
            "cut_short": outcomes.given_labels[is_parent] == CUT_SHORT,
        }
        if any(own.reset_options for own in parents):
            described["reset_options"] = pa.array([t.reset_options for t in parents], pa.string())
        return self.part_of(steps, {"episode": numbers[is_parent], **described})

    def part_of(self, steps: Mapping[str, Array], episodes: Mapping[str, Any]) -> Part:
        """`steps` has the columns as they were watched and chosen, and any further ones."""
        steps = dict(steps)
        steps.pop("layout", None)
        codes, keys = pd.factorize(steps.pop("state"))
        states = pa.array(keys, pa.string())
        columns = {
            **{name: steps.pop(name) for name in ("episode", "step")},
            "state": states.take(codes),
            "followed_policy": steps.pop("followed"),
            **{name: steps.pop(name) for name in ("propensity", "reward")},
            **{name: self._actions(steps.pop(name)) for name in ("action", "policy_action")},
        }
        last = dict(zip(POSE_COLUMNS, steps.pop("pose").T, strict=True)) if "pose" in steps else {}
        if STEP_FEATURES in steps:
            last[STEP_FEATURES] = row_lists(steps.pop(STEP_FEATURES))
        samples = [self._samples[state][1] for state in keys]
        described = {"state": states, "features": pa.array(samples, pa.list_(pa.float32()))}
        return Part(pa.table(columns | steps | last), pa.table(episodes), pa.table(described))

    def _actions(self, actions: Array) -> Any:
        return actions if self._interface.default.space.is_discrete else row_lists(actions)


def _order(request: Request) -> Order:
    return request.seed.episode, request.fork.number if request.fork else 0


def poses(envs: Sequence[Any]) -> Array:
    grid = cast(GridWorld, grid_world(envs[0]))
    return np.array([grid.pose(env.unwrapped) for env in envs], np.int16)


def first_layouts(moment: Moment) -> Array:
    """None but at an episode's first step."""
    layouts = objects([None] * len(moment.seen))
    for row in (moment.steps == 0).nonzero()[0]:
        env = moment.envs[row]
        layouts[row] = cast(GridWorld, grid_world(env)).layout(env.unwrapped)
    return layouts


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
    interface: Interface, observation: Any, env: Any = None, scores: Any = None
) -> LogProvenance:
    """The names and shapes of the numbers that a log keeps, from one observation."""
    if interface.features is None:
        return LogProvenance(feature_layout(observation))
    per_step = feature_layout(interface.features.values(observation, env, scores))
    if not per_step:
        raise InputError("The features hold no number. Return numbers, an array or a dict of them.")
    return LogProvenance(feature_layout(observation), per_step)
