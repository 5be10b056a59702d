"""The abstraction `rules:N`: a few states that summarize what a gate learned in a pilot."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from causaltraj.core.batches import objects
from causaltraj.core.errors import InputError
from causaltraj.core.moments import Moment
from causaltraj.core.text import counted
from causaltraj.core.types import Array
from causaltraj.models.trees import Forest, conditions_on, leaves, tree_from_data
from causaltraj.states.abstractions import StateAbstraction, StateReader
from causaltraj.states.features import Features, features_named
from causaltraj.states.gate_models import ActionCode, FeatureReader, gate_from_data
from causaltraj.states.vocabulary import Vocabulary

DEFAULT_RULES = 12
DEFAULT_BANDS = 6
LINES = "lines:"  # opens the name of the rules that a program's lines make


@dataclass(frozen=True)
class Rules(StateAbstraction):
    """The leaves of a small tree over named features, or else bands of the gate's score.

    The one feature of a tree of bands is the score.
    """

    fitted: Mapping[str, Any] | None = None
    features: Features | None = None  # the user's own, which no file can hold

    @property
    def is_fitted(self) -> bool:
        return self.fitted is not None

    @property
    def needs_policy(self) -> bool:  # type: ignore[override]
        return "gate" in (self.fitted or {})

    def to_data(self) -> dict[str, Any]:
        return {"rules": self.fitted} if self.fitted else {}

    def with_data(self, fitted: Mapping[str, Any]) -> Self:
        return replace(self, fitted=fitted.get("rules"))

    def with_features(self, features: Features | None) -> Self:
        return replace(self, features=features or self.features)

    def reader(self) -> StateReader:
        fitted = self.fitted or {}
        forest = Forest([tree_from_data(fitted["tree"])])
        keys = objects(forest.nodes)
        features = features_named(fitted["source"], self.features)
        read: StateReader = features.rows
        if "gate" in fitted:
            gate = gate_from_data(fitted["gate"])
            code = ActionCode(fitted["action_space"])
            inputs = FeatureReader("", features, code, fitted["repeats"]).reader()
            read = lambda moment: gate.score(inputs(moment))[:, None].astype(np.float32)  # noqa: E731

        def read_keys(moment: Moment) -> Array:
            values = read(moment)
            if values.shape[1] != len(fitted["names"]):
                raise InputError(
                    f"The rules are over {len(fitted['names'])} features, but this step has "
                    f"{values.shape[1]}. Use the environment and features that they were fitted on."
                )
            return keys[forest.leaves_at(values, np.zeros(1, int))]

        return read_keys

    @property
    def needs(self) -> Mapping[str, float]:
        """By rule, the gate's mean chance of following the policy. Empty if none was learned."""
        return (self.fitted or {}).get("needs", {})

    @property
    def is_from_log(self) -> bool:
        return "learning_episodes" in (self.fitted or {})

    @property
    def has_gate(self) -> bool:
        return "mean_scores" in (self.fitted or {})

    def describe(self, key: str) -> str:
        if self.is_from_log:
            return ""
        if key in self.needs:
            return f"By a learned model, {self.needs[key]:.0%} of these steps need the policy."
        score = (self.fitted or {}).get("mean_scores", {}).get(key)
        return "" if score is None else f"The gate's mean score here is {score:+.1f}."

    def words(self, key: str) -> str:
        """The rule with the task's units and directions, which its key leaves out."""
        fitted = self.fitted or {}
        if "vocabulary" in fitted:
            tree = tree_from_data(fitted["tree"])
            vocabulary = Vocabulary.from_data(fitted["vocabulary"])
            for path in (path for path, own in leaves(tree) if own == key):
                return vocabulary.path_words(conditions_on(tree, path))
        return key

    def gist(self, key: str) -> str:
        """What holds in most of a long rule's steps. Empty if the rule speaks for itself."""
        return (self.fitted or {}).get("gists", {}).get(key, "")

    def band_words(self, key: str) -> str:
        """A band has no rule to read, only its place among the others."""
        fitted = self.fitted or {}
        if "gate" not in fitted or key not in fitted["mean_scores"]:
            return ""
        order = sorted(fitted["mean_scores"], key=fitted["mean_scores"].get)
        return (
            f"Moments at level {order.index(key) + 1} of {len(order)} in how much they need the "
            "policy"
        )

    def summary(self) -> str:
        fitted = self.fitted or {}
        count = len(leaves(tree_from_data(fitted["tree"])))
        if self.name.startswith(LINES):
            return f"The states are the {count} lines of a program."
        if self.is_from_log:
            return (
                f"The states are {counted(count, 'rule')}, learned from "
                f"{fitted['learning_episodes']:,} of the episodes. The effects rest on the "
                "others alone."
            )
        kind = "bands" if "gate" in fitted else "rules"
        if fitted["explained"] is None:
            return (
                f"The pilot did not learn where the policy is needed, so the {count} states only "
                "cut the features into even parts. A larger log gets a larger pilot."
            )
        return (
            f"The states are {count} {kind}, which explain {fitted['explained']:.0%} of the "
            "variance in the gate's need for the policy, on pilot steps that they were not fitted "
            "to."
        )
