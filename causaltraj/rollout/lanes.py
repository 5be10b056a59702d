"""Playing an exact number of steps, in lanes that each play episodes until their share is spent."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.logs.designs import Controller
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.models.batch import Batch
from causaltraj.rollout.engine import Episode, Playing, Simulator
from causaltraj.rollout.requests import Reader, Request, play_request

UNEVEN = (
    "The features must be equally many at every step. If the observation's size changes, name a "
    "function that gives a fixed set of numbers (--features), or the state (--abstraction)."
)
MAX_LANES = 32
# A lane's last episode is stopped early, so a lane should hold several. But workers need lanes.
EPISODES_PER_LANE = 4
WANTED_LANES = 16


def lanes_for(first: int, steps: int, episode_length: float) -> list[range]:
    """A lane numbers its episodes from the steps before it, so no two share a number."""
    n_episodes = steps / episode_length
    n_lanes = max(n_episodes // EPISODES_PER_LANE, min(n_episodes // 1.25, WANTED_LANES))
    n_lanes = int(np.clip(n_lanes, 1, MAX_LANES))
    starts = first + np.arange(n_lanes + 1) * steps // n_lanes
    return [range(*span) for span in pairwise(starts.tolist())]


def play_lane(
    simulator: Simulator, lane: range, controller: Controller, stream: EpisodeSeed
) -> Playing:
    episodes = []
    left = len(lane)
    numbers = iter(lane)
    while left:
        request = Request(stream.numbered(next(numbers)), controller, horizon=left)
        episodes.append((yield from play_request(simulator, request, _BatchReader)))
        left -= len(episodes[-1].last)
    return Batch.joined(episodes)


class _BatchReader(Reader):
    """For a system whose states are a gate's readings."""

    def result(self, episode: Episode) -> Batch:
        readings, *columns = zip(*episode.steps, strict=True)
        inputs, spreads, own, _ = zip(*readings, strict=True)
        rows = np.array(inputs, object) if isinstance(inputs[0], str) else checked_rows(inputs)
        last = np.arange(len(rows)) == len(rows) - 1
        failed = last & bool(episode.ending.failed)
        ends = last, last & episode.terminated, failed, np.full(len(last), not episode.stopped)
        return Batch._make([rows, *map(np.array, (spreads, own, *columns)), *ends])


def checked_rows(inputs: Sequence[Array]) -> Array:
    """[steps, features]"""
    if len(set(map(len, inputs))) > 1:
        raise InputError(UNEVEN)
    rows = np.array(inputs, np.float32)
    if not np.isfinite(rows).all():
        raise InputError(
            "An observation or its features hold NaN or infinity. Learning needs finite numbers."
        )
    return rows
