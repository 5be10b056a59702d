"""Opening the service, after a trial: do episodes repeat, and are the copies independent?"""

import copy
import sys
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.caches import fingerprint
from causaltraj.logs.designs import StepDesign
from causaltraj.logs.settings import Reproducible
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.policies.actors import BATCH_SIZE
from causaltraj.rollout.budgets import Budget
from causaltraj.rollout.engine import Episode, Simulator
from causaltraj.rollout.envs.pool import Copies, EnvPool
from causaltraj.rollout.envs.signals import as_number
from causaltraj.rollout.requests import Reader, Request
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import System
from causaltraj.rollout.workers import may_use_threads

TRIAL_EPISODES = 2
TRIAL_RATE = 0.2
MAX_TRIAL_HORIZON = 2000
# A trial usually plays six episodes, and each may take this share of a budget.
BUDGET_SHARE_PER_EPISODE = 0.003
# An episode that was stopped sooner says too little about what the copies share.
MIN_STOPPED_STEPS = 100


@contextmanager
def open_rollouts(
    system: System, first: EpisodeSeed, executor: Executor | None, steps: int = sys.maxsize
) -> Iterator[Rollouts]:
    """The trial plays the stream that starts at `first`, and counts toward the `steps`."""
    budget = Budget(steps)
    copies, reproducible = _trial(system.without_states(), first, budget, may_use_threads(executor))
    simulator = Simulator(replace(system, copies=copies))
    with closing(Rollouts(simulator, executor, budget, reproducible)) as rollouts:
        yield rollouts


class _Trace(NamedTuple):
    episode: Episode
    views: list[Hashable]  # fingerprints of the observations

    @property
    def actions(self) -> list[Any]:
        return [step.action for step in self.episode.steps]

    @property
    def seen(self) -> list[tuple[Hashable, float]]:
        return [(v, step.reward) for v, step in zip(self.views, self.episode.steps, strict=True)]


class _TraceReader(Reader):
    def __init__(self, request: Request, env: Any) -> None:
        self._views: list[Hashable] = []

    def observe(self, state: Any, observation: Any, info: Any, draws: Any) -> None:
        self._views.append(fingerprint(observation))

    def result(self, episode: Episode) -> _Trace:
        return _Trace(episode, self._views)


def _trial(
    system: System, first: EpisodeSeed, budget: Budget, has_threads: bool
) -> tuple[Copies, Reproducible]:
    """Whatever the trial cannot establish, the cautious way is taken: one copy at a time."""
    horizon = int(np.clip(BUDGET_SHARE_PER_EPISODE * budget.limit, 1, MAX_TRIAL_HORIZON))
    design = StepDesign(TRIAL_RATE)
    requests = [Request(seed, design, horizon=horizon) for seed in first.episodes(TRIAL_EPISODES)]
    unknown = Copies(is_exclusive=has_threads), Reproducible(False, False)
    for is_single_use in (False, True):
        simulator = Simulator(replace(system, copies=Copies(is_single_use=is_single_use)))
        with closing(Rollouts(simulator, budget=budget)) as rollouts:
            traces = rollouts.play(requests, _TraceReader)
            repeats = [r._replace(prefix=t.actions) for r, t in zip(requests, traces, strict=True)]
            again = rollouts.play(repeats, _TraceReader)
        if [trace.seen for trace in traces] == [trace.seen for trace in again]:
            break
    else:
        return unknown

    max_open = min(system.settings.max_copies or BATCH_SIZE, BATCH_SIZE)
    wants_several = max_open > 1 and (simulator.can_interleave or has_threads)
    is_independent = wants_several and _repeat_in_new_copies(system, traces, budget)
    if not is_independent and not all(_repeat_in_new_copies(system, [t], budget) for t in traces):
        return unknown
    if any(t.episode.stopped and len(t.views) < MIN_STOPPED_STEPS for t in traces):
        is_independent = False
    own, own_again = (
        [step.policy_action for trace in run for step in trace.episode.steps]
        for run in (traces, again)
    )
    copies = Copies(max_open if is_independent else 1, is_single_use)
    copies = copies._replace(is_exclusive=has_threads and not is_independent)
    return copies, Reproducible(True, nearly_equal(own, own_again))


def _repeat_in_new_copies(system: System, traces: Sequence[_Trace], budget: Budget) -> bool:
    """Replay the episodes side by side, a step of each in turn."""
    with closing(EnvPool(system)) as pool, suppress(Exception):  # as when a second cannot open
        envs = [pool.take() for _ in traces]
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            return False
        replays = [_replay(env, trace, budget) for env, trace in zip(envs, traces, strict=True)]
        return all(all(matches) for matches in zip_longest(*replays, fillvalue=True))
    return False


def _replay(env: Any, trace: _Trace, budget: Budget) -> Iterator[bool]:
    """After the reset and after each step, whether the episode still goes as it did."""
    observation, _ = env.reset(seed=trace.episode.reset_seed)
    yield True
    for action, (view, reward) in zip(trace.actions, trace.seen, strict=True):
        is_same_view = fingerprint(observation) == view
        budget.spend(1)
        observation, paid, *_ = env.step(copy.copy(action))
        yield is_same_view and as_number(paid) == reward


def nearly_equal(ours: Any, theirs: Any) -> bool:
    """Another processor's last bits do not make another system."""
    left = np.ravel(list(ours))
    right = np.ravel(list(theirs))
    return left.shape == right.shape and bool(np.allclose(left, right, rtol=1e-4, atol=1e-5))
