"""Each episode's randomness, derived from the seed and the episode's number alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import chain, count

import numpy as np

STEPS_PER_BLOCK = 32
# Positions in a step's draws. The default action takes the rest.
COIN, POLICY_DRAW, DEFAULT_DRAW = 0, 1, 2


class Purpose(IntEnum):
    LOG = 0
    EVALUATION = 1
    PILOT = 2


@dataclass(frozen=True)
class EpisodeSeed:
    seed: int
    purpose: Purpose
    episode: int
    reset: int | None = None  # a seed that the user chose

    def _sequence(self, stream: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(self.seed, spawn_key=(self.purpose, self.episode, stream))

    def reset_seed(self) -> int:
        """Odd for evaluation and even otherwise, so that evaluation never repeats a log's reset."""
        if self.reset is not None:
            return self.reset
        word = int(self._sequence(0).generate_state(1)[0])
        return (word >> 2 << 1) + (self.purpose == Purpose.EVALUATION)

    def step_draws(self, action_size: int) -> Iterator[list[float]]:
        """Per step, uniform numbers. A step gets the same ones whatever happened before it."""
        rng = np.random.default_rng(self._sequence(1))
        shape = (STEPS_PER_BLOCK, DEFAULT_DRAW + action_size)
        return chain.from_iterable(rng.random(shape).tolist() for _ in count())

    def policy_rng(self) -> np.random.Generator:
        return np.random.default_rng(self._sequence(2))
