"""Choosing the episode to explain, and finding out how it can be forked."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.batches import objects
from causaltraj.core.caches import fingerprint
from causaltraj.core.errors import EpisodeError, InputError
from causaltraj.core.moments import Controller, Moment
from causaltraj.core.text import number
from causaltraj.core.types import Array
from causaltraj.logs.keys import key_of
from causaltraj.logs.observations import feature_layout, feature_names, flatten
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.rollout.first_step import at_first_step
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.rollout.requests import Episodes, Reader, Request
from causaltraj.rollout.service import Rollouts, Unfinished
from causaltraj.rollout.system import System
from causaltraj.simulators.snapshots import may_snapshot
from causaltraj.tasks.words import is_view, key_words, view_words
from causaltraj.verbs.explain.forks import Forker, ForkPlan, Trajectory

MAX_SHOWN_NUMBERS = 12


class Survey(NamedTuple):
    """Of the episodes that ended by themselves."""

    seeds: list[EpisodeSeed]
    returns: list[float]
    lengths: list[int]
    unfinished: Unfinished | None
    mostly_fails: bool


def survey(
    rollouts: Rollouts, controller: Controller, first: EpisodeSeed, count: int, allowance: float
) -> Survey:
    """Up to `count` episodes, as far as the allowance of steps goes."""
    share = rollouts.within(allowance, horizon=max(1, int(allowance)))
    seeds = [first.replayable(number) for number in range(count)]
    requests = [Request(seed, controller) for seed in seeds]
    found, unfinished = share.play_in_order(requests[:1])
    if found:  # Room for four times the first, so that hardly any is stopped.
        share.budget.horizon = 4 * int(found[0].steps[0])
        later, unfinished = share.play_in_order(requests[1:])
        found += later
    outcomes = Outcomes.joined(found)
    lengths = outcomes.steps.astype(int).tolist()
    mostly_fails = bool(2 * (outcomes.failed == 1).sum() > len(outcomes))
    return Survey(seeds[: len(found)], outcomes.returns.tolist(), lengths, unfinished, mostly_fails)


class Sight(NamedTuple):
    observation: str  # in a few characters
    situation: str  # in the report's words, where the task is known


@dataclass(frozen=True)
class _TrajectoryReader(Reader):
    """Of one episode."""

    system: System

    def columns(self, moment: Moment) -> dict[str, Any]:
        (observation,) = moment.seen
        text = _as_text(observation, self.system.observation_names)
        return {
            "view": objects([fingerprint(observation)]),
            "mask": objects([copy(moment.infos[0].get("action_mask"))]),
            "sight": objects([Sight(text, _in_words(observation, text, self.system))]),
        }


def record(
    rollouts: Rollouts, seed: EpisodeSeed, discount: float, horizon: int
) -> tuple[Trajectory, list[Sight], Episodes]:
    read = _TrajectoryReader(rollouts.system)
    (episode,) = rollouts.here().play([Request(seed, horizon=horizon)], read)
    views, masks, sights = (episode.steps[name].tolist() for name in ("view", "mask", "sight"))
    actions = rollouts.system.default.space.rows(episode.steps["action"])
    own = episode.outcomes
    end = bool(own.terminated[0]), own.labels[0], float(own.failed[0])
    trajectory = Trajectory(seed, actions, episode.steps["reward"], views, masks, discount, *end)
    return trajectory, sights, episode


def _as_text(observation: Any, names: Sequence[str]) -> str:
    if not isinstance(observation, np.ndarray) or observation.dtype.kind != "f":
        return key_of([observation] if isinstance(observation, str) else observation)
    values = flatten(observation)
    if observation.ndim > 1 and len(values) > MAX_SHOWN_NUMBERS:
        return key_of(observation)
    return _numbers(values, names)


def _numbers(values: Array, names: Sequence[str]) -> str:
    parts = [number(value) for value in values[:MAX_SHOWN_NUMBERS]]
    parts = [f"{name} {part}" for name, part in zip(names, parts, strict=False)] or parts
    return ", ".join(parts + ["\N{HORIZONTAL ELLIPSIS}"] * (len(values) > MAX_SHOWN_NUMBERS))


def _in_words(observation: Any, text: str, system: System) -> str:
    if isinstance(observation, dict) and is_view(np.asarray(observation.get("image", ()))):
        return view_words(observation["image"], observation.get("direction"))
    if words := key_words(system.task, text):
        return words
    if (features := system.readable_features) is None:
        return "A picture"
    values = features.values(observation)
    names = [digit.name for digit in features.digits] or feature_names(feature_layout(values))
    if features.source == "observation" and not isinstance(observation, dict):
        names = list(system.observation_names)
    if system.settings.feature_names:
        names = system.named(names or feature_names(feature_layout(values)))
    return _numbers(flatten(values), names) or text


def use_snapshots_if_faithful(forker: Forker, rollouts: Rollouts) -> None:
    """They are if, restored in another copy, the episode's own actions lead to its own end."""
    trajectory = forker.trajectory
    simulator = rollouts.simulator
    reference = forker.with_reference.actor(rollouts.system.settings.stochastic)
    # A snapshot holds no memory of a policy or a delay, which only a replay can build up.
    actors = filter(None, (*simulator.actors, reference))
    if rollouts.system.disturbances or not all(actor.is_stateless for actor in actors):
        return
    if not at_first_step(rollouts, trajectory.seed, lambda seen, env, info: may_snapshot(env)):
        return
    steps = dict.fromkeys(len(trajectory) * quarter // 4 for quarter in (3, 1, 2))
    plans = [ForkPlan(step, tuple(trajectory.actions[step:]), replicate=None) for step in steps]
    forker.snapshots = {}
    try:
        forker.take_snapshots(set(steps))
        simulator.close()  # The copy that made them still has whatever they leave out.
        found = forker.play([[plan] for plan in plans], forker.budget / 4)
    except (InputError, EpisodeError):  # A wrapper holds something that cannot be saved.
        found = []
    is_faithful = bool(found) and all(
        result[:2] == trajectory.own_result(step)[:2]
        for step, (result,) in zip(steps, found, strict=False)
    )
    if not is_faithful:
        forker.snapshots = None
