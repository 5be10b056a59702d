"""Patches: where the policy is changed, and how."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import repeat, zip_longest
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.batches import picked, where_rows
from causaltraj.core.moments import FOLLOW, Decision, Moment, Observations
from causaltraj.core.types import Array
from causaltraj.edits.edits import Edit, InputEditor, bounded_actions, scale_and_shift
from causaltraj.edits.wiring import Rewirer, Wiring
from causaltraj.models.rules import Condition, Rule
from causaltraj.policies.actions import ActionSpace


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
    def wiring(self) -> Wiring | None:
        return self.edit.wiring if self.edit else None

    @property
    def is_everywhere(self) -> bool:
        """No rule can narrow it."""
        return self.edits_input or self.wiring is not None

    @property
    def slot(self) -> Hashable:
        """A patch takes the place of an earlier one with the same."""
        edit: Any = self.edit and (self.edit.place or self.edit[:2])
        edit = self.wiring[:3] if self.wiring else edit
        return self.state, self.policy_action, edit


# Patches that are tested as one.
Fix = tuple[Patch, ...]


@dataclass(frozen=True, eq=False)
class Patches:
    """A controller. A later patch's action overrides an earlier one's. Edits apply in turn."""

    patches: Sequence[Patch]
    space: ActionSpace
    is_masked: bool

    @property
    def need_reference(self) -> bool:
        return any(patch.needs_reference for patch in self.patches)

    @property
    def have_memory(self) -> bool:
        return any(patch.wiring and patch.wiring.depth for patch in self.patches)

    @staticmethod
    def control(controllers: Sequence["Patches"]) -> "PatchTable":
        return PatchTable(controllers)


class PatchTable:
    """Several players' patches, as arrays of [slots, players]. A last player has none."""

    def __init__(self, controllers: Sequence[Patches]) -> None:
        self._space = space = controllers[0].space
        self._is_masked = controllers[0].is_masked
        players = [*(controller.patches for controller in controllers), []]
        inputs = [
            [patch.edit for patch in own if patch.edit and patch.edits_input] for own in players
        ]
        self._edit_inputs = InputEditor(inputs)
        self._rewirer = Rewirer([[p.wiring for p in own if p.wiring] for own in players], space)
        players = [[patch for patch in own if not patch.is_everywhere] for own in players]
        slots = list(zip_longest(*players))
        patches = [patch for own in players for patch in own]
        self._codes = {patch.state: code for code, patch in enumerate(patches)}
        depth = max((len(patch.rule.conditions) for patch in patches if patch.rule), default=0)

        def table(read: Callable[[Patch], Any], blank: Any = np.nan) -> Array:
            cells = [[blank if p is None else read(p) for p in slot] for slot in slots]
            return np.array(cells, float).reshape(len(slots), len(players), *np.shape(blank))

        self._state = table(lambda patch: self._codes[patch.state])
        self._is_used = ~np.isnan(self._state)
        self._counts = self._is_used.sum(axis=0)
        self._own = table(lambda patch: patch.policy_action)
        self._better = table(lambda patch: patch.better_action)
        self._has_edit = table(lambda patch: patch.edit is not None) == 1
        self._needs_reference = table(lambda patch: patch.needs_reference) == 1
        self._edits = table(lambda p: scale_and_shift(p.edit, space), scale_and_shift(None, space))
        conditions = table(lambda p: _conditions(p.rule, depth), _conditions(None, depth))
        features, above, at_most = conditions.transpose(3, 0, 2, 1)  # [slots, conditions, players]
        self._features = features.astype(int)
        self._is_padding = np.isinf(above) & np.isinf(at_most)
        self._above, self._at_most = above.astype(np.float32), at_most.astype(np.float32)

    def matches(self, states: Array, own: Array, masks: Any, players: Array) -> Array:
        """[slots, lanes] Where each patch changes the action."""
        if states.ndim == 1:
            codes = np.fromiter(map(self._codes.get, states, repeat(-1)), int, len(states))
            found = self._state[:, players] == codes
        else:
            values = picked(np.ascontiguousarray(states.T), self._features[..., players])
            inside = (values > self._above[..., players]) & (values <= self._at_most[..., players])
            found = (inside | self._is_padding[..., players]).all(axis=1)
            found &= self._is_used[:, players]
        if self._space.is_discrete:
            wanted = self._own[:, players]
            found &= (wanted == own) | np.isnan(wanted)
            if self._is_masked and masks is not None:
                better = self._better[:, players]
                flags = np.nan_to_num(better - self._space.low[0]).astype(int)
                found &= picked(np.ascontiguousarray(masks.T), flags) | np.isnan(better)
        return found

    def perceive(self, seen: Observations, moment: Moment, players: Array) -> Observations:
        return self._edit_inputs(self._rewirer.inputs(seen, moment, players), players)

    def __call__(self, moment: Moment, players: Array) -> Decision:
        decision = self._inside_rules(moment, players)
        self._rewirer.remember(moment)
        if not self._rewirer.edits_actions:
            return decision
        amend = decision.amend or (lambda own: own)
        return decision._replace(amend=lambda own: self._rewirer.actions(amend(own), players))

    def _inside_rules(self, moment: Moment, players: Array) -> Decision:
        if not np.count_nonzero(self._counts[players]):
            return FOLLOW
        if moment.states.ndim == 1 and self._codes.keys().isdisjoint(moment.states.tolist()):
            return FOLLOW
        masks = moment.masks if self._is_masked else None
        found = self.matches(moment.states, moment.own, masks, players)
        if not len(rows := np.flatnonzero(found.any(axis=0))):
            return FOLLOW
        found = found.take(rows, 1)
        players = players if len(players) == 1 else players[rows]
        last = (found * np.arange(len(found), dtype=np.int32)[:, None]).max(axis=0).astype(int)
        actions = moment.own.copy()
        if (has_edit := self._has_edit[last, players]).any():
            own = actions[rows]
            values = own.reshape(len(rows), -1).astype(float)
            for slot in np.flatnonzero(found.any(axis=1)):
                scale, shift = self._edits[slot, players].swapaxes(0, 1)
                values = np.where(found[slot, :, None], values * scale + shift, values)
            edited = bounded_actions(
                values, own, self._space, masks if masks is None else masks[rows]
            )
            actions[rows] = where_rows(has_edit, edited, own)
        if self._space.is_discrete:
            better = self._better[last, players]
            actions[rows] = np.where(np.isnan(better), actions[rows], better)
        followed: Any = True
        if (is_handed_over := self._needs_reference[last, players]).any():
            followed = np.ones(len(actions), bool)
            followed[rows] = ~is_handed_over
        return Decision(followed, amend=lambda own: actions)


def _conditions(rule: Rule | None, count: int) -> Array:
    """[count, 3] With conditions that always hold in the spare places."""
    own = rule.conditions if rule else ()
    return np.array([*own, *[Condition(0)] * (count - len(own))], float).reshape(count, 3)
