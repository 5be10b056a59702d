"""Inputs far outside what the policy saw in training."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from causaltraj.core.text import rough
from causaltraj.core.types import Array
from causaltraj.rollout.numbers import Numbers

FAR = 10  # standard deviations, as a root mean square. A policy that falls seldom gets so far.
OPENINGS = (1, 4, 16, 64, 256)
SILENT = 1e-3  # The running variance of a constant starts at 1, and so never quite reaches 0.


class Training(NamedTuple):
    """For each input. NaN where that is not known."""

    means: Array
    spreads: Array

    @classmethod
    def of(cls, inputs: Numbers) -> "Training | None":
        known = inputs.system.training
        if not known.keys() & {own.keys for own in inputs.signals}:
            return None
        parts = (
            known.get(own.keys or (), np.full((2, own.size), np.nan)) for own in inputs.signals
        )
        return cls(*np.hstack(list(parts)))

    def distances(self, seen: Array) -> Array:
        """Of [steps, inputs], in standard deviations."""
        gaps = np.sqrt(np.mean((seen - self.means) ** 2, axis=0))
        return np.nan_to_num(gaps / np.maximum(self.spreads, 1e-6))


def far_sentences(
    inputs: Numbers, training: Training | None, episodes: Sequence[Array]
) -> list[str]:
    if training is None or not episodes:
        return []
    distances = training.distances(telling_steps(training, episodes))
    if not (is_far := distances > FAR).any():
        return []
    return [
        "Some inputs lie far outside what the policy saw in training, by its own normalizing "
        f"statistics: {inputs.words(np.flatnonzero(with_silent(inputs, training, is_far)))}, by "
        f"up to {rough(distances.max())} standard deviations. This simulator "
        "may differ from the one that it was trained in."
    ]


def telling_steps(training: Training, episodes: Sequence[Array]) -> Array:
    """The fewest opening steps that show far inputs. Later, its failing may be the cause."""
    for steps in OPENINGS:
        seen = np.concatenate([own[:steps] for own in episodes])
        if (training.distances(seen) > FAR).any():
            break
    return seen


def with_silent(inputs: Numbers, training: Training, is_far: Array) -> Array:
    """Inputs that were constant in training go together, also those that have not stirred yet."""
    flags = is_far.copy()
    for columns in inputs.pieces(training.spreads < SILENT):
        flags[columns] = is_far[columns].any()
    return flags
