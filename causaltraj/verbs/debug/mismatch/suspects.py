"""Edits that bring far inputs back to what the policy saw in training."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from causaltraj.core.types import Array
from causaltraj.edits.edits import Edit
from causaltraj.edits.wiring import HOLD, SCALE, SHIFT
from causaltraj.rollout.far_inputs import FAR, SILENT, Training, telling_steps, with_silent
from causaltraj.rollout.numbers import MAX_PIECES, Numbers
from causaltraj.verbs.debug.mismatch.factors import known_factors, ratio_words

ROUGHLY = math.log(4)  # A failing policy's inputs spread otherwise, so a ratio is no more exact.


def suspects(inputs: Numbers, training: Training, episodes: Sequence[Array]) -> Iterator[Edit]:
    if not episodes:
        return
    seen = telling_steps(training, episodes)
    is_far = with_silent(inputs, training, training.distances(seen) > FAR)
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
