"""A program's tree as nested lines, for people and for Python."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from causaltraj.core.text import number_text
from causaltraj.models.tree_leaves import Formulas
from causaltraj.models.trees import Split, Tree, sum_text

INDENT = "    "


def listing(
    tree: Tree, condition: Callable[[Split], str], leaf: Callable[[Any], Sequence[str]]
) -> Iterator[str]:
    if type(tree) is not Split:
        yield from leaf(tree)
        return
    keyword = "if"
    while type(tree) is Split:
        yield f"{keyword} {condition(tree)}:"
        yield from (INDENT + line for line in listing(tree.above, condition, leaf))
        keyword = "elif"
        tree = tree.below
    yield "else:"
    yield from (INDENT + line for line in leaf(tree))


def formula_text(
    leaf: Formulas, part: int, names: Sequence[str], number: Callable[[float], str] = number_text
) -> str:
    terms = leaf.terms[part]
    constant = leaf.constants[part]
    if not terms:
        return number(constant)
    last = f" {'-' if constant < 0 else '+'} {number(abs(constant))}"
    return sum_text(terms, names, number) + last * bool(constant)
