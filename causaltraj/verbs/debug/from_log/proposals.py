"""Patches that look good in the learning half of a log. They are only leads."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from causaltraj.core.types import Array
from causaltraj.edits.edits import SHIFT_ACTION, Edit, action_targets
from causaltraj.edits.patches import Patch
from causaltraj.effects.off_policy.draws import Draws
from causaltraj.models.boosting import boosted_model
from causaltraj.models.rule_finder import gainful_rules, roundest
from causaltraj.models.rules import Condition, Rule
from causaltraj.models.traces import Steps

SHIFTS = (-0.5, -0.25, 0.25, 0.5)  # of a Box action's range
SEARCH_DECAY = 0.7  # of the advantages' traces. A search can bear their bias, and not their noise.
MIN_TRIES, MIN_TRIES_INSIDE = 40, 6
MIN_ERRORS = 2.5
MAX_RULES, MAX_STATES, MAX_FEATURES = 6, 12, 3
# From the core with the clearest gain outward. A patch repeats its losses, so they count more.
# Size is never free: an action that the policy undoes at once costs nothing only when it is rare.
STAGES = (3, 0.75), (1, 0.5), (3, 0.25)
STAYING = 0.6  # the chance of acting again at once
LEFT_OUT = 0.07, 0.13  # the least and the most of its gains that such a patch gives up
MAX_PUSHED = 2
CLEARNESS_KEPT = 0.75
MAX_ROWS = 12_000  # that a rule is fitted to


class Change(NamedTuple):
    """Another action, with no word yet of where."""

    patch: Patch
    rows: Array  # that it would alter
    ratios: Array  # of those


def changed(own: Array, patch: Patch, draws: Draws) -> Array:
    if patch.edit is None:
        return np.full(len(own), patch.better_action)
    actions = own.astype(float)
    actions[:, patch.edit.parts] += patch.edit.amount
    return actions.clip(draws.space.low, draws.space.high).astype(own.dtype)


def changes_in(draws: Draws) -> Iterator[Change]:
    space = draws.space
    own = draws.unpatched
    if space.is_discrete:
        olds = [None] if draws.own is None else np.unique(own).tolist()
        news = np.unique(draws.taken[draws.weights > 0]).tolist()
        patches = [Patch("", old, new) for old in olds for new in news if new != old]
    else:
        spans = np.subtract(space.high, space.low).tolist()
        patches = [
            Patch("", None, None, None, Edit(SHIFT_ACTION, target, float(f"{amount:.3g}")))
            for target, span in zip(action_targets(space), spans, strict=True)
            for amount in (np.multiply(SHIFTS, span) if space.is_continuous else (-1, 1))
        ]
    for patch in patches:
        actions = changed(own, patch, draws)
        alters = draws.own is None or (actions != own).reshape(len(own), -1).any(axis=1)
        applies = patch.policy_action is None or own == patch.policy_action
        rows = np.flatnonzero(draws.is_open & alters & applies)
        yield Change(patch, rows, draws.ratios(actions)[rows])


def advantages(steps: Steps, draws: Draws, values: Array) -> Array:
    return steps.traced(steps.errors(values), SEARCH_DECAY * (draws.own_ratios > 0))


def _errors(terms: Array) -> float:
    """By how many standard errors their sum is above 0."""
    is_enough = np.count_nonzero(terms) >= MIN_TRIES_INSIDE
    return float(terms.sum() / np.linalg.norm(terms)) if is_enough else 0.0


def state_patches(steps: Steps, draws: Draws, advantage: Array, keys: Array) -> list[Patch]:
    """The best other action of each state that has a promising one, by its total gain."""
    found: dict[tuple[str, int | None], tuple[float, Patch]] = {}
    for patch, rows, ratios in changes_in(draws):
        tries = rows[ratios > 0]
        terms = pd.Series(ratios[ratios > 0] * advantage[tries])
        for state, own in terms.groupby(steps.inputs[tries]):
            place = keys[state], patch.policy_action
            if _errors(own.to_numpy()) > MIN_ERRORS and own.sum() > found.get(place, (0,))[0]:
                found[place] = own.sum(), patch._replace(state=keys[state])
    ranked = sorted(found.values(), key=lambda one: -one[0])
    return [patch for _, patch in ranked[:MAX_STATES]]


def rule_patches(
    steps: Steps, draws: Draws, advantage: Array, words: Callable[[Rule], str], seed: int
) -> list[Patch]:
    """One after another, each where it gains most beyond those before it."""
    order = np.random.default_rng(seed).permutation(len(advantage))
    leads = [
        _Lead(change, steps.inputs, advantage, order)
        for change in changes_in(draws)
        if np.count_nonzero(change.ratios) >= MIN_TRIES
    ]
    found: list[Patch] = []
    while leads and len(found) < MAX_RULES:
        if not (best := max(leads, key=lambda lead: lead.clearness)).clearness:
            break
        rule = best.within_the_log(steps)
        patch = best.patch._replace(state=words(rule), rule=rule)
        if patch in found:
            leads.remove(best)
            continue
        found.append(patch)
        for lead in leads:
            if lead.patch.policy_action == best.patch.policy_action:
                lead.yield_to(best, rule)
    return found


class _Lead:
    """One change, its predicted gains on a sample of the steps, and its best rule."""

    def __init__(self, change: Change, inputs: Array, advantage: Array, order: Array) -> None:
        self.patch, rows, ratios = change
        tries = rows[ratios > 0]
        self._rows, self._tries = rows, tries
        self.predict = boosted_model(inputs[tries], advantage[tries], ratios[ratios > 0])
        sample = rows[np.argsort(order[rows])[:MAX_ROWS]]
        self._sample, self._tried = inputs[sample], inputs[tries]
        self._ratios = ratios[ratios > 0]
        self._gains, self._seen = self.predict(self._sample), advantage[tries]
        self._made = np.zeros(len(sample)), np.zeros(len(tries))  # by the patches so far
        self._choose()

    def within_the_log(self, steps: Steps) -> Rule:
        """A patch that acts step after step pushes some feature on, to where the log shows nothing.

        So its rule ends where that feature leaves the steps that gain.
        """
        rule = self.rule
        tried, usual = (
            rows[rule.holds_in(steps.inputs[rows]) & ~steps.last[rows]]
            for rows in (self._tries, self._rows)
        )
        if len(tried) < MIN_TRIES_INSIDE or rule.holds_in(steps.inputs[tried + 1]).mean() < STAYING:
            return rule
        moves = (
            (steps.inputs[rows + 1] - steps.inputs[rows]).mean(axis=0) for rows in (tried, usual)
        )
        push = (next(moves) - next(moves)) / np.maximum(steps.inputs[usual].std(axis=0), 1e-9)
        inside = rule.holds_in(self._sample) & (self._gains > 0)
        sizes = np.nan_to_num(np.abs(push))
        for feature in np.argsort(-sizes)[:MAX_PUSHED].tolist() if inside.any() else ():
            if sizes[feature] >= sizes.max() / 2:
                column = self._sample[inside, feature]
                rule = rule.narrowed(_edge(feature, column, self._gains[inside], push[feature] > 0))
        return Rule(tuple(own for own in rule.conditions if np.isfinite(own[1:]).any()))

    def yield_to(self, other: "_Lead", rule: Rule) -> None:
        """Another action can take the place of that one. Shifts would add up, so they keep out."""
        inside = [rule.holds_in(values) for values in (self._sample, self._tried)]
        for made, rows, values in zip(self._made, inside, (self._sample, self._tried), strict=True):
            made[rows] = other.predict(values[rows]) if rows.any() else 0
        if self.patch.edit is not None:
            self._made[0][inside[0]] = self._gains[inside[0]] + self._gains.std()
        if inside[0].any() or other is self:
            self._choose()

    def _choose(self) -> None:
        gains = self._gains - self._made[0]
        terms = self._ratios * (self._seen - self._made[1])
        rules = gainful_rules(self._sample, gains, MAX_FEATURES, STAGES) if gains.max() > 0 else ()
        errors = {rule: _errors(terms[rule.holds_in(self._tried)]) for rule in rules}
        self.clearness = max(errors.values(), default=0.0)
        clear = [rule for rule, own in errors.items() if own >= CLEARNESS_KEPT * self.clearness]
        self.clearness *= self.clearness > MIN_ERRORS  # in standard errors, or 0 for no lead
        self.rule = clear[-1] if self.clearness else Rule()


def _edge(feature: int, column: Array, gains: Array, is_upper: bool) -> Condition:
    shares = np.array(LEFT_OUT)
    shares = 1 - shares[::-1] if is_upper else shares
    low, high = np.quantile(column, shares, weights=gains, method="inverted_cdf")
    # The bound lies between two values that occur, and keeps the nearer one inside.
    if is_upper:
        high = column[column >= max(high, np.nextafter(low, np.float32(np.inf)))].min(
            initial=np.inf
        )
    else:
        low = column[column <= min(low, np.nextafter(high, np.float32(-np.inf)))].max(
            initial=-np.inf
        )
    if not np.isfinite([low, high]).all():
        return Condition(feature)
    (bound,) = roundest(np.array([low], float), np.array([high], float)).tolist()
    bound = float(low) if (column == column.round()).all() else bound
    return Condition(feature, at_most=bound) if is_upper else Condition(feature, bound)
