"""The measure that makes units comparable: how far a disturbance moves the signals that it touches.

It is the root mean square distance between the true and the disturbed numbers, each counted in its
own standard deviations, on the undisturbed policy's episodes.
"""

import math
from collections.abc import Mapping

import numpy as np

from causaltraj.core.types import Array
from causaltraj.edits.disturbances import DELAY, DROPOUT, GAIN
from causaltraj.edits.targets import Signal, Target
from causaltraj.rollout.spreads import Recording

MAX_LAG = 64


class Distortions:
    def __init__(self, recording: Recording, spreads: Mapping[Signal, Array]) -> None:
        self._recording = recording
        self._spreads = spreads
        self._squares = {own: np.mean(self._values(own) ** 2, axis=0) for own in spreads}
        self._changes: dict[Signal, Array] = {}

    def size(self, target: Target) -> float:
        """Of its numbers, as a root mean square."""
        return float(np.sqrt(target.values(self._squares).mean()))

    def of(self, kind: str, target: Target, dose: float, is_in_sd: bool) -> float:
        """NaN where none of the numbers varies."""
        spreads = target.values(self._spreads)
        if not (varies := spreads > 0).any():
            return math.nan
        if kind in (DELAY, DROPOUT):
            by_lag = target.values({s.signal: self._by_lag(s.signal) for s in target.spans})
            by_lag, lags = by_lag[:, varies].sum(axis=1), np.arange(MAX_LAG + 1)
            if kind == DELAY:
                return float(np.interp(dose, lags, np.sqrt(by_lag)))
            return math.sqrt(-np.diff(dose**lags, append=0) @ by_lag)
        if not target.is_amount:  # Two independent draws lie the root of 2 sd apart.
            return math.sqrt(2 * dose * varies.sum())
        moved = np.sqrt(target.values(self._squares)) if kind == GAIN else spreads**is_in_sd
        return float(dose * np.linalg.norm(moved[varies] / spreads[varies]))

    def _values(self, signal: Signal) -> Array:
        return np.nan_to_num(self._recording.joined(signal).astype(float), posinf=0, neginf=0)

    def _by_lag(self, signal: Signal) -> Array:
        """[lags, numbers] The mean square change over so many steps, in variances."""
        if signal not in self._changes:
            values = self._values(signal)
            steps = np.concatenate([range(len(own[signal])) for own in self._recording.episodes])
            rows = np.arange(len(values))

            def change(others: Array) -> Array:
                gaps = values - values[others]
                return np.mean(gaps**2 if signal.is_amount else gaps != 0, axis=0)

            variance = change(np.random.default_rng(0).permutation(rows)) / 2
            lagged = [change(rows - np.minimum(lag, steps)) for lag in range(MAX_LAG + 1)]
            self._changes[signal] = np.array(lagged) / np.where(variance > 0, variance, 1)
        return self._changes[signal]
