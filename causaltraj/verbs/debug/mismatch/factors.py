"""The known numbers behind a scale, such as a change of unit."""

import math

import numpy as np

from causaltraj.core.text import number
from causaltraj.models.rule_finder import roundest

# A number is so many times as large in the first unit as in the second.
UNITS = {
    180 / math.pi: ("degrees", "radians"),
    2 * math.pi: ("radians", "turns"),
    30 / math.pi: ("turns a minute", "radians a second"),
    9.81: ("m/s²", "units of gravity"),
    1 / 0.3048: ("feet", "metres"),
    1 / 0.0254: ("inches", "metres"),
    100.0: ("centimetres or percent", "metres or shares"),
    1000.0: ("thousandths, such as millimetres,", "whole units"),
}


def known_factors() -> dict[float, str]:
    """Each with its likely cause."""
    causes = {factor: f"{ours} in place of {theirs}" for factor, (ours, theirs) in UNITS.items()}
    inverse = {
        1 / f: f"{theirs} in place of {ours.rstrip(',')}" for f, (ours, theirs) in UNITS.items()
    }
    return causes | inverse


def snapped(ratio: float, margin: float) -> float:
    """A known factor within that margin of the logarithm, or else the roundest number there."""
    nearest = min(known_factors(), key=lambda own: abs(math.log(own / ratio)))
    ends = ratio * np.exp([-margin, margin])
    direct, inverse = (float(roundest(own[:1], own[1:])[0]) for own in (ends, 1 / ends[::-1]))
    digits = [len(f"{own:.9e}".partition("e")[0].rstrip("0")) for own in (direct, inverse)]
    gaps = np.abs(
        np.log(np.array([nearest, direct if digits[0] <= digits[1] else 1 / inverse]) / ratio)
    )
    if gaps[0] <= margin and (min(digits) > 2 or gaps[0] <= gaps[1] + margin / 2):
        return nearest
    return direct if digits[0] <= digits[1] else 1 / inverse


def ratio_words(ratio: float) -> str:
    cause = known_factors().get(ratio)
    return f"{number(ratio)} times as large here" + f" (likely {cause})" * bool(cause)
