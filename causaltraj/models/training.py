"""Fitting a `MLP` by Adam, on losses that no library's estimator takes."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from causaltraj.core.types import Array
from causaltraj.models.mlp import MLP

HIDDEN = (64, 64)
RATE = 4e-3
BATCH_ROWS = 256
# By the rows that a round adds. Fewer underfit a small round, and more learn it by heart.
UPDATES = {500: 100, 1500: 300, 12_000: 300, 80_000: 2000}
BETA1 = np.float32(0.9)
BETA2 = np.float32(0.99)
WARMUP_UPDATES = 50
# Takes a batch's row numbers and outputs, and gives the loss's gradient in those outputs.
Gradient = Callable[[Array, Array], Array]


def updates_for(new_rows: int) -> int:
    return int(np.interp(new_rows, list(UPDATES), list(UPDATES.values())))


class Trainer:
    """A network that goes on from where its last fit ended. At first all its outputs are 0."""

    def __init__(self, sizes: Sequence[int], rng: np.random.Generator) -> None:
        count = sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))
        self.params = np.zeros(count, np.float32)
        self.grads = np.zeros(count, np.float32)
        self.network = MLP.over(self.params, sizes)
        self._grad_layers = MLP.over(self.grads, sizes).layers
        self._m = np.zeros(count, np.float32)
        self._v = np.zeros(count, np.float32)
        self._rng = rng
        self._updates = 0
        for weights, _ in self.network.layers[:-1]:
            weights[:] = rng.normal(0, np.sqrt(2 / len(weights)), weights.shape)

    def fit(self, inputs: Array, gradient: Gradient, updates: int, rate: float) -> None:
        """The rate falls to 0 over the updates, which averages the last batches' noise away."""
        batches = self._rng.integers(len(inputs), size=(updates, BATCH_ROWS))
        for number, rows in enumerate(batches):
            self.backpropagate(inputs[rows], partial(gradient, rows))
            self._updates += 1
            self._m += (1 - BETA1) * (self.grads - self._m)
            self._v += (1 - BETA2) * (self.grads**2 + 1e-24 - self._v)
            step = rate * (1 - number / updates) * min(1, self._updates / WARMUP_UPDATES)
            self.params -= step * self._m / (np.sqrt(self._v) + 1e-8)

    def backpropagate(self, inputs: Array, gradient: Callable[[Array], Array]) -> None:
        """Set `grads` to the gradient of the batch's mean loss."""
        layers = self.network.layers
        activations = [inputs]
        for weights, biases in layers[:-1]:
            activations.append(np.maximum(activations[-1] @ weights + biases, 0))
        delta = gradient(activations[-1] @ layers[-1][0] + layers[-1][1]) / len(inputs)
        for index in reversed(range(len(layers))):
            weight_grads, bias_grads = self._grad_layers[index]
            np.matmul(activations[index].T, delta, out=weight_grads)
            delta.sum(axis=0, out=bias_grads)
            if index:
                delta = delta.dot(layers[index][0].T) * (activations[index] > 0)

    def fit_targets(self, inputs: Array, targets: Array, updates: int, rate: float) -> None:
        """By least squares, to [rows, outputs] targets."""
        targets = targets.astype(np.float32)
        self.fit(inputs, lambda rows, outputs: outputs - targets[rows], updates, rate)

    def fit_slopes(self, inputs: Array, regressors: Array, target: Array, updates: int) -> Array:
        """[rows, regressors] A linear regression whose slopes are the network's outputs."""
        regressors = regressors.astype(np.float32)
        target = target.astype(np.float32)

        def gradient(rows: Array, slopes: Array) -> Array:
            own = regressors[rows]
            return own * ((slopes * own).sum(axis=1) - target[rows])[:, None]

        self.fit(inputs, gradient, updates, RATE)
        return self.network(inputs)
