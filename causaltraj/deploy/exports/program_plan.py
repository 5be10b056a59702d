"""What every kind of exported file needs to know of a program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from causaltraj.deploy.exports.source_text import comment_text
from causaltraj.logs.observations import Place
from causaltraj.models.tree_leaves import Choice
from causaltraj.models.trees import Tree
from causaltraj.policies.actions import ActionSpace
from causaltraj.states.features import Features
from causaltraj.states.program_lines import all_terms
from causaltraj.tasks.coded_features import Digit

TITLE = "A program from causaltraj's simplify."


@dataclass(frozen=True)
class Plan:
    tree: Tree
    space: ActionSpace
    is_masked: bool
    names: Sequence[str]  # fit for variables
    places: Sequence[Place]
    action_names: Mapping[str, str]
    features: Features

    @property
    def digits(self) -> Sequence[Digit]:
        return self.features.digits

    @property
    def has_own_features(self) -> bool:
        return self.features.source != "observation" and not self.digits

    @property
    def used_features(self) -> list[int]:
        return sorted({feature for feature, _ in all_terms(self.tree)})

    def comment(self, leaf: Choice) -> str:
        """The name of a Discrete action, if it has one."""
        return comment_text(self.action_names.get(str(leaf.preferences[0][0]), ""))
