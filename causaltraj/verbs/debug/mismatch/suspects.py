"""Inputs far outside what the policy saw in training, and the edits that bring them back."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from causaltraj.core.text import rough
from causaltraj.core.types import Array
from causaltraj.edits.edits import Edit
from causaltraj.edits.wiring import HOLD, SCALE, SHIFT
from causaltraj.verbs.debug.mismatch.naming import MAX_PIECES, Numbers, known_factors, ratio_words

FAR = 10  # standard deviations, as a root mean square. A policy that falls seldom gets so far.
OPENINGS = (1, 4, 16, 64, 256)
SILENT = 1e-3  # The running variance of a constant starts at 1, and so never quite reaches 0.
ROUGHLY = math.log(4)  # A failing policy's inputs spread otherwise, so a ratio is no more exact.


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
    distances = training.distances(_telling(training, episodes))
    if not (is_far := distances > FAR).any():
        return []
    return [
        "Some inputs lie far outside what the policy saw in training, by its own normalizing "
        f"statistics: {inputs.words(np.flatnonzero(_with_silent(inputs, training, is_far)))}, by "
        f"up to {rough(distances.max())} standard deviations. This simulator "
        "may differ from the one that it was trained in."
    ]


def _telling(training: Training, episodes: Sequence[Array]) -> Array:
    """The fewest opening steps that show far inputs. Later, its failing may be the cause."""
    for steps in OPENINGS:
        seen = np.concatenate([own[:steps] for own in episodes])
        if (training.distances(seen) > FAR).any():
            break
    return seen


def _with_silent(inputs: Numbers, training: Training, is_far: Array) -> Array:
    """Inputs that were constant in training go together, also those that have not stirred yet."""
    flags = is_far.copy()
    for columns in inputs.pieces(training.spreads < SILENT):
        flags[columns] = is_far[columns].any()
    return flags


def suspects(inputs: Numbers, training: Training, episodes: Sequence[Array]) -> Iterator[Edit]:
    if not episodes:
        return
    seen = _telling(training, episodes)
    is_far = _with_silent(inputs, training, training.distances(seen) > FAR)
    is_silent = training.spreads < SILENT
    if (is_far & is_silent).any():
        columns = np.flatnonzero(is_far & is_silent)
        finding = "{name} constant where the policy was trained, and not so here"
        yield inputs.edit(HOLD, columns, training.means[columns].round(3) + 0.0, finding)
    for columns in inputs.pieces(_with_groups(inputs, is_far & ~is_silent))[:MAX_PIECES]:
        own = Training(training.means[columns], training.spreads[columns])
        yield from _mends(inputs, columns, own, seen[:, columns])


def _with_groups(inputs: Numbers, flags: Array) -> Array:
    """A sensor's numbers share their unit."""
    groups = (g for g in inputs.system.targets.groups.values() if g.shares_unit)
    wholes = [inputs.flags(group.spans) for group in groups]
    return np.any([flags, *(own for own in wholes if (own & flags).any())], axis=0)


def _mends(inputs: Numbers, columns: Array, training: Training, seen: Array) -> Iterator[Edit]:
    sizes = np.sqrt(np.mean(seen**2, axis=0)) / np.hypot(*training)
    ratio = float(f"{np.exp(np.median(np.log(sizes + 1e-12))):.1g}")
    known = [own for own in known_factors() if abs(math.log(own / ratio)) < ROUGHLY]
    for factor in (*known, ratio, ratio / 2):
        finding = f"{{name}} about {ratio_words(factor)}"
        yield inputs.edit(SCALE, columns, np.array(float(f"{1 / factor:.6g}")), finding)
    finding = "{name} far from what the policy saw in training"
    for verb, values in ((SHIFT, training.means - seen.mean(axis=0)), (HOLD, training.means)):
        yield inputs.edit(verb, columns, np.array([float(f"{own:.3g}") for own in values]), finding)
