"""The result of `simplify`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from causaltraj.core.errors import InputError
from causaltraj.core.moments import Moment, Observations
from causaltraj.core.text import counted, percent, visible
from causaltraj.core.types import AnyPath, Array
from causaltraj.deploy.exports.checking import write_program
from causaltraj.deploy.exports.kept_steps import KeptSteps
from causaltraj.deploy.exports.program_plan import Plan
from causaltraj.deploy.exports.source_text import formula_text, identifiers, listing
from causaltraj.deploy.programs import Programs
from causaltraj.logs.observations import Place
from causaltraj.models.tree_leaves import Choice, Formulas
from causaltraj.models.trees import Tree, leaves
from causaltraj.pages.results import KEPT_STEPS, Result, View
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.actors import Actor, Context, masks_in
from causaltraj.rollout.choosing import FIRST
from causaltraj.states.features import Features, features_named, load_features
from causaltraj.states.program_lines import DAMAGED_TREE, chosen_tree, lines_as_rules
from causaltraj.states.rules import Rules
from causaltraj.states.vocabulary import Vocabulary
from causaltraj.stats.performance import BOUNDS_AND_FAILURES, Performance, estimate_text
from causaltraj.verbs.simplify import view

EXPORT_SUFFIXES = (".py", ".c", ".onnx")
OTHER_CHOICE = (
    "Another program was chosen in the table, or its tree was edited. The notes that follow "
    "describe the program that the search chose."
)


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
class Program(Result):
    """A small tree that acts without the policy. Call it with an observation, or print it.

    The table has a row for each size, and the program is the one that is `chosen`. It also serves
    as an `abstraction`, whose states are its lines.
    """

    details: ProgramDetails = field(default_factory=lambda: ProgramDetails("", {}, ()))
    _kept: KeptSteps = field(default_factory=KeptSteps)
    _features: Features | None = None  # the user's own, which no file can hold

    _VIEW: ClassVar[View] = view
    _COLUMNS: ClassVar[Mapping[str, type]] = {
        **dict.fromkeys(("leaves", "weights"), int),
        **dict.fromkeys(("mean_return", "recovered", "ci_low", "ci_high", "failed"), float),
        "chosen": bool,
        **dict.fromkeys(BOUNDS_AND_FAILURES, float),
        "episodes": int,
        "tree": str,
    }
    _ATTACHED: ClassVar[Mapping[str, Any]] = {
        "details": ProgramDetails,
        KEPT_STEPS: KeptSteps.from_data,
    }
    _IS_LIST: ClassVar[bool] = True
    _NEEDS_ACTIONS: ClassVar[bool] = True
    _WHAT: ClassVar[str] = "Programs"
    takes_info: ClassVar[bool] = True

    @property
    def chosen_row(self) -> Any:
        return next(self._table[self._table["chosen"]].itertuples())

    @cached_property
    def tree(self) -> Tree:
        return chosen_tree(self._table, self.details.vocabulary)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.from_data(self.details.vocabulary)

    def as_abstraction(self) -> Rules:
        rules = lines_as_rules(self.tree, self.details.source, self.details.vocabulary)
        return rules.with_features(self._features)

    @classmethod
    def load(cls, source: "AnyPath | pd.DataFrame | Result", *, features: Any = None) -> Self:
        """Read `source`, a file that `save` wrote. Name the `features` again if they were code."""
        program = super().load(source)
        return program if features is None else replace(program, _features=load_features(features))

    def _as_edited(self) -> Self:
        space = self.provenance.action_space or {}
        if not all(_fits(leaf, space) for _, leaf in leaves(self.tree)):
            raise InputError(DAMAGED_TREE.format("a leaf is no action of the policy"))
        is_measured = self.chosen_row.tree == self.details.measured
        return self if is_measured else self._noting(first=[OTHER_CHOICE])

    @property
    def leaves(self) -> int:
        """The number of lines that give an action."""
        return int(self.chosen_row.leaves)

    def __call__(self, observation: Any, *, info: dict[str, Any] | None = None) -> Any:
        """`info` is needed for an action mask."""
        context = Context(np.random.default_rng)
        context.info = info or {}
        return self._programs.space.rows(self._act(Observations.of([observation]), [context]))[0]

    def _act(self, seen: Observations, contexts: Sequence[Context]) -> Array:
        masks = masks_in(seen, contexts) if self.provenance.action_mask else None
        if self.provenance.action_mask and masks is None:
            raise InputError(
                "This program respects the mask. Call program(observation, info=info)."
            )
        moment = Moment()
        moment.seen = seen
        moment.envs = [None] * len(seen)
        values = features_named(self.details.source, self._features).rows(moment)
        if values.shape[1] != len(self.vocabulary.names):
            raise InputError(
                f"The program reads {len(self.vocabulary.names)} features, but this observation "
                f"has {values.shape[1]}. Use the environment and features that it was made for."
            )
        return self._programs(values, masks, FIRST)

    def _actor(self, space: ActionSpace | None, stochastic: bool) -> Actor:
        return Actor(self._act, pure=not self.provenance.action_mask, batched=True)

    @cached_property
    def _programs(self) -> Programs:
        return Programs([self.tree], ActionSpace(**(self.provenance.action_space or {})))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_programs"}

    def export(self, out: AnyPath) -> None:
        """Write the program to `out`, a .py, .c or .onnx file that needs nothing of this package.

        The Python and C files define `act(observation)`. Nothing is written unless it acts as the
        program does, on steps from the judging episodes.
        """
        from causaltraj.deploy.exports.program_files import program_file

        if not (path := self._export_path(out, EXPORT_SUFFIXES)):
            return
        plan = Plan(
            self.tree,
            ActionSpace(**(self.provenance.action_space or {})),
            self.provenance.action_mask,
            identifiers(self.vocabulary.names),
            self.details.places,
            self.details.action_names,
            Features(self.details.source),
        )
        function = self._features and self._features.function
        content = program_file(plan, function, path.suffix.lower())
        write_program(path, content, self._kept, self, plan, self._features)

    def performance(self) -> Performance:
        row = self.chosen_row
        figures = {name: getattr(row, name) for name in BOUNDS_AND_FAILURES}
        return Performance(row.mean_return, **figures, episodes=row.episodes)

    def listing(self) -> list[str]:
        is_measured = self.chosen_row.tree == self.details.measured
        lines = iter(self.details.lines if is_measured else ())
        text = listing(
            self.tree,
            lambda split: self.vocabulary.path_words([(split, True)]),
            lambda leaf: _with_figures(list(self._leaf_words(leaf)), next(lines, Line())),
        )
        return list(map(visible, text))

    def _leaf_words(self, leaf: Choice | Formulas) -> Iterator[str]:
        if isinstance(leaf, Formulas):
            for part in range(len(leaf.terms)):
                yield f"action[{part}] = {formula_text(leaf, part, self.vocabulary.names)}"
        elif (self.provenance.action_space or {})["kind"] == "Discrete":
            names = self.details.action_names
            yield ", or else ".join(names.get(str(a), f"action {a}") for a in leaf.preferences[0])
        else:
            parts = (" or else ".join(map(str, order)) for order in leaf.preferences)
            yield f"action [{', '.join(parts)}]"

    def __repr__(self) -> str:
        row = self.chosen_row
        sizes = f"{counted(row.leaves, 'leaf', 'leaves')}, {counted(row.weights, 'weight')}"
        return f"Program({sizes}; recovered {percent(row.recovered)})"


def _with_figures(words: list[str], line: Line) -> list[str]:
    if math.isnan(line.share):
        return words
    worth = "its worth is not measured"
    if math.isfinite(line.ci_low):
        worth = f"worth {estimate_text(line.worth, line.ci_low, line.ci_high)}"
    comment = f"# {percent(line.share)} of steps, {worth}"
    return [f"{words[0]}  {comment}"] if len(words) == 1 else [comment, *words]


def _fits(leaf: Choice | Formulas, space: Mapping[str, Any]) -> bool:
    is_continuous = space["dtype"].startswith("float")
    if isinstance(leaf, Formulas):
        return is_continuous and len(leaf.terms) == len(leaf.constants) == len(space["low"])
    if is_continuous or len(leaf.preferences) != len(space["low"]):
        return False
    parts = zip(leaf.preferences, space["low"], space["high"], strict=True)
    return all(own and low <= min(own) <= max(own) <= high for own, low, high in parts)
