"""Rules in words for people: flags by name, whole numbers without fractions, and units."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import msgspec
import numpy as np

from causaltraj.core.text import number_text
from causaltraj.core.types import Array
from causaltraj.models.rules import ONLY_RULE, Condition, Rule, rule_over_sums
from causaltraj.models.trees import Split, Terms, Tree, conditions_on, leaves, sum_text, with_leaves
from causaltraj.tasks.coded_features import Digit
from causaltraj.tasks.units import Meaning, meaning_of, subject_of

FLAG_WORDS = {
    "left_leg_contact": ("left leg up", "left leg down"),
    "right_leg_contact": ("right leg up", "right leg down"),
    "leg1_contact": ("leg 1 up", "leg 1 down"),
    "leg2_contact": ("leg 2 up", "leg 2 down"),
}
ABOUT_ZERO = 0.01  # of a feature's spread


@dataclass(frozen=True)
class Vocabulary:
    names: Sequence[str]
    ranges: Mapping[int, tuple[int, int]] = field(default_factory=dict)  # of whole numbers
    labels: Mapping[int, Sequence[str]] = field(default_factory=dict)  # of their values
    spreads: Sequence[float] = ()
    task: str = ""  # if the names are that task's own

    @classmethod
    def of(
        cls, names: Sequence[str], values: Array, digits: Sequence[Digit] = (), task: str = ""
    ) -> Self:
        """`values` is a [steps, features] sample, which shows the features that are whole."""
        whole = np.flatnonzero((np.isfinite(values) & (values == values.round())).all(axis=0))
        ranges = {int(f): (int(values[:, f].min()), int(values[:, f].max())) for f in whole}
        labels = {feature: digit.labels for feature, digit in enumerate(digits) if digit.labels}
        spreads = [float(f"{spread:.3g}") for spread in np.nan_to_num(values).std(axis=0)]
        return cls(list(names), ranges, labels, spreads, task)

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Self:
        return msgspec.convert(data, cls, str_keys=True)

    def to_data(self) -> dict[str, Any]:
        return dict(msgspec.json.decode(msgspec.json.encode(self)))

    def without_units(self) -> Self:
        return replace(self, task="")

    def meaning(self, feature: int) -> Meaning:
        return meaning_of(self.task, self.names[feature])

    def words(self, rule: Rule) -> str:
        return " and ".join(map(self.condition_words, rule.conditions)) or ONLY_RULE

    def path_words(self, conditions: Iterable[tuple[Split, bool]]) -> str:
        """The conditions on the way to a leaf. Those on one sum read as one range."""
        sums, rule = rule_over_sums(conditions)
        return (
            " and ".join(self._sum_words(sums[c.feature], c) for c in rule.conditions) or ONLY_RULE
        )

    def _sum_words(self, terms: Terms, condition: Condition) -> str:
        (feature, weight), *others = terms
        if others or weight != 1:
            return condition.text(sum_text(terms, self.names))
        return self.condition_words(condition._replace(feature=feature))

    def named_leaves(self, tree: Tree) -> Tree:
        """The tree with each leaf's rule in its place. No two get the same words."""
        words = {path: self.path_words(conditions_on(tree, path)) for path, _ in leaves(tree)}
        plain = Vocabulary(self.names)
        counts = Counter(words.values())
        return with_leaves(
            tree,
            lambda path, _: (
                words[path]
                if counts[words[path]] == 1
                else plain.path_words(conditions_on(tree, path))
            ),
        )

    def condition_words(self, condition: Condition) -> str:
        if condition.feature in self.ranges:
            return self._whole_words(condition)
        feature, above, at_most = condition
        tiny = ABOUT_ZERO * self.spreads[feature] if self.spreads else 0
        if -tiny < above <= at_most < tiny:
            return f"{self.names[feature]} about 0"
        direction = self.direction(condition)
        unit = self.meaning(feature).unit
        parts = condition.text(self.names[feature]), unit, direction and f"({direction})"
        return " ".join(filter(None, parts))

    def direction(self, condition: Condition) -> str:
        """Such as "leaning left", if the task has words for it."""
        _, negative, positive = self.meaning(condition.feature)
        return positive if condition.above >= 0 else negative if condition.at_most <= 0 else ""

    def gist_words(self, rule: Rule) -> str:
        """As a clause, with the task's own words in place of numbers where it has any."""
        clauses = []
        subject = ""
        for condition in rule.conditions:
            before, subject = subject, ""
            if words := self.direction(condition):
                subject = subject_of(self.task, self.names[condition.feature])
                unit = self.meaning(condition.feature).unit
                if bound := min(abs(condition.above), abs(condition.at_most)):
                    words += f" (by over {number_text(bound)} {unit}".rstrip() + ")"
                words = words if subject == before else f"{subject} is {words}"
            clauses.append(words or self.condition_words(condition))
        return " and ".join(clauses)

    def _whole_words(self, condition: Condition) -> str:
        name = self.names[condition.feature]
        first = -math.inf if math.isinf(condition.above) else math.floor(condition.above) + 1
        last = math.inf if math.isinf(condition.at_most) else math.floor(condition.at_most)
        if labels := self.labels.get(condition.feature):
            inside = [label for value, label in enumerate(labels) if first <= value <= last]
            if len(inside) == len(labels) - 1 > 1:
                return f"{name} not {next(label for label in labels if label not in inside)}"
            return f"{name} {' or '.join(inside)}"
        if self.ranges[condition.feature] == (0, 1) and (first == 1) != (last == 0):
            is_phrase = " " in name  # such as "lava ahead"
            plain = (f"not {name}", name) if is_phrase else (f"{name} = 0", f"{name} = 1")
            off, on = FLAG_WORDS.get(name, plain)
            return on if first == 1 else off
        starts_at_zero = math.isinf(first) and self.ranges[condition.feature][0] == 0
        if first == last or (starts_at_zero and last == 0):
            return f"{name} = {last}"
        if math.isinf(first) or math.isinf(last):
            return f"{name} >= {first}" if math.isinf(last) else f"{name} <= {last}"
        return f"{first} <= {name} <= {last}"
