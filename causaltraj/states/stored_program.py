"""A table of programs, as far as running one or using its lines as states needs it."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from hashlib import sha256
from typing import Any, ClassVar, Self

import msgspec

from causaltraj.core.errors import InputError
from causaltraj.logs.observations import Place
from causaltraj.models.tree_leaves import Choice, Formulas
from causaltraj.models.tree_numbers import weight_count
from causaltraj.models.trees import Split, Tree, leaves, nodes, tree_from_data, tree_to_data
from causaltraj.pages.results import Result
from causaltraj.states.features import Features
from causaltraj.states.rules import LINES, Rules
from causaltraj.states.vocabulary import Vocabulary
from causaltraj.stats.performance import BOUNDS_AND_FAILURES, Performance


@dataclass(frozen=True)
class Line:
    """What was measured of one leaf."""

    share: float = math.nan  # of the program's steps
    worth: float = math.nan
    ci_low: float = math.nan
    ci_high: float = math.nan


@dataclass(frozen=True)
class ProgramDetails:
    """What all sizes share, as plain data."""

    source: str  # of the features
    vocabulary: Mapping[str, Any]
    places: Sequence[Place]  # of the numbers that the features are read from
    action_names: Mapping[str, str] = field(default_factory=dict)
    policy: Performance = field(default_factory=Performance)
    measured: str = ""  # the tree that the notes and the lines describe
    lines: Sequence[Line] = ()


@dataclass(frozen=True, eq=False, repr=False)
class StoredProgram(Result):
    details: ProgramDetails = field(default_factory=lambda: ProgramDetails("", {}, ()))
    _features: Features | None = None  # the user's own, which no file can hold

    _COLUMNS: ClassVar[Mapping[str, type]] = {
        **dict.fromkeys(("leaves", "weights"), int),
        **dict.fromkeys(("mean_return", "recovered", "ci_low", "ci_high", "failed"), float),
        "chosen": bool,
        **dict.fromkeys(BOUNDS_AND_FAILURES, float),
        "episodes": int,
        "tree": str,
    }
    _NEEDED: ClassVar[tuple[str, ...]] = (*_COLUMNS, "details")
    _ATTACHED: ClassVar[Mapping[str, Callable[[Any], Any]]] = {
        "details": partial(msgspec.convert, type=ProgramDetails)
    }
    _IS_LIST: ClassVar[bool] = True
    _NEEDS_ACTIONS: ClassVar[bool] = True
    _WHAT: ClassVar[str] = "Programs"

    def _attached(self) -> dict[str, Any]:
        return {"details": asdict(self.details)}

    @property
    def chosen_row(self) -> Any:
        return next(self._table[self._table["chosen"]].itertuples())

    @cached_property
    def tree(self) -> Tree:
        return tree_from_data(json.loads(self.chosen_row.tree), _leaf_from_data)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.from_data(self.details.vocabulary)

    def as_abstraction(self) -> Rules:
        fitted = {
            "tree": tree_to_data(self.vocabulary.without_units().named_leaves(self.tree)),
            "names": list(self.vocabulary.names),
            "source": self.details.source,
            "vocabulary": dict(self.details.vocabulary),
        }
        digest = sha256(json.dumps(fitted["tree"]).encode()).hexdigest()[:8]
        return Rules(LINES + digest, fitted, self._features)

    def _as_edited(self) -> Self:
        if (count := self._table["chosen"].sum()) != 1:
            raise InputError(f"The column 'chosen' must mark one row, not {count}.")
        try:
            self._check_tree()
        except (ValueError, TypeError, KeyError, RecursionError, msgspec.ValidationError) as error:
            raise InputError(
                f"The column 'tree' is damaged ({error}). Use the file as it was saved."
            ) from error
        return self

    def _check_tree(self) -> None:
        row = self.chosen_row
        space = self.provenance.action_space or {}
        if (len(leaves(self.tree)), weight_count(self.tree)) != (row.leaves, row.weights):
            raise ValueError("it does not have its row's numbers of leaves and weights")
        for _, node in nodes(self.tree):
            sums = [node.terms] if type(node) is Split else getattr(node, "terms", ())
            for feature, weight in (term for terms in sums for term in terms):
                if not (0 <= feature < len(self.vocabulary.names) and math.isfinite(weight)):
                    raise ValueError(f"it has a weight of {weight} on the feature {feature}")
            if type(node) is not Split and not _fits(node, space):
                raise ValueError("a leaf is no action of the policy")


def _fits(leaf: Choice | Formulas, space: Mapping[str, Any]) -> bool:
    is_continuous = space["dtype"].startswith("float")
    if isinstance(leaf, Formulas):
        return is_continuous and len(leaf.terms) == len(leaf.constants) == len(space["low"])
    parts = zip(leaf.preferences, space["low"], space["high"], strict=True)
    return not is_continuous and all(
        low <= min(own) <= max(own) <= high for own, low, high in parts
    )


def _leaf_from_data(data: Mapping[str, Any]) -> Choice | Formulas:
    if "preferences" in data:
        return msgspec.convert(data, Choice)
    return msgspec.convert(data, Formulas)


def tree_text(tree: Tree) -> str:
    return json.dumps(tree_to_data(tree, asdict), separators=(",", ":"))
