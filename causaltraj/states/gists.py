"""A rule's gist: one or two plain conditions that hold in most of its steps, and in few others."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from causaltraj.core.types import Array
from causaltraj.models.rule_finder import roundest
from causaltraj.models.rules import Condition, Rule
from causaltraj.models.trees import Tree, conditions_on, leaf_rows, leaves
from causaltraj.states.vocabulary import Vocabulary

MOSTLY = 0.8  # of the rule's steps
TAILS = 0.005, 0.1  # A bound leaves out between these shares of them.
FINALISTS, MAX_ROWS = 10, 10_000
# A second condition must earn its place, and one that has words may be that much less sharp.
WORTH_A_SECOND, WORTH_WORDS = 1.15, 1.4


def gists_of(tree: Tree, values: Array, vocabulary: Vocabulary) -> dict[str, str]:
    """By leaf, in words. One whose own rule is plain enough has none."""
    values = values[:: len(values) // MAX_ROWS + 1]
    paths = {key: path for path, key in leaves(tree)}
    gists = {}
    for key, rows in leaf_rows(tree, values):
        terms = {split.terms for split, _ in conditions_on(tree, paths[key])}
        is_plain = len(terms) <= 2 and all(len(own) == 1 for own in terms)
        if not is_plain and len(rows) and (rule := _gist(values, rows, vocabulary)):
            gists[key] = vocabulary.gist_words(rule)
    return gists


def _gist(values: Array, rows: Array, vocabulary: Vocabulary) -> Rule | None:
    def merit(rule: Rule) -> float:
        holds = rule.holds_in(values)
        if holds[rows].mean() < MOSTLY or holds.mean() > MOSTLY:
            return 0
        bonus = np.mean([WORTH_WORDS if vocabulary.direction(c) else 1 for c in rule.conditions])
        return float(
            holds[rows].sum() / holds.sum() * bonus / WORTH_A_SECOND ** len(rule.conditions)
        )

    singles = sorted((Rule((own,)) for own in _conditions(values[rows], vocabulary)), key=merit)
    best = [rule.conditions[0] for rule in singles[-FINALISTS:]]
    pairs = (Rule(tuple(sorted(two))) for two in combinations(best, 2) if two[0][0] != two[1][0])
    rule = max([*singles[-1:], *pairs], key=merit, default=None)
    return rule if rule and merit(rule) else None


def _conditions(inside: Array, vocabulary: Vocabulary) -> Iterator[Condition]:
    for feature, column in enumerate(np.nan_to_num(inside).T.astype(float)):
        lows, highs = np.quantile(column, [TAILS, 1 - np.flip(TAILS)])
        tiny = 1e-6 * (np.abs(column).max() or 1)
        above, at_most = roundest(
            np.array([lows[0] - tiny, highs[0]]), np.array([lows[1], highs[1] + tiny])
        )
        signs = Condition(feature, above=0), Condition(feature, at_most=0)
        yield from filter(vocabulary.direction, signs)
        yield Condition(feature, above=float(above))
        yield Condition(feature, at_most=float(at_most))
        yield Condition(feature, float(above), float(at_most))
