"""Simpler versions of a program, those that change its actions least first."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from causaltraj.core.types import Array
from causaltraj.models.tree_leaves import Choices, Linear
from causaltraj.models.tree_numbers import Sum, sums_of, with_sums, without_a_term
from causaltraj.models.trees import Tree, leaf_rows, leaves, nodes, replaced, tidied


def half_ranges_of(targets: Choices | Linear) -> Array:
    return targets.half_ranges if isinstance(targets, Linear) else np.empty(0)


def without_a_line(
    tree: Tree, values: Array, counts: Array, targets: Choices | Linear
) -> list[Tree]:
    """A leaf goes, and its sibling takes its rows."""
    by_path = dict(nodes(tree))
    options = [
        tidied(replaced(tree, path[:-1], by_path[(*path[:-1], not path[-1])]), values)
        for path, _ in leaves(tree)
        if path
    ]
    return _by_change(tree, options, values, counts, targets)


def without_a_condition_term(
    tree: Tree, values: Array, counts: Array, targets: Choices | Linear
) -> list[Tree]:
    sums = [one for one in sums_of(tree, values, half_ranges_of(targets)) if one.part is None]
    options = [with_sums(tree, [shorter]) for one in sums for _, shorter in without_a_term(one)]
    return _by_change(tree, options, values, counts, targets)


def sparser_formulas(tree: Tree, values: Array, targets: Choices | Linear) -> Iterator[Tree]:
    """Ever more terms go from the formulas, one at a time."""
    sums = [one for one in sums_of(tree, values, half_ranges_of(targets)) if one.part is not None]

    options = [_cheapest_drop(one) for one in sums]
    while any(one.terms for one in sums):
        index = min(range(len(sums)), key=lambda own: options[own][0])
        sums[index] = options[index][1]
        options[index] = _cheapest_drop(sums[index])
        yield with_sums(tree, sums)


def _cheapest_drop(one: Sum) -> tuple[float, Sum]:
    if not one.terms:
        return np.inf, one
    change, shorter = min(without_a_term(one), key=lambda option: option[0])
    return change**2 * len(one.columns), shorter


def _by_change(
    tree: Tree, options: list[Tree], values: Array, counts: Array, targets: Choices | Linear
) -> list[Tree]:
    own = np.empty_like(targets.actions)
    for leaf, rows in leaf_rows(tree, values):
        own[rows] = targets.chosen(leaf, rows)
    itself = replace(targets, actions=own)

    def change(option: Tree) -> float:
        parts = leaf_rows(option, values)
        return sum(float(counts[rows] @ itself.losses(leaf, rows)) for leaf, rows in parts)

    return sorted(dict.fromkeys(options), key=change)
