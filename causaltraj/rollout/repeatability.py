"""A probe of a system: do episodes repeat from their seeds, and are the copies independent?"""

import copy
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.batches import objects
from causaltraj.core.caches import fingerprint
from causaltraj.core.moments import Moment, Observations
from causaltraj.core.types import Array
from causaltraj.logs.designs import StepDesign
from causaltraj.logs.settings import Reproducible
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.policies.actors import BATCH_SIZE, Actor
from causaltraj.policies.memory import shows_memory
from causaltraj.rollout.budgets import Budget
from causaltraj.rollout.choosing import FIRST
from causaltraj.rollout.pool import Copies
from causaltraj.rollout.requests import Episodes, Reader, Request
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.simulator import Simulator
from causaltraj.rollout.system import System
from causaltraj.simulators.environments import is_library_code
from causaltraj.simulators.signals import as_number
from causaltraj.simulators.snapshots import generator_states
from causaltraj.tasks.recognition import layers

EPISODES = 2
MUTATION_RATE = 0.2
MAX_HORIZON = 2000
# A probe plays six to ten episodes, and each may take this share of a budget.
BUDGET_SHARE_PER_EPISODE = 0.003
# An episode that was stopped sooner says too little about what the copies share.
MIN_STOPPED_STEPS = 100
# Resets between the replays in the user's own code, whose task may change only now and then.
IDLE_RESETS = (36, 173, 797)
MAX_SECONDS_OF_RESETS = 2
MEMORY_EPISODES, MEMORY_STEPS, MEMORY_SHARE = 8, 50, 0.02


class Trace(NamedTuple):
    request: Request
    episode: Episodes

    @property
    def views(self) -> Array:
        """Fingerprints of the observations."""
        return self.episode.steps["view"]

    @property
    def repeat(self) -> Request:
        actions = self.episode.steps["action"]
        return self.request._replace(prefix=actions.tolist() if actions.ndim == 1 else actions)

    @property
    def seen(self) -> list[tuple[Hashable, float]]:
        return list(zip(self.views, self.episode.steps["reward"].tolist(), strict=True))


class TraceReader(Reader):
    def columns(self, moment: Moment) -> dict[str, Any]:
        return {"view": objects(moment.seen.each(fingerprint))}

    def result(self, request: Request, episodes: Episodes, env: Any) -> Trace:
        return Trace(request, episodes)


class Sights(Reader):
    """Gives each step's observation with its info, and the environment."""

    def columns(self, moment: Moment) -> dict[str, Any]:
        infos = map(dict, moment.infos)
        return {"seen": objects(list(zip(copy.deepcopy(moment.seen.rows), infos, strict=True)))}

    def result(self, request: Request, episodes: Episodes, env: Any) -> tuple[Array, Any]:
        return episodes.steps["seen"], env


class Probe(NamedTuple):
    copies: Copies
    reproducible: Reproducible
    to_audit: Trace | None = None  # in the user's own code, which may change as it is used


AS_PLAIN_LOOP = Probe(Copies(is_plain_loop=True), Reproducible(False, False))


def probe(system: System, first: EpisodeSeed, budget: Budget, has_threads: bool) -> Probe:
    """Whatever the probe cannot establish, the cautious way is taken."""
    if system.settings.plain_loop:
        return AS_PLAIN_LOOP
    system = system.with_rewards_as_given()
    horizon = int(np.clip(BUDGET_SHARE_PER_EPISODE * budget.limit, 1, MAX_HORIZON))
    design = StepDesign(MUTATION_RATE)
    requests = [Request(seed, design, horizon=horizon) for seed in first.episodes(EPISODES)]
    simulator = Simulator(system)
    with closing(Rollouts(simulator, budget=budget)) as rollouts:
        traces = rollouts.play(requests, TraceReader())
        # Backward, or starts that come in turn could fall in step with the seeds.
        again = rollouts.play([trace.repeat for trace in traces[::-1]], TraceReader())[::-1]
        if [trace.seen for trace in traces] != [trace.seen for trace in again]:
            return AS_PLAIN_LOOP
        env = simulator.pool.take()
        is_users = not all(map(is_library_code, layers(env)))
        repeats, has_counters = _wear(env, traces[0], budget) if is_users else (True, False)

    max_open = min(system.settings.max_copies or BATCH_SIZE, BATCH_SIZE)
    wants_several = max_open > 1 and (simulator.can_interleave or has_threads)
    if not simulator.can_interleave:  # Only the environment is on trial.
        system = system.without_policy()
    wants_several &= not system.seeds_globally
    together = _in_new_copies(system, traces, budget) if repeats and wants_several else None
    is_independent = together is not None
    if not is_independent:
        repeats = repeats and all(_in_new_copies(system, [trace], budget) for trace in traces)
    if not repeats:
        return AS_PLAIN_LOOP
    if any(t.episode.outcomes.stopped[0] and len(t.views) < MIN_STOPPED_STEPS for t in traces):
        is_independent = False
    # A function may keep a memory, or read the environment itself, and so know only one episode.
    is_policy_alike = simulator.actor.batched or _act_alike(traces, together or ())
    copies = Copies(
        max_open if is_independent and is_policy_alike else 1, has_threads and not is_independent
    )
    return Probe(
        # A counter may change the task in ways that no probe meets, and each copy has its own.
        AS_PLAIN_LOOP.copies if has_counters else copies,
        Reproducible(True, _act_alike(traces, again)),
        traces[0] if is_users else None,
    )


