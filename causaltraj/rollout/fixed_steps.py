"""Playing an exact number of steps, in spans that each play episodes until their share is spent."""

from itertools import pairwise
from typing import Any

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.moments import Controller, Moment
from causaltraj.core.types import Array
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.models.advantages import Batch
from causaltraj.rollout.requests import Episodes, Job, Reader, Request
from causaltraj.states.gate_models import spreads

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


def play_span(span: range, controller: Controller, stream: EpisodeSeed) -> Job:
    played = []
    left = len(span)
    numbers = iter(span)
    while left:
        played.append((yield Request(stream.numbered(next(numbers)), controller, horizon=left)))
        left -= len(played[-1].steps["reward"])
    return played


class BatchReader(Reader):
    """For a system whose states are a model's inputs."""

    def columns(self, moment: Moment) -> dict[str, Any]:
        return {"inputs": moment.states, "spread": spreads(moment), "own_action": moment.own}


def batch_of(played: Episodes) -> Batch:
    outcomes, episode, last = played.outcomes.flagged(False), played.episode, played.is_last
    if played.steps["inputs"].ndim > 1:
        check_finite(played.steps["inputs"])
    return Batch(
        **played.steps,
        last=last,
        terminated=last & outcomes.terminated[episode],
        failed=last & (outcomes.failed == 1)[episode],
        finished=~outcomes.stopped[episode],
    )


def check_finite(rows: Array) -> Array:
    if not np.isfinite(rows).all():
        raise InputError(
            "An observation or its features hold NaN or infinity. Learning needs finite numbers."
        )
    return rows
