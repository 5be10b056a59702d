"""Rounds of randomized play within a budget of steps."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.logs.designs import Controller
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.engine import Episode, Playing, Simulator
from causaltraj.rollout.workers import Runner

MOST_LANES, LANES_PER_TASK = 32, 8
EPISODES_PER_LANE = 4


class Round(NamedTuple):
    """A row per step. An episode's steps are adjacent."""

    inputs: Array
    spread: Array
    own_action: Array  # the policy's, where `policy_action` is the patched policy's
    followed: Array
    propensity: Array
    reward: Array
    action: Array
    policy_action: Array
    last: Array
    terminated: Array
    finished: Array  # the episode was not cut by the budget

    @classmethod
    def joined(cls, rounds: Iterable["Round"]) -> Self:
        return cls(*map(np.concatenate, zip(*rounds, strict=True)))

    @property
    def episode(self) -> Array:
        return np.cumsum(self.last) - self.last

    def returns(self) -> Array:
        """Of the episodes that finished; of all if none did."""
        returns, finished = np.bincount(self.episode, self.reward), self.finished[self.last]
        return returns[finished] if finished.any() else returns

    @property
    def episode_length(self) -> float:
        n_finished = (self.last & self.finished).sum()
        return float(self.finished.sum() / n_finished if n_finished else len(self.last))


class Player:
    """Plays rounds, whose episodes depend on the seed and on nothing about the workers."""

    def __init__(
        self, runner: Runner, seed: int, advance: Callable[[int], None], spent: int = 0
    ) -> None:
        self._runner, self._advance = runner, advance
        self._first, self.steps = EpisodeSeed(seed, Purpose.LEARNING, 0), spent

    def play(self, controller: Controller, steps: int, episode_length: float) -> Round:
        """Exactly `steps` steps, in lanes that each play episodes until their share is spent."""
        n_lanes = int(np.clip(steps // (EPISODES_PER_LANE * episode_length), 1, MOST_LANES))
        # A lane numbers its episodes from the steps before it, so no two share a number.
        starts = self.steps + np.arange(n_lanes + 1) * steps // n_lanes
        lanes = [range(*span) for span in pairwise(starts.tolist())]
        size = (
            MOST_LANES if self._runner.executor is None else min(LANES_PER_TASK, -(-n_lanes // 2))
        )
        task = partial(_play_lanes, controller, self._first)
        found = []
        for part in self._runner.map(
            partial(task, lanes[s : s + size]) for s in range(0, n_lanes, size)
        ):
            found.append(part)
            self._advance(len(part.last))
        self.steps += steps
        return Round.joined(found)


def _play_lanes(
    controller: Controller, first: EpisodeSeed, lanes: Sequence[range], simulator: Simulator
) -> Round:
    def play(lane: range, env: Any) -> Playing:
        episodes, left = [], len(lane)
        for number in lane:
            toss = controller.start_episode()
            played = yield from simulator.play(env, first.numbered(number), toss, most_steps=left)
            left -= len(played.steps)
            episodes.append(_as_round(played, finished=left > 0 or played.terminated))
            if not left:
                return Round.joined(episodes)

    return Round.joined(simulator.run(partial(play, lane) for lane in lanes))


def _as_round(played: Episode, finished: bool) -> Round:
    readings, *columns = zip(*played.steps, strict=True)
    inputs, spreads, own, _ = zip(*readings, strict=True)
    last = np.arange(len(inputs)) == len(inputs) - 1
    if not isinstance(inputs[0], str) and len(set(map(len, inputs))) > 1:
        raise InputError("The features must be equally many at every step.")
    rows = np.array(inputs, object if isinstance(inputs[0], str) else np.float32)
    ends = last, last & played.terminated, np.full(len(last), finished)
    found = Round._make([rows, *map(np.array, (spreads, own, *columns)), *ends])
    if not np.isfinite(found.reward).all():
        raise InputError("The environment gave a reward that is not finite. Rewards must be.")
    if rows.dtype != object and not np.isfinite(rows).all():
        raise InputError(
            "An observation or its features hold NaN or infinity. A gate needs finite numbers."
        )
    return found


class References(NamedTuple):
    """Mean returns and episode lengths of the policy alone and of the default action alone."""

    policy_return: float
    default_return: float
    policy_length: float
    default_length: float

    def recovered(self, mean_return: float) -> float:
        gain = self.policy_return - self.default_return
        return (mean_return - self.default_return) / gain if gain > 0 else math.nan
