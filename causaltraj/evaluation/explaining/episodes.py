"""Choosing the episode to explain, and finding out how it can be forked."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.caches import fingerprint
from causaltraj.core.errors import EpisodeError, InputError
from causaltraj.evaluation.explaining.forker import Course, Fork, Forker
from causaltraj.logs.designs import Controller
from causaltraj.logs.keys import key_of
from causaltraj.logs.observations import flatten
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.rollout.engine import Simulator
from causaltraj.rollout.envs.snapshots import may_snapshot

MOST_SHOWN_NUMBERS = 12


class Survey(NamedTuple):
    """Of the episodes that ended by themselves."""

    seeds: list[EpisodeSeed]
    returns: list[float]
    lengths: list[int]
    spent: int


def survey(
    simulator: Simulator, controller: Controller, first: EpisodeSeed, count: int, allowance: float
) -> Survey:
    """Up to `count` episodes, in growing blocks while the allowance of steps lasts."""
    found, size, drawn = Survey([], [], [], 0), 1, 0
    while size > 0:
        numbers, drawn = range(drawn, drawn + size), drawn + size
        seeds = [first.from_reset(first.numbered(number).reset_seed()) for number in numbers]
        cap = max(1, int(allowance - found.spent) // size)
        jobs = (
            partial(simulator.play, seed=s, toss=controller.start_episode(), most_steps=cap)
            for s in seeds
        )
        for seed, played in zip(seeds, simulator.run(jobs), strict=True):
            found = found._replace(spent=found.spent + len(played.steps))
            if not simulator.was_stopped(played, cap):
                found.seeds.append(seed)
                found.returns.append(sum(step.reward for step in played.steps))
                found.lengths.append(len(played.steps))
        # Room for four times the longest so far, so that hardly any is cut.
        longest = min(4 * max(found.lengths, default=cap), simulator.system.step_limit)
        size = min(int(allowance - found.spent) // longest, count - drawn)
    return found


def record(
    simulator: Simulator, seed: EpisodeSeed, discount: float, most_steps: int
) -> tuple[Course, list[str]]:
    """The episode, and each step's observation in a few characters."""
    views, masks, texts, names = [], [], [], simulator.system.observation_names

    def observe(state: Any, observation: Any, info: Any, draws: Any) -> None:
        views.append(fingerprint(observation))
        masks.append(np.copy(info["action_mask"]) if "action_mask" in info else None)
        texts.append(_in_words(observation, names))

    (played,) = simulator.run(
        [partial(simulator.play, seed=seed, observe=observe, most_steps=most_steps)]
    )
    rewards = np.array([step.reward for step in played.steps])
    if not np.isfinite(rewards).all():
        raise InputError("The environment gave a reward that is not finite.")
    actions = [step.action for step in played.steps]
    return Course(
        seed, actions, rewards, views, masks, simulator.system.step_limit, discount
    ), texts


def _in_words(observation: Any, names: Sequence[str]) -> str:
    if not isinstance(observation, np.ndarray) or observation.dtype.kind != "f":
        return key_of([observation] if isinstance(observation, str) else observation)
    values = flatten(observation)
    if observation.ndim > 1 and len(values) > MOST_SHOWN_NUMBERS:
        return key_of(observation)
    parts = [f"{value:.3g}" for value in values[:MOST_SHOWN_NUMBERS]]
    parts = [f"{name} {part}" for name, part in zip(names, parts, strict=False)] or parts
    return ", ".join(parts + ["\N{HORIZONTAL ELLIPSIS}"] * (len(values) > MOST_SHOWN_NUMBERS))


def use_snapshots_if_faithful(forker: Forker, simulator: Simulator) -> None:
    """They are if, restored at a few steps, the episode's own actions lead to its own end."""
    course, actors = forker.course, filter(None, (simulator.actor, simulator.default_actor))
    # A snapshot holds no policy's memory, which only a replay can build up.
    if not all(actor.is_stateless for actor in actors) or not simulator.inspect(may_snapshot):
        return
    steps = dict.fromkeys(len(course) * quarter // 4 for quarter in (3, 1, 2))
    forks = [Fork(step, tuple(course.actions[step:]), replicate=None) for step in steps]
    forker.course = replace(
        course, has_snapshots=True, horizon=min(len(course) + 1, course.horizon)
    )
    try:
        found = forker.play([[fork] for fork in forks], forker.budget / 4)
    except (InputError, EpisodeError):  # A wrapper holds something that cannot be saved.
        found = []
    is_faithful = bool(found) and all(
        ending
        == (
            course.value(course.rewards[step:]),
            (len(course) - step, course.views[-1]),
            None,
            False,
        )
        for step, (ending,) in zip(steps, found, strict=False)
    )
    forker.course = replace(course, has_snapshots=is_faithful)
