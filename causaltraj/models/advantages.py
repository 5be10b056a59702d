"""Steps of randomized play, and how much better than expected each went."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from causaltraj.core.types import Array
from causaltraj.models.mlp import HIDDEN, MLP, RATE, Trainer

DISCOUNT = 0.99
TD_LAMBDA = 0.93
GAE_LAMBDA = 0.85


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


class Scaling:
    """Standardizes features as the first round showed them."""

    def __init__(self, inputs: Array) -> None:
        self._centre = inputs.mean(axis=0)
        spread = inputs.std(axis=0)
        varies = spread > 1e-6 * (1 + np.abs(self._centre))
        self._factor = 1 / np.where(varies, spread, np.float32(1))

    def __call__(self, inputs: Array) -> Array:
        return (inputs - self._centre) * self._factor

    def folded_into(self, network: MLP) -> MLP:
        """A copy of the network that takes raw features."""
        (weights, biases), *rest = network.layers
        weights = weights * self._factor[:, None]
        first = weights, biases - self._centre @ weights
        return MLP((first, *((w.copy(), b.copy()) for w, b in rest)))


class ValueModel:
    """The values of the reward and of any per-step costs. Each fit goes on from the last."""

    def __init__(self, width: int, n_costs: int, rng: np.random.Generator) -> None:
        self._trainer = Trainer([width, *HIDDEN, 1 + n_costs], rng)
        self._reward_scale = 0.0
        self._base = np.zeros(1 + n_costs)

    def advantages(self, played: Batch, inputs: Array, updates: int, *costs: Array) -> Array:
        """[1 + costs, steps] The reward's are in units of the returns' first spread."""
        if not self._reward_scale:
            returns = discounted_sums(played.reward[:, None], played.last, DISCOUNT)
            if not returns.std():
                return np.zeros((len(self._base), len(inputs)))
            self._reward_scale = float(returns.std())
            self._base[0] = played.reward.mean() / self._reward_scale / (1 - DISCOUNT)
        gains = np.column_stack([played.reward / self._reward_scale, *costs])
        for _ in range(2):
            values = self._trainer.network(inputs)
            errors = gae(played, gains, values + self._base, TD_LAMBDA)
            self._trainer.fit_targets(inputs, values + errors, 3 * updates // 4, RATE)
        values = self._trainer.network(inputs) + self._base
        return gae(played, gains, values, GAE_LAMBDA).T


def gae(played: Batch, gains: Array, values: Array, decay: float) -> Array:
    """Generalized advantage estimation.

    A time-out hides the next step, so its own step counts as having gone as expected.
    """
    errors = gains + DISCOUNT * np.roll(values, -1, axis=0) * ~played.last[:, None] - values
    known = (played.terminated | ~played.last)[:, None]
    return discounted_sums(errors * known, played.last, DISCOUNT * decay)


def discounted_sums(values: Array, last: Array, decay: float) -> Array:
    """[steps, columns] Decaying sums to each episode's end."""
    from scipy.signal import lfilter

    sums = lfilter([1], [1, -decay], values[::-1], axis=0)[::-1]
    after = np.flatnonzero(last)[np.cumsum(last) - last] + 1
    beyond = np.vstack([sums, np.zeros(values.shape[1])])[after]
    return sums - decay ** (after - np.arange(len(last)))[:, None] * beyond
