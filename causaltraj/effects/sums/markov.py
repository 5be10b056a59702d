"""The Markov model of a large log, from its sums."""

import numpy as np
from scipy import sparse

from causaltraj.core.types import Array
from causaltraj.effects.markov_model import TwoArmModel
from causaltraj.effects.sums.state_sums import StateSums


def model_from_sums(found: StateSums, discount: float) -> TwoArmModel:
    """An arm that has no row in a state borrows the other arm's."""
    sums = found.sums
    weight = sums["weight"]

    def mean(name: str) -> Array:
        own = sums[name] / np.maximum(weight, 1e-300)
        return np.where(weight > 0, own, own[:, ::-1])

    goes_on = mean("goes_on")
    moves = []
    for arm in (1, 0):  # The model has the default first.
        links = found.moves[arm]
        links = links + sparse.diags_array(1.0 * (links.sum(axis=1) == 0)) @ found.moves[1 - arm]
        scale = goes_on[:, arm] / np.maximum(links.sum(axis=1), 1e-300)
        moves.append(sparse.csr_array(sparse.diags_array(scale) @ links))
    start = sums["starts"] / sums["starts"].sum()
    return TwoArmModel(tuple(moves), mean("reward").T[::-1], start, weight.T[::-1], discount)
