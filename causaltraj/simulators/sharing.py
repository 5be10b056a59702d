"""Do a simulator's lanes share their luck, so that its episodes are not independent?"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from causaltraj.core.batches import map_leaves
from causaltraj.core.types import Array
from causaltraj.logs.observations import leaves
from causaltraj.simulators.lanes import VectorLanes
from causaltraj.simulators.probes import own_global_noise

MAX_STEPS = 200
MOVE_STEPS = (0, 3, 15)  # after which the change since the start is read
CLIPPED, MAX_SAMPLE = 0.02, 2000  # the share at each end, and the rows that it is read from
MAX_COLUMNS = 64  # of each part of an observation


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
