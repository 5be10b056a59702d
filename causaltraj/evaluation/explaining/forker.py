"""Forks of one episode, played from snapshots or by replay, within a budget of steps."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.caches import fingerprint
from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.logs.designs import mutating
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.engine import Playing, Simulator
from causaltraj.rollout.envs.snapshots import (
    Resumed,
    Snapshot,
    emulator_noise,
    renew_noise,
    situation,
)
from causaltraj.rollout.workers import Runner

FORKS_PER_TASK, HORIZON_GROWTH = 128, 3


@dataclass(frozen=True, eq=False)
class Course:
    """The episode that is explained. Its lists have an entry per step."""

    seed: EpisodeSeed
    actions: list[Any]
    rewards: Array
    views: list[Hashable]  # fingerprints of the observations
    masks: list[Any]
    horizon: int  # set aside for a fork. One that passes it is played again under a longer one.
    discount: float
    has_snapshots: bool = False

    def __len__(self) -> int:
        return len(self.actions)

    def value(self, rewards: Any) -> float:
        return float(np.dot(rewards, self.discount ** np.arange(len(rewards))))


class Fork(NamedTuple):
    step: int
    script: tuple[Any, ...] = ()  # its first actions
    default_steps: int = 0  # up to here, the default acts wherever the script does not
    replicate: int | None = (
        0  # forks of one step and replicate share their noise; None keeps the old
    )
    peeks: bool = False  # it stops after the script, and says where that led


class Ending(NamedTuple):
    value: float  # the return from the fork's step on
    trace: Hashable  # tells two courses apart. After a peek, the situation; None if it ended.
    mask: Any = None  # after a peek
    is_cut: bool = False


class Forker:
    def __init__(
        self, runner: Runner, course: Course, budget: int, advance: Callable[[int], None]
    ) -> None:
        self._runner, self.course, self._advance = runner, course, advance
        self.budget, self.spent, self.n_played = budget, 0, 0

    def play(self, groups: Sequence[Sequence[Fork]], until: float) -> list[list[Ending]]:
        """Whole groups, in order, until that many steps are spent or the budget could be passed."""
        found: list[list[Ending]] = []
        while len(found) < len(groups) and self.spent < until:
            chunk, most = list[Sequence[Fork]](), 0
            for group in groups[len(found) :]:
                most += self._most_steps(group)
                if self.spent + most > (min(until, self.budget) if chunk else self.budget):
                    break
                chunk.append(group)
            if not chunk:
                break
            endings = iter(self._run([fork for group in chunk for fork in group]))
            for played in ([next(endings) for _ in group] for group in chunk):
                if any(ending.is_cut for ending in played):
                    limit = self._runner.simulator.system.step_limit
                    self.course = replace(
                        self.course, horizon=min(HORIZON_GROWTH * self.course.horizon, limit)
                    )
                    break
                found.append(played)
        return found

    def _most_steps(self, group: Sequence[Fork]) -> int:
        ends = sum(_end(self.course, fork) for fork in group)
        if not self.course.has_snapshots or not group:
            return ends
        replays = (len(group) // FORKS_PER_TASK + 1) * (max(fork.step for fork in group) + 1)
        return ends - sum(fork.step for fork in group) + replays

    def _run(self, forks: Sequence[Fork]) -> list[Ending]:
        starts, endings = range(0, len(forks), FORKS_PER_TASK), []
        tasks = (partial(_play_forks, self.course, forks[s : s + FORKS_PER_TASK]) for s in starts)
        for part, steps in self._runner.map(tasks):
            endings += part
            self.spent, self.n_played = self.spent + steps, self.n_played + len(part)
            self._advance(steps)
        return endings


def _end(course: Course, fork: Fork) -> int:
    return min(course.horizon, fork.step + len(fork.script) + 1) if fork.peeks else course.horizon


def _play_forks(
    course: Course, forks: Sequence[Fork], simulator: Simulator
) -> tuple[list[Ending], int]:
    snapshots: dict[int, Snapshot] = {}
    spent, wanted = 0, {fork.step for fork in forks}

    def save(env: Any) -> Playing:
        steps = iter(range(len(course)))

        def observe(state: Any, observation: Any, info: Any, draws: Any) -> None:
            if (step := next(steps)) in wanted:
                snapshots[step] = Snapshot.of(env, observation, info)

        return simulator.play(
            env,
            course.seed,
            observe=observe,
            script=course.actions,
            lazy=True,
            most_steps=max(wanted) + 1,
        )

    def play(fork: Fork, env: Any) -> Playing:
        nonlocal spent
        skipped = fork.step if course.has_snapshots else 0
        ending, steps = yield from _play_fork(
            simulator, course, fork, env, snapshots.get(fork.step), skipped
        )
        spent += steps
        return ending

    if course.has_snapshots:
        spent += len(simulator.run([save])[0].steps)
    return simulator.run(partial(play, fork) for fork in forks), spent


def _play_fork(
    simulator: Simulator,
    course: Course,
    fork: Fork,
    env: Any,
    snapshot: Snapshot | None,
    skipped: int,
) -> Playing:
    start, seed, step, noise = fork.step - skipped, course.seed, 0, None
    seen: list[Any] = [None, None]
    if fork.replicate is not None:
        seed = EpisodeSeed(seed.seed, Purpose.FORK, fork.replicate, attempt=fork.step)
        noise_seed, seed = seed.reset_seed(), replace(seed, reset=course.seed.reset)
        noise = emulator_noise(env, noise_seed)

    def observe(state: Any, observation: Any, info: Any, draws: Any) -> None:
        nonlocal step
        if step == start:
            if fingerprint(observation) != course.views[fork.step]:
                raise InputError(
                    "The environment cannot be reproduced from its seed and actions, as forks "
                    "need. Make it draw only from self.np_random, and keep nothing across resets."
                )
            if fork.replicate is not None:
                renew_noise(env, noise_seed, noise)
                simulator.renew_global_noise(noise_seed)
        if not fork.peeks:
            seen[0] = observation
        elif step == start + len(fork.script):
            seen[:] = (
                situation(env),
                np.copy(info["action_mask"]) if "action_mask" in info else None,
            )
        step += 1

    played = yield from simulator.play(
        Resumed(env, snapshot) if snapshot else env,
        seed,
        mutating(range(start, start + fork.default_steps)),
        observe=observe,
        script=[*course.actions[skipped : fork.step], *fork.script],
        lazy=True,
        most_steps=_end(course, fork) - skipped,
    )
    rewards = [one.reward for one in played.steps[start:]]
    if not np.isfinite(rewards).all():
        raise InputError("The environment gave a reward that is not finite.")
    if fork.peeks:
        return Ending(course.value(rewards[: len(fork.script)]), *seen), len(played.steps)
    is_cut = (
        skipped + len(played.steps) == course.horizon < simulator.system.step_limit
        and not played.terminated
    )
    trace = len(rewards), fingerprint(seen[0])
    return Ending(course.value(rewards), trace, is_cut=is_cut), len(played.steps)
