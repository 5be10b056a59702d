"""A small neural network as plain arrays, and its fitting by Adam."""

import base64
import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np

from causaltraj.core.types import Array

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


@dataclass(frozen=True, eq=False)
class MLP:
    """Linear layers with ReLUs between them, in single precision."""

    layers: tuple[tuple[Array, Array], ...]  # [inputs, outputs] weights and [outputs] biases

    def __call__(self, inputs: Array) -> Array:
        """[outputs] for [inputs], or [rows, outputs] for [rows, inputs]."""
        *hidden, (weights, biases) = self.layers
        for inner, inner_biases in hidden:
            inputs = np.maximum(inputs @ inner + inner_biases, 0)
        return inputs @ weights + biases

    @property
    def n_inputs(self) -> int:
        return len(self.layers[0][0])

    def to_data(self) -> dict[str, Any]:
        params = np.concatenate([array.ravel() for layer in self.layers for array in layer])
        sizes = [self.n_inputs, *(len(biases) for _, biases in self.layers)]
        return {
            "sizes": sizes,
            "float32": base64.b64encode(params.astype("<f4").tobytes()).decode(),
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Self:
        params = np.frombuffer(base64.b64decode(data["float32"]), "<f4").astype(np.float32)
        return cls.over(params, data["sizes"])

    @classmethod
    def over(cls, params: Array, sizes: Sequence[int]) -> Self:
        """A network whose layers are views of one flat array."""
        if len(params) != sum((i + 1) * o for i, o in pairwise(sizes)) or len(sizes) < 2:
            raise ValueError("the network's sizes do not fit its parameters")
        layers = []
        start = 0
        for inputs, outputs in pairwise(sizes):
            block = params[start : (start := start + (inputs + 1) * outputs)].reshape(
                inputs + 1, outputs
            )
            layers.append((block[:-1], block[-1]))
        return cls(tuple(layers))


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

    def copy(self) -> "Trainer":
        sizes = [self.network.n_inputs, *(len(biases) for _, biases in self.network.layers)]
        other = Trainer(sizes, copy.deepcopy(self._rng))
        other.params[:] = self.params
        return other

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
