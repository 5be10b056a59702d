"""Rules over features, which name a log's states and say where a patch applies."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from causaltraj.core.text import number_text
from causaltraj.core.types import Array
from causaltraj.models.trees import Split, Terms

ONLY_RULE = "always"


def single(threshold: float) -> float:
    """Features have single precision, in which 0.3 lies above a double's 0.3."""
    return float(np.float32(threshold))


class Condition(NamedTuple):
    feature: int
    above: float = -math.inf
    at_most: float = math.inf

    def text(self, name: str) -> str:
        above, at_most = map(number_text, self[1:])
        if math.isinf(self.at_most):
            return f"{name} > {above}"
        if math.isinf(self.above):
            return f"{name} <= {at_most}"
        return f"{above} < {name} <= {at_most}"


@dataclass(frozen=True)
class Rule:
    """It holds where all its conditions do. No two are on the same feature."""

    conditions: tuple[Condition, ...] = ()

    @cached_property
    def _bounds(self) -> list[tuple[int, float, float]]:
        return [(c.feature, single(c.above), single(c.at_most)) for c in self.conditions]

    def holds_in(self, values: Array) -> Array:
        """[rows] for [rows, features]."""
        inside = np.ones(len(values), bool)
        for feature, above, at_most in self._bounds:
            column = values[:, feature].astype(np.float32)
            inside &= (column > above) & (column <= at_most)
        return inside

    def split(self, feature: int, threshold: float) -> tuple["Rule", "Rule"]:
        """Its parts at or below the threshold, and above it."""
        below = self.narrowed(Condition(feature, at_most=threshold))
        return below, self.narrowed(Condition(feature, above=threshold))

    def narrowed(self, new: Condition) -> "Rule":
        own = {condition.feature: condition for condition in self.conditions}
        old = own.get(new.feature, new)
        both = Condition(new.feature, max(old.above, new.above), min(old.at_most, new.at_most))
        return Rule(tuple((own | {new.feature: both}).values()))

    def without(self, feature: int) -> "Rule":
        return Rule(tuple(c for c in self.conditions if c.feature != feature))

    def hull(self, other: "Rule") -> "Rule":
        """The smallest rule that holds wherever either does."""
        theirs = {condition.feature: condition for condition in other.conditions}
        pairs = ((c, theirs[c.feature]) for c in self.conditions if c.feature in theirs)
        spans = (
            Condition(a.feature, min(a.above, b.above), max(a.at_most, b.at_most)) for a, b in pairs
        )
        return Rule(tuple(span for span in spans if np.isfinite(span[1:]).any()))

    def text(self, names: Sequence[str]) -> str:
        return " and ".join(c.text(names[c.feature]) for c in self.conditions) or ONLY_RULE


def rule_over_sums(conditions: Iterable[tuple[Split, bool]]) -> tuple[list[Terms], Rule]:
    """The distinct sums on a way through a tree, and the rule with those as its features."""
    sums: dict[Terms, int] = {}
    rule = Rule()
    for split, is_above in conditions:
        rule = rule.split(sums.setdefault(split.terms, len(sums)), split.threshold)[is_above]
    return list(sums), rule


def round_threshold(values: Array, threshold: float) -> float:
    """The roundest number that moves few of the values to the other side."""
    if (values == values.round()).all():
        return float(math.floor(threshold))
    is_above = values > threshold
    max_moved = 0.08 * min(is_above.sum(), (~is_above).sum())
    coarsest = -math.floor(math.log10(np.abs(values).max() or 1)) - 1
    rounded = (round(threshold, digits) for digits in range(coarsest, coarsest + 16))
    return next((r for r in rounded if ((values > r) != is_above).sum() <= max_moved), threshold)
