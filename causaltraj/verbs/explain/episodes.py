"""Choosing the episode to explain, and finding out how it can be forked."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.caches import fingerprint
from causaltraj.core.errors import EpisodeError, InputError
from causaltraj.core.text import number
from causaltraj.core.types import Array
from causaltraj.logs.designs import Controller
from causaltraj.logs.keys import key_of
from causaltraj.logs.observations import feature_layout, feature_names, flatten
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.rollout.engine import Episode
from causaltraj.rollout.first_step import at_first_step
from causaltraj.rollout.requests import Reader, Request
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


def survey(
    rollouts: Rollouts, controller: Controller, first: EpisodeSeed, count: int, allowance: float
) -> Survey:
    """Up to `count` episodes, as far as the allowance of steps goes."""
    share = rollouts.within(allowance, horizon=max(1, int(allowance)))
    seeds = [first.replayable(number) for number in range(count)]
    requests = [Request(seed, controller) for seed in seeds]
    found, unfinished = share.play_in_order(requests[:1])
    if found:  # Room for four times the first, so that hardly any is stopped.
        share.budget.horizon = 4 * found[0].steps
        later, unfinished = share.play_in_order(requests[1:])
        found += later
    returns = [outcome.total_reward for outcome in found]
    return Survey(seeds[: len(found)], returns, [outcome.steps for outcome in found], unfinished)


class Moment(NamedTuple):
    observation: str  # in a few characters
    situation: str  # in the report's words, where the task is known


class _TrajectoryReader(Reader):
    def __init__(self, system: System, discount: float, request: Request, env: Any) -> None:
        super().__init__(request, env)
        self._system = system
        self._discount = discount
        self._seen: list[tuple[Hashable, Any, Moment]] = []

    def observe(self, state: Any, observation: Any, info: Any, draws: Any) -> None:
        mask = np.copy(info["action_mask"]) if "action_mask" in info else None
        text = _as_text(observation, self._system.observation_names)
        moment = Moment(text, _in_words(observation, text, self._system))
        self._seen.append((fingerprint(observation), mask, moment))

    def result(self, episode: Episode) -> tuple[Trajectory, list[Moment], Episode]:
        views, masks, moments = map(list, zip(*self._seen, strict=True))
        rewards = np.array([step.reward for step in episode.steps])
        actions = [step.action for step in episode.steps]
        trajectory = Trajectory(
            self.request.seed, actions, rewards, views, masks, self._discount, episode.terminated
        )
        return trajectory, moments, episode


def record(
    rollouts: Rollouts, seed: EpisodeSeed, discount: float, horizon: int
) -> tuple[Trajectory, list[Moment], Episode]:
    read = partial(_TrajectoryReader, rollouts.system, discount)
    return rollouts.here().play([Request(seed, horizon=horizon)], read)[0]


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
    values = features.values(observation, None, {})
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
    # A snapshot holds no policy's memory, which only a replay can build up.
    actors = filter(None, (simulator.actor, simulator.default_actor, reference))
    if not all(actor.is_stateless for actor in actors):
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
