"""Playing an exact number of steps, in spans that each play episodes until their share is spent."""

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
MAX_SPANS = 32
# A span's last episode is stopped early, so a span should hold several. But workers need spans.
EPISODES_PER_SPAN = 4
WANTED_SPANS = 16


def spans_for(first: int, steps: int, episode_length: float, n_lanes: int) -> list[range]:
    """A span numbers its episodes from the steps before it, so no two share a number."""
    n_episodes = steps / episode_length
    n_spans = max(n_episodes // EPISODES_PER_SPAN, min(n_episodes // 1.25, WANTED_SPANS))
    n_spans = int(np.clip(n_spans, 1, max(MAX_SPANS, n_lanes)))
    starts = first + np.arange(n_spans + 1) * steps // n_spans
    return [range(*span) for span in pairwise(starts.tolist())]


def play_span(
    simulator: Simulator, span: range, controller: Controller, stream: EpisodeSeed
) -> Playing:
    episodes = []
    left = len(span)
    numbers = iter(span)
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
