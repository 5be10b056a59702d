"""Pieces of generated code. Users' text enters it only as literals and plain identifiers."""

import keyword
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from causaltraj.core.text import number_text
from causaltraj.logs.observations import Place
from causaltraj.models.tree_leaves import Formulas
from causaltraj.models.trees import Split, Tree, sum_text
from causaltraj.tasks.coded_features import WHOLE, Digit

TAKEN = {"act", "action", "np", "observation", "policy", "patch", "features", "seen", "values"}
TAKEN |= {"info", "mask", "own", "int", "float", "next", "reference", "state", "copy", "legal"}
TAKEN |= {"action_mask", "first_legal", "clip", "deepcopy", "hasattr", "linux", "unix", "asm"}
TAKEN |= {
    "abstraction",
    "bisect",
    "blake2b",
    "between",
    "see",
    "mend",
    "str",
    "pending",
    "idle",
    "lane",
}
C_KEYWORDS = """alignas alignof auto bool case char const constexpr default do double enum extern
false goto inline long nullptr register restrict short signed sizeof static static_assert struct
switch thread_local true typedef typeof union unsigned void volatile"""
INDENT = "    "


def identifiers(names: Iterable[str]) -> list[str]:
    """Distinct names of variables, as near to the features' names as they can be."""
    used = {*TAKEN, *C_KEYWORDS.split()}
    found = []
    for name in names:
        plain = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:48]
        plain = plain if plain[:1].isalpha() else f"feature_{plain}"
        while plain in used or keyword.iskeyword(plain):
            plain += "_"
        used.add(plain)
        found.append(plain)
    return found


def comment_text(text: str) -> str:
    """One line, which cannot end a comment or join the next line to it in Python or C."""
    printable = "".join(
        c if c.isprintable() else " " for c in text.replace("“", '"').replace("”", '"')
    )
    return re.sub(r"\\|\?\?|\*/|/\*|coding(?=[:=])", "_", printable)


def python_place(root: str, place: Place) -> str:
    return root + "".join(f"[{key!r}]" for key in (*place.keys, *place.position))


def decoding(number: str, digit: Digit, quotient: str = "//") -> str:
    """The expression for a coded feature, from that for the whole number which holds it."""
    number += f" {quotient} {digit.divisor}" * (digit.divisor > 1)
    number += f" % {digit.modulus}" * (digit.modulus < WHOLE)
    return number if digit.equals is None else f"{number} == {digit.equals}"


def python_feature(
    root: str, feature: int, places: Sequence[Place], digits: Sequence[Digit]
) -> str:
    """In single precision, as rules and programs read it."""
    if not digits:
        return f"np.float32({python_place(root, places[feature])})"
    digit = digits[feature]
    return f"np.float32({decoding(f'int({python_place(root, places[digit.index])})', digit)})"


def listing(
    tree: Tree,
    condition: Callable[[Split], str],
    leaf: Callable[[Any], Iterable[str]],
    syntax: Sequence[str] = ("if {}:", "elif {}:", "else:"),
) -> Iterator[str]:
    """A program's tree as nested lines. Any further lines of `syntax` close the last branch."""
    if type(tree) is not Split:
        yield from leaf(tree)
        return
    opening, further, otherwise, *closing = syntax
    while type(tree) is Split:
        yield opening.format(condition(tree))
        yield from (INDENT + line for line in listing(tree.above, condition, leaf, syntax))
        opening = further
        tree = tree.below
    yield otherwise
    yield from (INDENT + line for line in leaf(tree))
    yield from closing


def formula_text(
    leaf: Formulas, part: int, names: Sequence[str], number: Callable[[float], str] = number_text
) -> str:
    terms = leaf.terms[part]
    constant = leaf.constants[part]
    if not terms:
        return number(constant)
    last = f" {'-' if constant < 0 else '+'} {number(abs(constant))}"
    return sum_text(terms, names, number) + last * bool(constant)
