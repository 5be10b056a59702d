"""The tree in a table of programs, and its lines as states."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from hashlib import sha256
from typing import Any

import msgspec
import pandas as pd

from causaltraj.core.errors import InputError
from causaltraj.core.result_files import read_table
from causaltraj.core.types import AnyPath
from causaltraj.models.tree_leaves import Choice, Formulas
from causaltraj.models.tree_numbers import weight_count
from causaltraj.models.trees import Split, Tree, leaves, nodes, tree_from_data, tree_to_data
from causaltraj.pages.results import parsed_column, typed_result
from causaltraj.states.rules import LINES, Rules
from causaltraj.states.vocabulary import Vocabulary

DAMAGED_TREE = "The column 'tree' is damaged ({}). Use the file as it was saved."


def lines_in_file(path: AnyPath) -> Rules:
    kinds = {"leaves": int, "weights": int, "chosen": bool, "tree": str, "details": str}
    table = typed_result(read_table(path, kinds, tuple(kinds), "programs"), kinds)
    source, vocabulary = parsed_column(
        table, "details", lambda data: (str(data["source"]), data["vocabulary"])
    )
    return lines_as_rules(chosen_tree(table, vocabulary), source, vocabulary)


def lines_as_rules(tree: Tree, source: str, vocabulary: Mapping[str, Any]) -> Rules:
    words = Vocabulary.from_data(vocabulary).without_units()
    fitted = {
        "tree": tree_to_data(words.named_leaves(tree)),
        "names": list(words.names),
        "source": source,
        "vocabulary": dict(vocabulary),
    }
    digest = sha256(json.dumps(fitted["tree"]).encode()).hexdigest()[:8]
    return Rules(LINES + digest, fitted)


def chosen_tree(table: pd.DataFrame, vocabulary: Mapping[str, Any]) -> Tree:
    if (count := table["chosen"].sum()) != 1:
        raise InputError(f"The column 'chosen' must mark one row, not {count}.")
    row: Any = next(table[table["chosen"]].itertuples())
    try:
        tree = tree_from_data(json.loads(row.tree), _leaf_from_data)
        if (len(leaves(tree)), weight_count(tree)) != (row.leaves, row.weights):
            raise ValueError("it does not have its row's numbers of leaves and weights")
        feature_count = len(Vocabulary.from_data(vocabulary).names)
        for feature, weight in all_terms(tree):
            if not (0 <= feature < feature_count and math.isfinite(weight)):
                raise ValueError(f"it has a weight of {weight} on the feature {feature}")
    except (ValueError, TypeError, KeyError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(DAMAGED_TREE.format(error)) from error
    return tree


def all_terms(tree: Tree) -> list[tuple[int, float]]:
    """The features and weights of its conditions and formulas."""
    sums: list[Any] = []
    for _, node in nodes(tree):
        sums += [node.terms] if type(node) is Split else getattr(node, "terms", ())
    return [term for terms in sums for term in terms]


def _leaf_from_data(data: Mapping[str, Any]) -> Choice | Formulas:
    if "preferences" in data:
        return msgspec.convert(data, Choice)
    return msgspec.convert(data, Formulas)


def tree_text(tree: Tree) -> str:
    return json.dumps(tree_to_data(tree, asdict), separators=(",", ":"))
