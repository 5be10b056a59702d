"""Named streams of seeds. An episode's randomness follows from its stream and its number alone.

The stream of a log's own episodes is part of the log format.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import count
from typing import Any, Self

import numpy as np

from causaltraj.core.types import Array

STEPS_PER_BLOCK = 64
# Positions in a step's draws. The default action takes the rest.
COIN, POLICY_DRAW, DEFAULT_DRAW = 0, 1, 2
GOLDEN_RATIO = 0x9E3779B97F4A7C15  # its fractional part, in 64 bits


class Purpose(IntEnum):
    """What a stream's episodes are for. The numbers enter the seeds, and never change."""

    LOG = 0
    EVALUATION = 1
    PILOT = 2
    LEARNING = 3
    FORK = 4
    SEARCH = 5
    CONFIRMATION = 6
    MEASUREMENT = 7
    SHAPLEY = 8
    PAIRS = 9
    TUNING = 10
    SPREADS = 11
    WIRING = 12


# The reset seeds are cut into four quarters. Streams that choose something draw from the first
# two, and streams that judge it from the others. A measurement judges what a confirmation chose.
CHOOSING_QUARTERS = (0, 1)
JUDGING_QUARTERS = {
    Purpose.EVALUATION: (2, 3),
    Purpose.PAIRS: (2, 3),
    Purpose.CONFIRMATION: (2,),
    Purpose.MEASUREMENT: (3,),
}


@dataclass(frozen=True)
class EpisodeSeed:
    seed: int
    purpose: Purpose
    episode: int
    reset: int | None = None  # a seed that the user chose
    by_parity: bool = False  # as in log format 1
    attempt: int = 0  # how many earlier episodes of this number were discarded

    def numbered(self, episode: int) -> Self:
        return replace(self, episode=episode)

    def stream(self, purpose: Purpose) -> Self:
        """The first episode of another stream of the same seed."""
        return replace(self, purpose=purpose, episode=0, reset=None)

    def episodes(self, count: int) -> list[Self]:
        return [self.numbered(self.episode + offset) for offset in range(count)]

    def from_reset(self, reset: int) -> Self:
        """An episode that its reset seed alone names, so that a user can ask for it again."""
        return replace(self, purpose=Purpose.EVALUATION, episode=reset, reset=reset)

    def replayable(self, number: int) -> Self:
        """This stream's reset of that number, as an episode that its reset seed alone names."""
        return self.from_reset(self.numbered(number).reset_seed())

    def replayables(self, start: int = 0) -> Iterator[Self]:
        return map(self.replayable, count(start))

    def _sequence(self, stream: int, *lane: int) -> np.random.SeedSequence:
        retry = (self.attempt,) if self.attempt else ()
        key = (self.purpose, self.episode, stream, *retry, *lane)
        return np.random.SeedSequence(self.seed, spawn_key=key)

    def reset_seed(self) -> int:
        """A 31-bit seed from the stream's own quarters.

        The quarters are told apart by a Fibonacci hash, so each has every residue of any small
        number equally often, and an environment may pick its level as `seed % n`.
        """
        if self.reset is not None:
            return self.reset
        quarters = JUDGING_QUARTERS.get(self.purpose, CHOOSING_QUARTERS)
        word = int(self._sequence(0).generate_state(1)[0])
        if self.by_parity:
            seed = (word >> 2 << 1) + (self.purpose in JUDGING_QUARTERS)
            return seed if len(quarters) > 1 else seed & ~2 | (quarters[0] & 1) << 1
        seed = word >> 1
        # Neighbours hash 0.62 of a turn apart, so this takes only a few steps.
        while (seed * GOLDEN_RATIO >> 62) & 3 not in quarters:
            seed = (seed + 1) % 2**31
        return seed

    def step_rng(self, first_step: int, action_size: int) -> np.random.Generator:
        """For the steps' uniform draws. A step gets the same ones whatever happened before it."""
        bits = np.random.PCG64(self._sequence(1))
        return np.random.Generator(bits.advance(first_step * (DEFAULT_DRAW + action_size)))

    def policy_rng(self, *lane: int) -> np.random.Generator:
        return np.random.default_rng(self._sequence(2, *lane))

    def turns_rng(self) -> np.random.Generator:
        """For the order in which several policies play this episode, or in which lanes are used."""
        return np.random.default_rng(self._sequence(3))


def keyed_uniforms(keys: Array, steps: Array, streams: Array) -> Array:
    """[lanes, streams] A draw follows from its lane's key, its step and its stream alone."""
    moments = _mixed(_mixed(keys) + steps.astype(np.uint64))
    return ((_mixed(moments[:, None] + _mixed(streams)) >> np.uint64(12)) + 0.5) / 2**52


def _mixed(words: Array) -> Array:
    """SplitMix64's output for these counters (Steele, Lea and Flood, 2014)."""
    words = (words + np.uint64(1)) * np.uint64(GOLDEN_RATIO)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


class StepDraws:
    """The draws of the episodes that are under way, each from its own seed."""

    def __init__(self, n_lanes: int, action_size: int) -> None:
        self._action_size = action_size
        self._seeds: list[Any] = [None] * n_lanes
        self._rngs: list[Any] = [None] * n_lanes
        self._blocks = np.empty((n_lanes, STEPS_PER_BLOCK, DEFAULT_DRAW + action_size))
        self._ends = np.zeros(n_lanes, int)  # the step after each block

    def start(self, lane: int, seed: EpisodeSeed) -> None:
        self._seeds[lane] = seed
        self._rngs[lane] = None
        self._ends[lane] = 0

    def at(self, lanes: Array, steps: Array) -> Array:
        ends = self._ends[lanes]
        for row in (steps >= ends).nonzero()[0].tolist():
            lane, step = int(lanes[row]), int(steps[row])
            if self._rngs[lane] is None or step > ends[row]:
                self._rngs[lane] = self._seeds[lane].step_rng(step, self._action_size)
            self._rngs[lane].random(out=self._blocks[lane])
            self._ends[lane] = ends[row] = step + STEPS_PER_BLOCK
        return self._blocks[lanes, steps - ends]
