"""Fitting a `Perceptron` by Adam, on losses that no library's estimator takes."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from causaltraj.core.types import Array
from causaltraj.states.network import Perceptron

HIDDEN, RATE, BATCH_ROWS = (64, 64), 4e-3, 256
# By the rows that a round adds. Fewer underfit a small round, and more learn it by heart.
UPDATES = {500: 100, 1500: 300, 12_000: 300, 80_000: 2000}
DECAYS = np.float32(0.9), np.float32(0.99)
# Takes a batch's row numbers and outputs, and gives the loss's gradient in those outputs.
Gradient = Callable[[Array, Array], Array]


def updates_for(new_rows: int) -> int:
    return int(np.interp(new_rows, list(UPDATES), list(UPDATES.values())))


class Trainer:
    """A network that goes on from where its last fit ended. At first all its outputs are 0."""

    def __init__(self, sizes: Sequence[int], rng: np.random.Generator) -> None:
        count = sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))
        self._numbers, self._slopes, self._mean, self._square = np.zeros((4, count), np.float32)
        self.network, self._gradient = (
            Perceptron.over(a, sizes) for a in (self._numbers, self._slopes)
        )
        for weights, _ in self.network.layers[:-1]:
            weights[:] = rng.normal(0, np.sqrt(2 / len(weights)), weights.shape)
        self._rng, self._updates = rng, 0

    def fit(self, inputs: Array, gradient: Gradient, updates: int, rate: float) -> None:
        """The rate falls to 0 over the updates, which averages the last batches' noise away."""
        batches = self._rng.integers(len(inputs), size=(updates, BATCH_ROWS))
        for number, rows in enumerate(batches):
            self._backpropagate(inputs[rows], partial(gradient, rows))
            self._updates += 1
            self._mean += (1 - DECAYS[0]) * (self._slopes - self._mean)
            self._square += (1 - DECAYS[1]) * (self._slopes**2 + 1e-24 - self._square)
            step = rate * (1 - number / updates) * min(1, self._updates / 50)
            self._numbers -= step * self._mean / (np.sqrt(self._square) + 1e-8)

    def _backpropagate(self, inputs: Array, gradient: Callable[[Array], Array]) -> None:
        layers, seen = self.network.layers, [inputs]
        for weights, biases in layers[:-1]:
            seen.append(np.maximum(seen[-1] @ weights + biases, 0))
        slope = gradient(seen[-1] @ layers[-1][0] + layers[-1][1]) / len(inputs)
        for index in reversed(range(len(layers))):
            weights, biases = self._gradient.layers[index]
            np.matmul(seen[index].T, slope, out=weights)
            slope.sum(axis=0, out=biases)
            if index:
                slope = slope.dot(layers[index][0].T) * (seen[index] > 0)

    def fit_targets(self, inputs: Array, targets: Array, updates: int, rate: float) -> None:
        """By least squares, to [rows, outputs] targets."""
        targets = targets.astype(np.float32)
        self.fit(inputs, lambda rows, outputs: outputs - targets[rows], updates, rate)

    def fit_slopes(self, inputs: Array, regressors: Array, target: Array, updates: int) -> Array:
        """[rows, regressors] A linear regression whose slopes are the network's outputs."""
        regressors, target = regressors.astype(np.float32), target.astype(np.float32)

        def gradient(rows: Array, slopes: Array) -> Array:
            own = regressors[rows]
            return own * ((slopes * own).sum(axis=1) - target[rows])[:, None]

        self.fit(inputs, gradient, updates, RATE)
        return self.network(inputs)
