"""Steps of randomized play, as the arrays that models are fitted to."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from causaltraj.core.types import Array


class Batch(NamedTuple):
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
    failed: Array  # on the last step of an episode that failed
    finished: Array  # the episode was not stopped by the budget

    @classmethod
    def joined(cls, batches: Iterable["Batch"]) -> Self:
        return cls(*map(np.concatenate, zip(*batches, strict=True)))

    @property
    def episode(self) -> Array:
        return np.cumsum(self.last) - self.last

    def returns(self) -> Array:
        """Of the episodes that finished; of all if none did."""
        returns = np.bincount(self.episode, self.reward)
        finished = self.finished[self.last]
        return returns[finished] if finished.any() else returns

    @property
    def episode_length(self) -> float:
        n_finished = (self.last & self.finished).sum()
        return float(self.finished.sum() / n_finished if n_finished else len(self.last))
