"""What is tried on a policy: a kind, a target and a direction, at any dose.

A dose is the distance from no disturbance, so it is positive and does more harm as it grows.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.edits.disturbances import (
    BIAS,
    DELAY,
    DROPOUT,
    GAIN,
    NOISE,
    SD,
    VARY,
    Written,
    is_chance,
    suited,
    suits,
)
from causaltraj.edits.targets import Target
from causaltraj.rollout.system import System
from causaltraj.tasks.units import meaning_of
from causaltraj.verbs.stress.distortion import MAX_LAG, Distortions
from causaltraj.verbs.stress.staircase import rungs_between

# Those that hardware meets most come first, since a budget may not reach all.
KIND_ORDER = DELAY, NOISE, GAIN, BIAS, DROPOUT
STEPS, CHANCE, FACTOR, OWN_UNITS = "steps", "chance", "factor", "own units"
LEAST, START, MOST = 1e-4, 0.25, 100  # in standard deviations
MOST_GAIN = 10


@dataclass(frozen=True, eq=False)
class Stressor:
    kind: str
    name: str
    rungs: Array  # the doses that may be tried
    start: float
    unit: str
    sign: int = 0  # where there are two directions
    neutral: float = 0.0  # the size that changes nothing
    target: Target | None = None
    parent: "Stressor | None" = None  # of whose target this one is a part
    is_whole: bool = False

    @property
    def sweep(self) -> Array:
        """The doses that must all be tried before the policy is said to hold."""
        if self.kind == NOISE:  # More of it never does less harm.
            return np.zeros(0)
        if self.kind == DROPOUT:
            return 1 - 0.5 ** np.arange(1, 5)
        factor = 2 if self.kind in (DELAY, VARY) else 4
        doses = self.start * factor ** np.arange(-1.0, 12)
        return doses[doses < self.rungs[-1]]

    def size(self, dose: float) -> float:
        return float(f"{self.neutral + (self.sign or 1) * dose:.12g}")

    def written(self, dose: float) -> list[Written]:
        dose = math.floor(dose) if self.is_whole else dose
        return [Written(self.kind, self.name, self.size(dose), self.unit == SD)] * bool(dose)


@dataclass(frozen=True, eq=False)
class Together(Stressor):
    """Several at once. Its dose is a share of each one's limit."""

    limits: Sequence[tuple[Stressor, float]] = ()

    @classmethod
    def of(cls, limits: Sequence[tuple[Stressor, float]]) -> "Together":
        return cls("", "all together", rungs_between(0.01, 1), START, "", limits=limits)

    def written(self, dose: float) -> list[Written]:
        shares = ((own, float(f"{dose * limit:.3g}")) for own, limit in self.limits)
        return [written for own, share in shares for written in own.written(share)]


@dataclass(frozen=True, eq=False)
class Stressors:
    """Makes those of one system."""

    system: System
    distortions: Distortions

    def of(self, kinds: Sequence[str], targets: Sequence[Target]) -> list[Stressor]:
        return [
            self._one(kind, target, sign)
            for kind in KIND_ORDER
            for target in targets
            if kind in kinds and suits(kind, target)
            for sign in ((-1, 1) if kind in (BIAS, GAIN) else (0,))
        ]

    def parts(self, whole: Stressor) -> list[Stressor]:
        parts = self.system.targets.parts(whole.target) if whole.target else ()
        return [self._one(whole.kind, p, whole.sign, whole) for p in parts if suits(whole.kind, p)]

    def misses_constants(self, stressor: Stressor) -> bool:
        """A size in sd leaves alone what never varies."""
        target = stressor.target
        return bool(stressor.unit == SD and target and not target.values(self.system.spreads).all())

    def _one(self, kind: str, target: Target, sign: int, whole: Stressor | None = None) -> Stressor:
        target = suited(kind, target)
        if kind == DELAY:
            longest = max(1, min(MAX_LAG, self.system.step_limit))
            ladder = rungs_between(1, longest, are_whole=True), 2.0, STEPS
        elif is_chance(kind, target):
            ladder = rungs_between(LEAST, 1), START / 2, CHANCE
        elif kind == GAIN:
            ladder = rungs_between(10 * LEAST, MOST_GAIN - 1 if sign > 0 else 1), START / 2, FACTOR
        else:
            ladder = self._amounts(target)
        return Stressor(
            kind, target.name, *ladder, sign, kind == GAIN, target, whole, kind == DELAY
        )

    def _amounts(self, target: Target) -> tuple[Array, float, str]:
        system = self.system
        spread = float(np.sqrt(np.mean(target.values(system.spreads) ** 2)))
        if spread and not target.shares_unit:
            return rungs_between(LEAST, MOST), START, SD
        scale = spread or self.distortions.size(target) or 1.0
        most = MOST * scale
        space = system.default.space
        if target.is_action:  # More would only be clipped.
            span = np.subtract(space.high, space.low)[target.spans[0].columns].max()
            most = 2 * span if 0 < span < MOST**2 * scale else most
        is_stock = target.name in system.observation_names
        unit = meaning_of(system.task, target.name).unit * is_stock or OWN_UNITS
        return rungs_between(LEAST * min(scale, most), float(f"{most:.2g}")), START * scale, unit


def parsed_ranges(ranges: Mapping[str, str]) -> dict[str, tuple[float, float]]:
    parsed = {}
    for name, text in ranges.items():
        try:
            low, high = map(float, text.split(":"))
        except ValueError:
            low = high = math.nan
        if not -math.inf < low < high < math.inf:
            raise InputError(
                f"To vary {name}, give two numbers as LOW:HIGH, the lower first, not {text!r}."
            )
        parsed[name] = low, high
    return parsed


def varying(
    name: str, present: Any, ends: tuple[float, float], unit: str, is_whole: bool
) -> Iterator[Stressor]:
    """From the keyword's present value toward each end of its range."""
    for sign, (near, far) in ((-1, ends[::-1]), (1, ends)):
        if (most := float(f"{sign * (far - present):.12g}")) >= max(is_whole, 1e-300):
            least = max(sign * (near - present), 10 * LEAST * most, is_whole)
            rungs = rungs_between(least, math.floor(most) if is_whole else most, is_whole)
            yield Stressor(VARY, name, rungs, most / 4, unit, sign, present, is_whole=is_whole)
