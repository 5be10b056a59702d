"""The edits that a policy can be given for a whole episode: drawn at random, or varied from one."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from causaltraj.core.types import Array
from causaltraj.edits.edits import (
    HOLD_INPUT,
    SCALE_ACTION,
    SHIFT_ACTION,
    SHIFT_INPUT,
    WHOLE_ACTION,
    Edit,
    action_targets,
)
from causaltraj.edits.patches import Fix, Patch
from causaltraj.logs.observations import Place
from causaltraj.models.rules import Condition, Rule, round_threshold
from causaltraj.policies.actions import ActionSpace
from causaltraj.states.vocabulary import Vocabulary
from causaltraj.verbs.debug.race import Move
from causaltraj.verbs.debug.survey import Survey

SCALES = (0.7, 0.85, 1.2)
RULE_SCALES = (-1.0, 0.0, 0.5, 2.0)
RULE_SHIFTS = (-1.0, -0.3, 0.3, 1.0)  # in halves of the action's range
MAX_VALUES = 50  # of a whole feature, for a rule to name one of them
MAX_ROWS = 20_000
MAX_SIGN_EDITS = 6
NARROWINGS = 4


def rounded(amount: float) -> float:
    return float(f"{amount:.2g}")


class EditSpace:
    def __init__(
        self,
        space: ActionSpace,
        vocabulary: Vocabulary,
        inputs: Mapping[str, tuple[Place, Array]],
        has_rules: bool,
        has_reference: bool,
        seed: int,
    ) -> None:
        """`inputs` has a sample of each number that may be edited. Pixels have no rules to draw."""
        self.space = space
        self.inputs = inputs
        self.rng = np.random.default_rng(seed)
        self._vocabulary = vocabulary.without_units()
        self._has_rules = has_rules and bool(vocabulary.names)
        self._has_reference = has_reference
        self._rules: dict[str, Rule] = {}
        self._values = self._worst = np.empty((0, 0))

    def see(self, survey: Survey) -> None:
        self._values = self.rng.permutation(survey.values)[:MAX_ROWS]
        self._worst = survey.worst_values()

    def within(self, rule: Rule, patch: Patch) -> Patch:
        """The patch in that rule. No two rules get the same words, since a table names them so."""
        rule = Rule(tuple(sorted(rule.conditions)))
        words = self._vocabulary.words(rule)
        if self._rules.setdefault(words, rule) != rule:
            words = rule.text(self._vocabulary.names)
        return patch._replace(state=words, rule=rule)

    def always(self, edit: Edit) -> Patch:
        return self.within(Rule(), Patch("", None, None, edit=edit))

    def broad(self) -> list[Patch]:
        """Edits that apply at every step."""
        edits = [
            Edit(HOLD_INPUT, name, _typical(values), place)
            for name, (place, values) in self.inputs.items()
        ]
        targets = [] if self._has_reference else action_targets(self.space)
        if targets and self.space.is_continuous:
            edits += [Edit(SCALE_ACTION, WHOLE_ACTION, scale) for scale in SCALES]
        else:
            edits += [
                Edit(SHIFT_ACTION, target, step) for target in targets for step in (-1.0, 1.0)
            ]
        return list(map(self.always, edits))

    def drawn(self, count: int) -> list[Patch]:
        """In random rules, half of them around a step of the worst episodes."""
        patches = []
        for _ in range(count * self._has_rules):
            rows = self._worst if self.rng.random() < 0.5 else self._values
            step = rows[self.rng.integers(len(rows))]
            rule = Rule()
            for _ in range(self.rng.integers(1, 3)):
                rule = self._narrowed(rule, step)
            patches.append(self.within(rule, next(self._actions())))
        return patches

    def for_signs(self, survey: Survey) -> list[Patch]:
        signs = survey.warning_signs() if self._has_rules else []
        return [
            self.within(rule, patch)
            for rule in signs
            for patch in islice(self._actions(), MAX_SIGN_EDITS)
        ]

    def variants(self, fix: Fix) -> list[Move]:
        """The fix with another amount, or with a wider or narrower rule."""
        (patch,) = fix
        if patch.wiring is not None:
            return []
        patches = [patch._replace(edit=edit) for edit in self._other_amounts(patch.edit)]
        if patch.policy_action is not None and patch.better_action is not None:
            patches.append(patch._replace(policy_action=None))
        if patch.rule is not None and self._has_rules and not patch.edits_input:
            patches += [self.within(rule, patch) for rule in self._other_rules(patch.rule)]
        return [Move(((other,),), (fix,)) for other in patches]

    def _actions(self) -> Iterator[Patch]:
        """What a patch can do inside its rule, in a random order."""
        space = self.space
        if self._has_reference:
            yield Patch("", None, None)
        elif space.is_discrete:
            count = space.high[0] - space.low[0] + 1
            for action in self.rng.choice(count, min(count, MAX_SIGN_EDITS), replace=False):
                yield Patch("", None, space.low[0] + int(action))
        else:
            edits = list(self._action_edits())
            yield from (
                Patch("", None, None, edit=edits[n]) for n in self.rng.permutation(len(edits))
            )

    def _action_edits(self) -> Iterator[Edit]:
        space = self.space
        for target, low, high in zip(action_targets(space), space.low, space.high, strict=True):
            if space.is_continuous:
                yield from (Edit(SCALE_ACTION, target, scale) for scale in RULE_SCALES)
                shifts = [rounded(share * (high - low) / 2) for share in RULE_SHIFTS]
            else:
                sizes = {1, max(1, (high - low) // 2)}
                shifts = [float(sign * size) for size in sorted(sizes) for sign in (-1, 1)]
            yield from (Edit(SHIFT_ACTION, target, shift) for shift in shifts)

    def _other_amounts(self, edit: Edit | None) -> list[Edit]:
        if edit is None or edit.kind == HOLD_INPUT:
            return []
        if edit.kind == SHIFT_INPUT or self.space.is_continuous:
            neutral = float(edit.kind == SCALE_ACTION)
            amounts = [neutral + rounded(factor * (edit.amount - neutral)) for factor in (0.6, 1.6)]
        else:
            amounts = [amount for amount in (edit.amount - 1, edit.amount + 1) if amount]
        return [edit._replace(amount=round(amount, 12)) for amount in amounts]

    def _other_rules(self, rule: Rule) -> Iterator[Rule]:
        for condition in rule.conditions:
            rest = rule.without(condition.feature)
            yield rest
            column = self._values[rest.holds_in(self._values), condition.feature].astype(float)
            yield from map(rest.narrowed, _moved(condition, column))
        inside = self._values[rule.holds_in(self._values)]
        for step in inside[self.rng.permutation(len(inside))[:NARROWINGS]]:
            yield self._narrowed(rule, step)

    def _narrowed(self, rule: Rule, step: Array) -> Rule:
        """By one random condition, which holds at that step."""
        values = self._values[rule.holds_in(self._values)]
        varying = np.flatnonzero(np.ptp(values, axis=0)) if len(values) else ()
        if not len(varying):
            return rule
        feature = int(self.rng.choice(varying))
        own = float(step[feature])
        low, high = self._vocabulary.ranges.get(feature, (0, math.inf))
        if 1 < high - low < MAX_VALUES and self.rng.random() < 0.5:
            return rule.narrowed(Condition(feature, own - 0.5, own + 0.5))
        column = values[:, feature].astype(float)
        if not len(others := column[column != own]):
            return rule
        other = float(self.rng.choice(others))
        threshold = round_threshold(column, (own + other) / 2)
        below, above = rule.split(feature, threshold)
        return above if own > threshold else below


def _typical(values: Array) -> float:
    """The median, in the digits that matter beside the spread."""
    digits = 1 - math.floor(math.log10(values.std()))
    return round(float(np.quantile(values, 0.5, method="lower")), digits) + 0.0


def _moved(condition: Condition, column: Array) -> Iterator[Condition]:
    """With one bound moved, so that about a third more or fewer of the values are inside."""
    inside = (
        ((column > condition.above) & (column <= condition.at_most)).mean() if len(column) else 0
    )
    for side in ("above", "at_most") if len(column) else ():
        if math.isfinite(bound := getattr(condition, side)):
            for change in (-1, 1):
                share = (column <= bound).mean() + change * max(inside / 3, 0.005)
                threshold = round_threshold(
                    column, float(np.quantile(column, np.clip(share, 0, 1)))
                )
                ends = (
                    (threshold, condition.at_most)
                    if side == "above"
                    else (condition.above, threshold)
                )
                moved = Condition(condition.feature, *ends)
                if moved.above < moved.at_most and ((column > threshold) != (column > bound)).any():
                    yield moved


def merged(space: EditSpace, accepted: Sequence[Fix]) -> Iterator[Move]:
    """Each pair of rules that do the same, as the one rule that spans both."""
    for place, (first, *_) in enumerate(accepted):
        for second, *_ in accepted[place + 1 :]:
            does_the_same = (first.better_action, first.edit) == (second.better_action, second.edit)
            if first.rule and second.rule and does_the_same and not first.wiring:
                own = first.policy_action if first.policy_action == second.policy_action else None
                both = space.within(first.rule.hull(second.rule), first._replace(policy_action=own))
                yield Move(((both,),), ((first,), (second,)))
