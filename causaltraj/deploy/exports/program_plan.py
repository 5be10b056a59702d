"""What every kind of exported file needs to know of a program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from causaltraj.deploy.exports.source_text import comment_text, identifiers
from causaltraj.logs.observations import Place
from causaltraj.models.tree_leaves import Choice
from causaltraj.models.trees import Split, Tree, nodes
from causaltraj.policies.actions import ActionSpace
from causaltraj.states.features import Features
from causaltraj.states.stored_program import StoredProgram
from causaltraj.tasks.coded_features import Digit

TITLE = "A program from causaltraj's simplify."


@dataclass(frozen=True)
class Plan:
    tree: Tree
    space: ActionSpace
    is_masked: bool
    names: Sequence[str]  # fit for variables
    places: Sequence[Place]
    digits: Sequence[Digit]
    has_own_features: bool
    action_names: Mapping[str, str]

    @classmethod
    def of(cls, program: StoredProgram) -> Self:
        details = program.details
        digits = Features(details.source).digits
        return cls(
            program.tree,
            ActionSpace(**(program.provenance.action_space or {})),
            program.provenance.action_mask,
            identifiers(program.vocabulary.names),
            details.places,
            digits,
            details.source != "observation" and not digits,
            details.action_names,
        )

    @property
    def used_features(self) -> list[int]:
        used: set[int] = set()
        for _, node in nodes(self.tree):
            sums = [node.terms] if type(node) is Split else getattr(node, "terms", ())
            used.update(feature for terms in sums for feature, _ in terms)
        return sorted(used)

    def comment(self, leaf: Choice) -> str:
        """The name of a Discrete action, if it has one."""
        return comment_text(self.action_names.get(str(leaf.preferences[0][0]), ""))
