"""A tree's numbers: moving them all at once, dropping one, and rounding them.

Each change is measured against the spread of the rows that reach its node, and leaves the sum at
their centre as it was.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from causaltraj.core.types import Array
from causaltraj.models.tree_leaves import Formulas
from causaltraj.models.trees import Path, Split, Terms, Tree, nodes, replaced, routed

MAX_DIGITS = 6


class Sum(NamedTuple):
    """The left side of a condition, less its threshold; or one part of a Box action."""

    path: Path
    part: int | None  # None for a condition
    terms: Terms
    constant: float
    columns: Array  # [rows, terms] of the rows that reach it
    scale: float  # of the sum: its spread, or half the action's range

    @property
    def weights(self) -> Array:
        return np.array([weight for _, weight in self.terms])

    @property
    def spreads(self) -> Array:
        spreads = self.columns.std(axis=0)
        return np.where(spreads > 0, spreads, np.inf)

    @property
    def is_plain(self) -> bool:
        return self.part is None and len(self.terms) == 1

    @property
    def is_whole(self) -> bool:
        """A threshold on whole numbers, which nothing is gained by tuning."""
        return self.is_plain and bool((self.columns == self.columns.round()).all())

    def with_weights(self, weights: Array, shift: float = 0.0) -> "Sum":
        constant = self.constant + shift + (self.weights - weights) @ self.columns.mean(axis=0)
        terms = zip((feature for feature, _ in self.terms), weights.tolist(), strict=True)
        return self._replace(terms=tuple(terms), constant=float(constant))


def sums_of(tree: Tree, values: Array, half_ranges: Array) -> list[Sum]:
    found = []
    for path, node, rows in routed(tree, values):
        own = values[rows] if len(rows) > 1 else values
        if type(node) is Split:
            columns = own[:, [feature for feature, _ in node.terms]].astype(float)
            scale = float((columns @ [weight for _, weight in node.terms]).std())
            found.append(Sum(path, None, node.terms, -node.threshold, columns, scale))
        elif isinstance(node, Formulas):
            for part, terms in enumerate(node.terms):
                columns = own[:, [feature for feature, _ in terms]].astype(float)
                scale = float(half_ranges[part])
                found.append(Sum(path, part, terms, node.constants[part], columns, scale))
    return found


def with_sums(tree: Tree, sums: list[Sum]) -> Tree:
    for one in sums:
        node = tree
        for is_above in one.path:
            node = node.branch(is_above)
        terms = tuple(term for term in one.terms if term[1])
        if one.part is None:
            node = node._replace(terms=terms or node.terms, threshold=0.0 - one.constant)
        else:
            all_terms = list(node.terms)
            constants = list(node.constants)
            all_terms[one.part] = terms
            constants[one.part] = one.constant + 0.0
            node = Formulas(tuple(all_terms), tuple(constants))
        tree = replaced(tree, one.path, node)
    return tree


class Coordinates:
    """The trees around one tree. A step of 1 moves a sum by about its scale."""

    def __init__(self, tree: Tree, values: Array, half_ranges: Array) -> None:
        self._tree = tree
        self._sums = [one for one in sums_of(tree, values, half_ranges) if not one.is_whole]
        self._sizes = [1 if one.is_plain else len(one.terms) + 1 for one in self._sums]
        self.size = sum(self._sizes)

    def tree_at(self, point: Array) -> Tree:
        moved = []
        for one, own in zip(self._sums, np.split(point, np.cumsum(self._sizes)), strict=False):
            steps = own * one.scale / math.sqrt(len(own))
            weights = one.weights if one.is_plain else one.weights + steps[1:] / one.spreads
            moved.append(one.with_weights(weights, steps[0]))
        return with_sums(self._tree, moved)


def without_a_term(one: Sum) -> Iterator[tuple[float, Sum]]:
    """For each term: the change, in scales, when the others stand in for it as well as they can."""
    if one.is_plain:
        return
    centred = one.columns - one.columns.mean(axis=0)
    gram = centred.T @ centred / len(centred)
    precision = np.linalg.inv(gram + np.diag(1e-3 * np.diag(gram) + 1e-30))
    for index, weight in enumerate(one.weights):
        # Optimal brain surgeon (Hassibi and Stork, 1993).
        weights = one.weights - weight * precision[index] / precision[index, index]
        weights[index] = 0
        change = abs(weight) / math.sqrt(precision[index, index]) / (one.scale or 1)
        shorter = one.with_weights(weights)
        terms = shorter.terms[:index] + shorter.terms[index + 1 :]
        yield change, shorter._replace(terms=terms, columns=np.delete(one.columns, index, axis=1))


def rounded(tree: Tree, values: Array, half_ranges: Array, tolerance: float) -> Tree:
    """Each number as round as it can be if it may move its sum by `tolerance` scales."""
    tree = normalized(tree, values)
    sums = []
    for one in sums_of(tree, values, half_ranges):
        room = tolerance * one.scale
        if not one.is_plain:
            limits = room / one.spreads / math.sqrt(len(one.terms) or 1)
            one = one.with_weights(np.array(list(map(_roundest, one.weights, limits))))
        constant = -(math.floor(-one.constant) + 0.5) if one.is_whole else one.constant
        sums.append(one._replace(constant=constant if one.is_whole else _roundest(constant, room)))
    return with_sums(tree, sums)


def _roundest(value: float, room: float) -> float:
    if abs(value) <= room or not value:
        return 0.0
    size = math.floor(math.log10(abs(value)))
    options = [round(float(value), digits - size) for digits in range(MAX_DIGITS)]
    return next((option for option in options if abs(option - value) <= room), options[-1])


def normalized(tree: Tree, values: Array) -> Tree:
    """Each condition with its weightiest term first, and a weight of 1 on that."""
    spreads = values.std(axis=0)
    for path, _ in reversed([item for item in nodes(tree) if type(item[1]) is Split]):
        node = dict(nodes(tree))[path]
        terms = sorted(node.terms, key=lambda term: -abs(term[1]) * spreads[term[0]])
        first = terms[0][1]
        branches = (node.below, node.above) if first > 0 else (node.above, node.below)
        scaled = tuple((feature, weight / first) for feature, weight in terms)
        tree = replaced(tree, path, Split(scaled, node.threshold / first, *branches))
    return tree


def weight_count(tree: Tree) -> int:
    """Every term and threshold of a condition, and every term and constant of a formula."""
    count = 0
    for _, node in nodes(tree):
        if type(node) is Split:
            count += len(node.terms) + 1
        elif isinstance(node, Formulas):
            count += sum(map(len, node.terms)) + int(np.count_nonzero(node.constants))
    return count
