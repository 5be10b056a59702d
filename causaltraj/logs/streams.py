"""Each episode's randomness, derived from the seed and the episode's number alone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import chain, count
from typing import Self

import numpy as np

STEPS_PER_BLOCK = 32
# Positions in a step's draws. The default action takes the rest.
COIN, POLICY_DRAW, DEFAULT_DRAW = 0, 1, 2
GOLDEN_RATIO = 0x9E3779B97F4A7C15  # its fractional part, in 64 bits


class Purpose(IntEnum):
    LOG = 0
    EVALUATION = 1
    PILOT = 2
    LEARNING = 3
    FORK = 4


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

    def from_reset(self, reset: int) -> Self:
        """An episode that its reset seed alone names, so that a user can ask for it again."""
        return replace(self, episode=reset, reset=reset)

    def _sequence(self, stream: int) -> np.random.SeedSequence:
        retry = (self.attempt,) if self.attempt else ()
        key = (self.purpose, self.episode, stream, *retry)
        return np.random.SeedSequence(self.seed, spawn_key=key)

    def reset_seed(self) -> int:
        """A 31-bit seed. Evaluation draws from one half of them, and all else from the other.

        The halves are told apart by a Fibonacci hash, so each has every residue of any small
        number equally often, and an environment may pick its level as `seed % n`.
        """
        if self.reset is not None:
            return self.reset
        half, word = self.purpose == Purpose.EVALUATION, int(self._sequence(0).generate_state(1)[0])
        if self.by_parity:
            return (word >> 2 << 1) + half
        seed = word >> 1
        # Neighbours hash 0.62 of a turn apart, so this takes at most two steps.
        while (seed * GOLDEN_RATIO >> 63) & 1 != half:
            seed = (seed + 1) % 2**31
        return seed

    def step_draws(self, action_size: int) -> Iterator[list[float]]:
        """Per step, uniform numbers. A step gets the same ones whatever happened before it."""
        rng = np.random.default_rng(self._sequence(1))
        shape = (STEPS_PER_BLOCK, DEFAULT_DRAW + action_size)
        return chain.from_iterable(rng.random(shape).tolist() for _ in count())

    def policy_rng(self) -> np.random.Generator:
        return np.random.default_rng(self._sequence(2))
