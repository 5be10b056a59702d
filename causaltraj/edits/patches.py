"""Patches: where the policy is changed, and how."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from causaltraj.edits.edits import Edit, edited_action, input_editor
from causaltraj.logs.designs import FOLLOW, MUTATE, Coin, Override
from causaltraj.models.rules import Rule
from causaltraj.policies.actions import ActionSpace
from causaltraj.states.gate_models import Reading


class Patch(NamedTuple):
    state: str  # a key, or the rule in words
    policy_action: int | None  # None is whatever the policy chose
    better_action: int | None  # None is the reference policy's, unless there is an edit
    rule: Rule | None = None
    edit: Edit | None = None

    @property
    def needs_reference(self) -> bool:
        return self.better_action is None and self.edit is None

    @property
    def edits_input(self) -> bool:
        return self.edit is not None and self.edit.place is not None

    @property
    def slot(self) -> Hashable:
        """A patch takes the place of an earlier one with the same."""
        edit = self.edit and (self.edit.place or self.edit[:2])
        return self.state, self.policy_action, edit


# Patches that are tested as one.
Fix = tuple[Patch, ...]


@dataclass(frozen=True, eq=False)
class Patches:
    """A later patch's action overrides an earlier one's. Edits apply one after another."""

    patches: Sequence[Patch]
    space: ActionSpace
    is_masked: bool

    @cached_property
    def perceive(self) -> Callable[[Any], Any] | None:
        return input_editor([patch.edit for patch in self.patches if patch.edit])

    @cached_property
    def _of_actions(self) -> list[int]:
        return [index for index, patch in enumerate(self.patches) if not patch.edits_input]

    @cached_property
    def _by_state(self) -> Mapping[str, list[int]]:
        found: dict[str, list[int]] = {}
        for index, patch in enumerate(self.patches):
            found.setdefault(patch.state, []).append(index)
        return found

    def matching(self, reading: Reading) -> list[int]:
        """The positions of the patches that change this step's action."""
        is_key = isinstance(reading.inputs, str)
        near = self._by_state.get(reading.inputs, ()) if is_key else self._of_actions
        return [index for index in near if self._applies(self.patches[index], reading)]

    def met_in(self, readings: Sequence[Reading]) -> set[int]:
        """The positions of the patches that may bear on an episode with these steps."""
        if not self.patches or isinstance(readings[0].inputs, str):
            return {index for reading in readings for index in self.matching(reading)}
        values = np.array([reading.inputs for reading in readings])
        actions = np.array([reading.action for reading in readings])
        met = set()
        for index, patch in enumerate(self.patches):
            inside = (patch.rule or Rule()).holds_in(values)
            if patch.policy_action is not None:
                inside &= actions == patch.policy_action
            if inside.any():
                met.add(index)
        return met

    def _applies(self, patch: Patch, reading: Reading) -> bool:
        if patch.policy_action is not None and patch.policy_action != reading.action:
            return False
        if patch.rule is not None and not patch.rule.holds(reading.inputs.item):
            return False
        return patch.better_action is None or self.is_legal(patch.better_action, reading)

    def is_legal(self, action: int, reading: Reading) -> bool:
        if not self.is_masked or reading.mask is None:
            return True
        return bool(reading.mask[action - self.space.low[0]])

    def decide(self, reading: Reading) -> Coin | Override:
        if not (found := self.matching(reading)):
            return FOLLOW
        last = self.patches[found[-1]]
        if last.edit is None:
            return MUTATE if last.better_action is None else Override(FOLLOW, last.better_action)
        edits = filter(None, (self.patches[index].edit for index in found))
        mask = reading.mask if self.is_masked else None
        return Override(FOLLOW, edited_action(reading.action, edits, self.space, mask))
