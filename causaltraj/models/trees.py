"""Binary trees over features, for a study's rules and for programs.

A condition is a threshold on one feature or on a weighted sum. All arithmetic has single
precision, like the features, so that a rule's words agree with its members.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.batches import picked
from causaltraj.core.text import number_text
from causaltraj.core.types import Array

Terms = tuple[tuple[int, float], ...]  # features and their weights
Tree = Any  # a `Split`, or else a leaf
Path = tuple[bool, ...]  # from the root: whether each step goes above
FEW_LANES = 10  # which are quicker one by one


class Split(NamedTuple):
    """Files hold it as a list. In place of the terms, older ones have one feature's number."""

    terms: Terms
    threshold: float
    below: Tree
    above: Tree

    def is_above(self, values: Array) -> Any:
        """For float32 [features] or [features, rows]."""
        return weighted_sum(self.terms, values) > self.threshold

    def branch(self, is_above: bool) -> Tree:
        return self.above if is_above else self.below


def weighted_sum(terms: Terms, values: Array) -> Any:
    total = 0.0
    for feature, weight in terms:
        total = total + weight * values[feature]
    return total


class Forest:
    """Several trees as arrays, so that every lane can go down its own at once."""

    def __init__(self, trees: Sequence[Tree]) -> None:
        listed = [
            (root, path, node) for root, tree in enumerate(trees) for path, node in nodes(tree)
        ]
        numbers = {(root, path): number for number, (root, path, _) in enumerate(listed)}
        splits = [entry for entry in listed if type(entry[2]) is Split]
        self.nodes = [node for _, _, node in listed]
        self._roots = np.array([numbers[root, ()] for root in range(len(trees))])
        self._depths = np.array([max(len(path) for path, _ in nodes(tree)) for tree in trees])
        # A leaf leads to itself. A spare term reads a row of zeros, which comes last.
        shape = max((len(split.terms) for _, _, split in splits), default=0) or 1, len(listed)
        self._features = np.full(shape, -1)
        self._weights = np.zeros(shape, np.float32)
        self._thresholds = np.zeros(len(listed), np.float32)
        self._branches = np.arange(len(listed)).repeat(2)
        for root, path, split in splits:
            number = numbers[root, path]
            for place, term in enumerate(split.terms):
                self._features[place, number], self._weights[place, number] = term
            self._thresholds[number] = split.threshold
            for is_above in (False, True):
                self._branches[2 * number + is_above] = numbers[root, (*path, is_above)]

    def leaves_at(self, values: Array, trees: Array) -> Array:
        """For float32 [lanes, features] and each lane's tree, the leaves' places in `nodes`."""
        if len(values) <= FEW_LANES:
            roots = self._roots[trees].tolist() * (len(values) // len(trees))
            return np.array(list(map(self._leaf_at, values, roots)))
        columns = np.zeros((values.shape[1] + 1, len(values)), np.float32)
        columns[:-1] = values.T
        node = self._roots[trees]
        for _ in range(self._depths[trees].max()):
            features = self._features.take(node, 1)
            total, *others = picked(columns, features) * self._weights.take(node, 1)
            for term in others:
                total += term
            node = self._branches[2 * node + (total > self._thresholds[node])]
        return node if len(node) == len(values) else node.repeat(len(values))

    def _leaf_at(self, values: Array, number: int) -> int:
        while type(node := self.nodes[number]) is Split:
            number = self._branches[2 * number + 1 if node.is_above(values) else 2 * number]
        return number


def nodes(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Tree]]:
    """Parents before their children, and above before below, as a program reads."""
    yield path, tree
    if type(tree) is Split:
        yield from nodes(tree.above, (*path, True))
        yield from nodes(tree.below, (*path, False))


def leaves(tree: Tree) -> list[tuple[Path, Any]]:
    return [(path, node) for path, node in nodes(tree) if type(node) is not Split]


def routed(
    tree: Tree, values: Array, rows: Array | None = None, path: Path = ()
) -> Iterator[tuple[Path, Tree, Array]]:
    """Each node, with the rows of the float32 [rows, features] that reach it."""
    rows = np.arange(len(values)) if rows is None else rows
    yield path, tree, rows
    if type(tree) is Split:
        is_above = rows_above(tree, values, rows)
        yield from routed(tree.above, values, rows[is_above], (*path, True))
        yield from routed(tree.below, values, rows[~is_above], (*path, False))


def rows_above(split: Split, values: Array, rows: Array) -> Array:
    columns: Any = {feature: values[rows, feature] for feature, _ in split.terms}
    return split.is_above(columns)


def leaf_rows(tree: Tree, values: Array, rows: Array | None = None) -> list[tuple[Any, Array]]:
    return [(node, own) for _, node, own in routed(tree, values, rows) if type(node) is not Split]


def conditions_on(tree: Tree, path: Path) -> Iterator[tuple[Split, bool]]:
    for is_above in path:
        yield tree, is_above
        tree = tree.branch(is_above)


def replaced(tree: Tree, path: Path, node: Tree) -> Tree:
    if not path:
        return node
    branch = replaced(tree.branch(path[0]), path[1:], node)
    return tree._replace(above=branch) if path[0] else tree._replace(below=branch)


def with_leaves(tree: Tree, change: Callable[[Path, Any], Any]) -> Tree:
    for path, leaf in leaves(tree):
        tree = replaced(tree, path, change(path, leaf))
    return tree


def tidied(tree: Tree, values: Array) -> Tree:
    """Without the conditions that part no rows, or that lead to the same on both sides."""

    def tidy(node: Tree, rows: Array) -> Tree:
        if type(node) is not Split:
            return node
        is_above = rows_above(node, values, rows)
        if is_above.all() or not is_above.any():
            return tidy(node.branch(bool(is_above.any())), rows)
        below = tidy(node.below, rows[~is_above])
        above = tidy(node.above, rows[is_above])
        return below if below == above else node._replace(below=below, above=above)

    return tidy(tree, np.arange(len(values)))


def tree_from_data(data: Any, leaf_from_data: Callable[[Any], Any] = str) -> Tree:
    if not isinstance(data, list | tuple):
        return leaf_from_data(data)
    terms, threshold, below, above = data
    if isinstance(terms, int):
        terms = [(terms, 1.0)]
        threshold = _single_at_most(threshold)
    return Split(
        tuple((int(feature), float(weight)) for feature, weight in terms),
        float(threshold),
        tree_from_data(below, leaf_from_data),
        tree_from_data(above, leaf_from_data),
    )


def tree_to_data(tree: Tree, leaf_to_data: Callable[[Any], Any] = str) -> Any:
    if type(tree) is not Split:
        return leaf_to_data(tree)
    branches = (tree_to_data(branch, leaf_to_data) for branch in (tree.below, tree.above))
    return [[list(term) for term in tree.terms], tree.threshold, *branches]


def _single_at_most(threshold: float) -> float:
    """Older logs compared in double precision. Their rules must keep their members."""
    nearest = np.float32(threshold)
    return float(nearest if float(nearest) <= threshold else np.nextafter(nearest, -np.inf))


def sum_text(
    terms: Terms, names: Sequence[str], number: Callable[[float], str] = number_text
) -> str:
    parts = []
    for feature, weight in terms:
        factor = "" if abs(weight) == 1 else f"{number(abs(weight))} * "
        parts.append(f"{'-' if weight < 0 else '+'} {factor}{names[feature]}")
    text = " ".join(parts)
    return text.removeprefix("+ ") if text.startswith("+") else text.replace("- ", "-", 1)