def has_hidden_memory(system: System, first: EpisodeSeed, budget: Budget) -> bool:
    """Has a plain function, which would otherwise play several episodes in turn?"""
    simulator = Simulator(system.undisturbed().without_states().with_rewards_as_given())
    suspects = [actor for actor in simulator.actors if actor.is_function and not actor.pure]
    horizon = min(MEMORY_STEPS, int(MEMORY_SHARE * budget.left / MEMORY_EPISODES))
    if not (suspects and simulator.max_playing > 1):
        return False
    if horizon < 2:
        return True
    requests = [Request(seed, horizon=horizon) for seed in first.episodes(MEMORY_EPISODES)]
    with closing(Rollouts(simulator, budget=budget)) as rollouts:
        played = rollouts.play(requests, Sights())
    observations = objects([seen for sights, _ in played for seen, _ in sights])
    tensors = getattr(system.lanes, "tensors", None)

    def act(actor: Actor, observation: Any) -> Any:
        seen = Observations(FIRST, [copy.deepcopy(observation)], None, tensors)
        return system.default.space.coerce(actor.outputs(seen, [])[0])

    with suppress(Exception):  # It may not even take observations out of their order.
        return any(shows_memory(partial(act, actor), observations) for actor in suspects)
    return True


def _act_alike(ours: Sequence[Trace], theirs: Sequence[Trace]) -> bool:
    actions = ([t.episode.steps["policy_action"] for t in own] for own in (ours, theirs))
    return len(ours) == len(theirs) and all(map(nearly_equal, *actions))


def _wear(env: Any, trace: Trace, budget: Budget) -> tuple[bool, bool]:
    """Does the episode repeat after many resets, and does any number go on counting meanwhile?

    A generator that ends elsewhere each time is not set by the seed, however seldom that shows.
    """
    deadline = time.monotonic() + MAX_SECONDS_OF_RESETS
    generators = set()
    numbers = set()
    with suppress(Exception):  # as when a list of starts runs out
        for count in IDLE_RESETS:
            if not (
                _starts_alike(env, trace, count, deadline) and all(_replay(env, trace, budget))
            ):
                return False, False
            generators.add(generator_states(env))
            numbers.add(repr(_own_numbers(env)))
        return len(generators) == 1, len(numbers) > 1
    return False, False


def _starts_alike(env: Any, trace: Trace, resets: int, deadline: float) -> bool:
    """A task may be hidden from the observation, so the attributes count too."""
    starts: list[list[float]] = []
    while len(starts) < resets and time.monotonic() < deadline:
        if fingerprint(env.reset(seed=trace.episode.reset_seed)[0]) != trace.views[0]:
            return False
        starts.append(_own_numbers(env))
    # The first resets may still put away the last episode's figures.
    if len(starts := starts[2:]) < 2 or len(set(map(len, starts))) > 1:
        return len(starts) < 2
    changes = np.sign(np.diff(np.nan_to_num(starts, nan=0, posinf=0, neginf=0), axis=0))
    return bool((changes == changes[0]).all())  # A counter or a clock moves the same way each time.


def _own_numbers(env: Any) -> list[float]:
    """Those that the user's own wrappers and environment hold. An array stands as its sum."""
    own = (layer for layer in layers(env) if not is_library_code(layer))
    held = (value for layer in own for value in vars(layer).values())
    arrays = (
        np.asarray(value) for value in held if isinstance(value, Real | np.bool_ | np.ndarray)
    )
    return [float(array.sum()) for array in arrays if array.dtype.kind in "biuf"]


def _in_new_copies(system: System, traces: Sequence[Trace], budget: Budget) -> list[Trace] | None:
    """The episodes, replayed side by side. None unless they go as they did."""
    simulator = Simulator(replace(system, copies=Copies(len(traces))))
    rollouts = Rollouts(simulator, budget=budget)
    with closing(rollouts), suppress(Exception):  # as when a second cannot open
        envs = [simulator.pool.take() for _ in traces]
        for env in envs:
            simulator.pool.give_back(env)
        if len({id(env.unwrapped) for env in envs}) == len(envs):
            again = rollouts.play([trace.repeat for trace in traces], TraceReader())
            return again if [t.seen for t in traces] == [t.seen for t in again] else None
    return None


def _replay(env: Any, trace: Trace, budget: Budget) -> Iterator[bool]:
    """After the reset and after each step, whether the episode still goes as it did."""
    observation, _ = env.reset(seed=trace.episode.reset_seed)
    yield True
    for action, (view, reward) in zip(trace.repeat.prefix, trace.seen, strict=True):
        is_same_view = fingerprint(observation) == view
        budget.spend(1)
        observation, paid, *_ = env.step(copy.copy(action))
        yield is_same_view and as_number(paid) == reward


def nearly_equal(ours: Any, theirs: Any) -> bool:
    """Another processor's last bits do not make another system."""
    left = np.ravel(list(ours))
    right = np.ravel(list(theirs))
    return left.shape == right.shape and bool(np.allclose(left, right, rtol=1e-4, atol=1e-5))
