"""Do a simulator's lanes share their luck, so that its episodes are not independent?"""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from causaltraj.core.batches import map_leaves
from causaltraj.core.types import Array
from causaltraj.logs.observations import leaves
from causaltraj.simulators.lanes import Lanes
from causaltraj.simulators.probes import own_global_noise

MAX_STEPS = 200
MOVE_STEPS = (0, 3, 15)  # after which the change since the start is read
MAX_COLUMNS = 64  # of each part of an observation


def random_round(lanes: Lanes, seed: int, options: Any, steps: int) -> Array:
    """[lanes, figures] of an episode in each: its start, its first moves and its end.

    All lanes and rounds take the same random actions, so that only the simulator's luck differs.
    """
    space = copy.deepcopy(lanes.action_space)
    space.seed(0)
    nobody = np.arange(0)  # So every lane's action is made legal.
    totals = np.zeros((lanes.count, 3))
    is_playing = np.ones(lanes.count, bool)
    with own_global_noise():
        first = last = _numbers(lanes.reset(seed, options).observations)
        moves = np.zeros((len(MOVE_STEPS), *first.shape))
        for step in range(min(steps, MAX_STEPS)):
            actions = map_leaves(lambda one: np.repeat([one], lanes.count, 0), space.sample())
            observations, rewards, terminated, truncated, _ = lanes.step(actions, nobody)
            signals = np.column_stack([rewards, terminated, is_playing])
            totals += np.where(is_playing[:, None], signals, 0)
            is_playing &= ~(terminated | truncated)
            last = np.where(is_playing[:, None], _numbers(observations), last)
            moves[np.greater_equal(MOVE_STEPS, step)] = last - first
            if not is_playing.any():
                break
    return np.nan_to_num(np.hstack([first, *moves, last, totals]))


def _numbers(observations: Any) -> Array:
    parts = [leaf.reshape(len(leaf), -1) for _, leaf in leaves(observations)]
    thinned = [part[:, :: 1 + part.shape[1] // MAX_COLUMNS] for part in parts]
    return np.hstack([part for part in thinned if part.dtype.kind in "biuf"], dtype=float)


def repeats_its_luck(rounds: Sequence[Array]) -> bool:
    """Do the lanes differ from each other, and yet no round from another?"""
    is_repeated = all(np.array_equal(rounds[0], other) for other in rounds[1:])
    return is_repeated and bool(np.ptp(rounds[0], axis=0).any())


def groups_differ(groups: Sequence[Array], error_rate: float) -> bool:
    """In any column, by a one-way analysis of variance on ranks with Bonferroni's correction."""
    from scipy import stats

    ranks = stats.rankdata(np.concatenate(groups), axis=0)
    ranks = ranks[:, np.ptp(ranks, axis=0) > 0]
    if not ranks.size or len(ranks) == len(groups):
        return False
    parts = np.split(ranks, np.cumsum([len(group) for group in groups[:-1]]))
    with warnings.catch_warnings(action="ignore", category=stats.ConstantInputWarning):
        p_values = stats.f_oneway(*parts).pvalue  # 0 where the lanes of each group are all alike
    return bool((p_values < error_rate / ranks.shape[1]).any())
