"""Rules in words for people: flags by their names, and whole numbers without fractions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from causaltraj.core.types import Array
from causaltraj.models.rules import ONLY_RULE, Condition, Rule
from causaltraj.states.coded_features import Digit

FLAG_WORDS = {
    "left_leg_contact": ("left leg up", "left leg down"),
    "right_leg_contact": ("right leg up", "right leg down"),
}


@dataclass(frozen=True)
class Vocabulary:
    names: Sequence[str]
    ranges: Mapping[int, tuple[int, int]] = field(default_factory=dict)  # of whole numbers
    labels: Mapping[int, Sequence[str]] = field(default_factory=dict)  # of their values

    @classmethod
    def of(cls, names: Sequence[str], values: Array, digits: Sequence[Digit] = ()) -> Self:
        """`values` is a [steps, features] sample, which shows the features that are whole."""
        whole = np.flatnonzero((np.isfinite(values) & (values == values.round())).all(axis=0))
        ranges = {int(f): (int(values[:, f].min()), int(values[:, f].max())) for f in whole}
        labels = {feature: digit.labels for feature, digit in enumerate(digits) if digit.labels}
        return cls(list(names), ranges, labels)

    def words(self, rule: Rule) -> str:
        return " and ".join(map(self.condition_words, rule.conditions)) or ONLY_RULE

    def condition_words(self, condition: Condition) -> str:
        name = self.names[condition.feature]
        if condition.feature not in self.ranges:
            return condition.text(name)
        first = -math.inf if math.isinf(condition.above) else math.floor(condition.above) + 1
        last = math.inf if math.isinf(condition.at_most) else math.floor(condition.at_most)
        if labels := self.labels.get(condition.feature):
            return f"{name} {' or '.join(w for n, w in enumerate(labels) if first <= n <= last)}"
        if self.ranges[condition.feature] == (0, 1) and (first == 1) != (last == 0):
            off, on = FLAG_WORDS.get(name, (f"not {name}", name))
            return on if first == 1 else off
        starts_at_zero = math.isinf(first) and self.ranges[condition.feature][0] == 0
        if first == last or (starts_at_zero and last == 0):
            return f"{name} = {last}"
        if math.isinf(first) or math.isinf(last):
            return f"{name} >= {first}" if math.isinf(last) else f"{name} <= {last}"
        return f"{first} <= {name} <= {last}"
