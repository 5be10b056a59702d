"""A small neural network as plain arrays, so that using a gate needs nothing but NumPy."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np

from causaltraj.core.types import Array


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
