"""How many of a vector simulator's lanes can play at once, as independent episodes."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from causaltraj.core.batches import map_leaves
from causaltraj.core.errors import InputError
from causaltraj.core.stops import after_the_work
from causaltraj.core.types import Array
from causaltraj.logs.observations import leaves
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.blame import episode_error
from causaltraj.rollout.budgets import Budget
from causaltraj.rollout.pool import Copies
from causaltraj.rollout.repeatability import has_hidden_memory
from causaltraj.rollout.simulator import Simulator
from causaltraj.rollout.system import System
from causaltraj.simulators.lanes import VectorLanes
from causaltraj.simulators.probes import own_global_noise

MAX_STEPS = 200
MOVE_STEPS = (0, 3, 15)  # after which the change since the start is read
CLIPPED, MAX_SAMPLE = 0.02, 2000  # the share at each end, and the rows that it is read from
MAX_COLUMNS = 64  # of each part of an observation
PROBE_ROUNDS, AUDIT_ROUNDS = 12, 3
# A false alarm of the probe costs only time. One of the audit costs the work.
PROBE_ERROR_RATE, AUDIT_ERROR_RATE = 1e-3, 1e-6
IN_LANES = (
    "Episodes were played in the lanes of a vector simulator, in one process. A lane cannot be "
    "replayed alone, so no seed is offered."
)
ONE_LANE = "One lane played at a time, which is slow, and no seed is offered. "
SHARED_DRAWS = (
    f"{ONE_LANE}The lanes of one reset are more alike than those of different resets, so they "
    "would not be independent episodes. To use all, draw every random number for each lane."
)
UNTRIED = (
    f"{ONE_LANE}The simulator raised on random actions, so it is not known whether its lanes are "
    'independent. To use all, accept every action, or put the legal ones in info["action_mask"].'
)
ONE_MEMORY = (
    f"{ONE_LANE}A policy has one memory: it has a reset(), or keeps something from call to call. "
    "To use all lanes, give that a row for each and set batched = True. If its action "
    "depends on the observation alone, set pure = True."
)
DRIFTED = (
    "Random play goes otherwise after the work than before it. The simulator changes as it is "
    "used, as under a curriculum, so early and late episodes are of different tasks. Fix the task, "
    "or pass --plain-loop (plain_loop=True) to let policies take turns in one lane."
)
SAME_LUCK = (
    "Every reset gives each lane the same episode again, whatever the seed, so more rounds would "
    "show nothing new. Seed the simulator from reset's seed, and not from a constant. If its lanes "
    "are a fixed list of cases to draw from, pass --plain-loop (plain_loop=True)."
)
NO_FORKS = (
    "A lane of a vector simulator cannot be replayed or forked by itself, as this needs. Give a "
    "function that makes the environment with one lane, or a Gymnasium environment."
)


@contextmanager
def probed_lanes(system: System, lanes: VectorLanes, first: EpisodeSeed) -> Iterator[Copies]:
    """With an audit after the work. Neither counts toward a budget, as idle lanes do not."""

    def rounds(start: int, count: int) -> list[Array]:
        seeds = first.stream(Purpose.PILOT).numbered(start).episodes(count)
        options = system.settings.reset_options
        return [random_round(lanes, s.reset_seed(), options, system.step_limit) for s in seeds]

    before: list[Array] = []
    reason = ""
    if system.settings.plain_loop:
        reason = ONE_LANE.strip()
    elif needs_one_lane(system, first):
        reason = ONE_MEMORY
    elif not lanes.are_independent:
        try:
            before = rounds(0, PROBE_ROUNDS)
            if repeats_its_luck(before):
                raise InputError(SAME_LUCK)
            reason = SHARED_DRAWS * groups_differ(before, PROBE_ERROR_RATE)
        except InputError:
            raise
        except Exception:  # If the policy's actions raise too, its episode will say where.
            reason = UNTRIED
    if reason:
        yield Copies(is_plain_loop=True, reason=reason)
        return
    yield Copies(system.n_lanes, reason=IN_LANES, width=system.budget_scale)
    with after_the_work():
        try:
            both = [before, rounds(PROBE_ROUNDS, AUDIT_ROUNDS)] if before else []
        except Exception as error:
            raise episode_error(error, "a last round of random play") from error
        if both and groups_differ([np.concatenate(own) for own in both], AUDIT_ERROR_RATE):
            raise InputError(DRIFTED)


def needs_one_lane(system: System, first: EpisodeSeed) -> bool:
    """Is there one memory for all episodes?"""
    tried = replace(system.undisturbed(), copies=Copies(system.n_lanes))
    return not Simulator(tried).can_interleave or has_hidden_memory(tried, first, Budget())


def random_round(lanes: VectorLanes, seed: int, options: Any, steps: int) -> Array:
    """[lanes, figures] of an episode in each: its start, its first moves and its end.

    All lanes and rounds take the same random actions, so that only the simulator's luck differs.
    """
    space = copy.deepcopy(lanes.action_space)
    space.seed(0)
    nobody = np.arange(0)  # So every lane's action is made legal.
    totals = np.zeros((3, lanes.count))
    is_playing = np.ones(lanes.count, bool)
    moves = []
    with own_global_noise():
        first = last = _numbers(lanes.reset(seed, options).observations)
        steps = min(steps, MAX_STEPS)
        for step in range(steps):
            actions = map_leaves(lambda one: np.repeat([one], lanes.count, 0), space.sample())
            before = map_leaves(np.copy, lanes.last.observations)
            observations, rewards, terminated, truncated, _ = lanes.step(actions, nobody)
            totals[0] += np.where(is_playing, rewards, 0)
            totals[1] += is_playing & terminated
            totals[2] += is_playing
            if (ends := is_playing & (terminated | truncated)).any():
                last = np.where(ends[:, None], _numbers(before), last)
                is_playing &= ~ends
            if step in MOVE_STEPS or step == steps - 1:
                last = np.where(is_playing[:, None], _numbers(observations), last)
            moves += [last - first] * (step in MOVE_STEPS)
            if not is_playing.any():
                break
    moves += [last - first] * (len(MOVE_STEPS) - len(moves))
    return np.nan_to_num(np.hstack([first, *moves, last, totals.T]))


def _numbers(observations: Any) -> Array:
    parts = [leaf.reshape(len(leaf), -1) for _, leaf in leaves(observations)]
    thinned = [part[:, :: 1 + part.shape[1] // MAX_COLUMNS] for part in parts]
    return np.hstack([part for part in thinned if part.dtype.kind in "biuf"], dtype=float)


def repeats_its_luck(rounds: Sequence[Array]) -> bool:
    """Do the lanes differ from each other, and yet no round from another?"""
    is_repeated = all(np.array_equal(rounds[0], other) for other in rounds[1:])
    return is_repeated and bool(np.ptp(rounds[0], axis=0).any())


def groups_differ(groups: Sequence[Array], error_rate: float) -> bool:
    """In any column, by a one-way analysis of variance with Bonferroni's correction.

    The extremes are clipped, so that a few wild lanes neither hide a difference nor make one.
    """
    values = np.concatenate(groups)
    sample = values[:: 1 + len(values) // MAX_SAMPLE]
    low, high = np.quantile(sample, [CLIPPED, 1 - CLIPPED], axis=0)
    is_varied = high > low
    if not is_varied.any() or len(values) == len(groups):
        return False
    low, high = low[is_varied], high[is_varied]
    values = (values[:, is_varied].clip(low, high) - low) / (high - low)
    sizes = np.array(list(map(len, groups)))
    means = np.add.reduceat(values, sizes.cumsum() - sizes) / sizes[:, None]
    between = sizes @ (means - values.mean(axis=0)) ** 2
    within = (len(values) * values.var(axis=0) - between).clip(1e-12)
    freedom = len(groups) - 1, len(values) - len(groups)
    p_values = special.fdtrc(*freedom, between / within * freedom[1] / freedom[0])
    return bool((p_values < error_rate / len(p_values)).any())
