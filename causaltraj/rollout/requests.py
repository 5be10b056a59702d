"""What a verb asks the service to play, and what it reads off each episode."""

import random
from collections.abc import Callable, Hashable, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.caches import fingerprint
from causaltraj.core.errors import InputError
from causaltraj.logs.designs import Controller
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.rollout.controllers import POLICY_ALONE, Switched
from causaltraj.rollout.engine import Episode, Observer, Playing, Simulator
from causaltraj.rollout.outcomes import Outcome
from causaltraj.simulators.snapshots import Resumed, Snapshot, emulator_noise, renew_noise

NOT_REPRODUCIBLE = (
    "The environment cannot be reproduced from its seed and actions, as forks need. Make it draw "
    "only from self.np_random, and keep nothing across resets."
)


class Fork(NamedTuple):
    """The step at which an episode leaves an earlier one, whose actions are its prefix."""

    step: int
    number: int = 0  # among that episode's forks
    view: Hashable = None  # the fingerprint of the observation that must be met there
    noise_seed: int | None = None  # of the environment's noise from there on; None keeps the old
    snapshot: Snapshot | None = None  # to start from, in place of a replay


class Request(NamedTuple):
    """One episode, as plain data."""

    seed: EpisodeSeed
    controller: Controller = POLICY_ALONE
    prefix: Sequence[Any] = ()  # its first actions
    horizon: int | None = None  # the step at which it is stopped
    fork: Fork | None = None

    @property
    def start(self) -> int:
        """The first step that is simulated."""
        return self.fork.step if self.fork and self.fork.snapshot else 0


class Reader:
    """Watches one episode where it is played, so that only its result has to travel."""

    is_lazy = False  # it does not read the policy's action at steps where that goes unused
    observe: Any = None  # an `Observer`, called before each step

    def __init__(self, request: Request, env: Any) -> None:
        self.request = request
        self.env = env

    def result(self, episode: Episode) -> Any:
        return episode


Read = Callable[[Request, Any], Reader]


class OutcomeReader(Reader):
    is_lazy = True

    def result(self, episode: Episode) -> Any:
        states, followed, _, rewards, *_ = zip(*episode.steps, strict=True)
        controller = self.request.controller
        consulted = controller.consulted(states) if isinstance(controller, Switched) else 0
        return Outcome.of(rewards, sum(followed), consulted, episode.ending)


def play_request(
    simulator: Simulator, request: Request, read: Read, horizon: int | None = None
) -> Playing:
    """The reader's result. None if the request has no horizon and passes the one given here."""
    copy = simulator.pool.take()
    fork = request.fork
    env = Resumed(copy, fork.snapshot) if fork and fork.snapshot else copy
    reader = read(request, env)
    observe = reader.observe
    if fork and (fork.view is not None or fork.noise_seed is not None):
        observe = _forking(simulator, copy, fork, request.start, observe)
    episode = yield from simulator.play(
        env,
        request.seed,
        request.controller.start_episode(),
        observe=observe,
        perceive=getattr(request.controller, "perceive", None),
        prefix=request.prefix,
        lazy=reader.is_lazy,
        horizon=request.horizon or horizon,
        start=request.start,
    )
    result = None if episode.stopped and request.horizon is None else reader.result(episode)
    simulator.pool.give_back(copy)
    return result


def _forking(simulator: Simulator, env: Any, fork: Fork, start: int, inner: Any) -> Observer:
    """An observer that, at the fork's step, checks the observation and renews the noise."""
    steps = count(start)
    emulator = None if fork.noise_seed is None else emulator_noise(env, fork.noise_seed)

    def observe(state: Any, observation: Any, info: Any, draws: Any) -> None:
        if next(steps) == fork.step:
            if fork.view is not None and fingerprint(observation) != fork.view:
                raise InputError(NOT_REPRODUCIBLE)
            if fork.noise_seed is not None:
                renew_noise(env, fork.noise_seed, emulator)
            if fork.noise_seed is not None and simulator.system.seeds_globally:
                np.random.seed(fork.noise_seed)  # noqa: NPY002
                random.seed(fork.noise_seed)
        if inner is not None:
            inner(state, observation, info, draws)

    return observe
