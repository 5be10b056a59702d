"""Edits of a policy's input or of its action, as plain data."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.batches import with_part
from causaltraj.core.moments import Observations
from causaltraj.core.text import number_text
from causaltraj.core.types import Array
from causaltraj.edits.wiring import HOLD, PREDICT, REORDER, SCALE, Wiring
from causaltraj.logs.observations import Keys, Place
from causaltraj.policies.actions import ActionSpace

INPUT_EDITS = SHIFT_INPUT, HOLD_INPUT = "shift input", "hold input"
ACTION_EDITS = SCALE_ACTION, SHIFT_ACTION = "scale action", "shift action"
WHOLE_ACTION = "every part of the action"


class Edit(NamedTuple):
    kind: str
    target: str  # an input's name, one of `action_targets`, or WHOLE_ACTION
    amount: float
    place: Place | None = None  # of an input
    wiring: Wiring | None = None  # of many numbers, which `target` then only describes

    @property
    def parts(self) -> slice:
        """Of the flattened action."""
        if self.target == WHOLE_ACTION:
            return slice(None)
        index = int(self.target.removeprefix("action[").removesuffix("]"))
        return slice(index, index + 1)

    def words(self, unit: str = "") -> str:
        if self.wiring is not None:
            return _wiring_words(self.wiring)
        amount = f"{number_text(self.amount)} {unit}".strip()
        size = amount.removeprefix("-")
        if self.kind == SCALE_ACTION:
            return f"multiply {self.target} by {amount}"
        if self.kind == HOLD_INPUT:
            return f"tell the policy that {self.target} is {amount}"
        change = f"add {size} to" if self.amount >= 0 else f"subtract {size} from"
        return f"{change} {self.target}" + " before the policy sees it" * (self.kind == SHIFT_INPUT)


def _wiring_words(wiring: Wiring) -> str:
    them = "it" if len(wiring.columns) == 1 else "them"
    is_one = len(set(wiring.values)) == 1
    size = number_text(wiring.values[0]) if is_one else "what they were in training"
    if wiring.verb == PREDICT:
        return "show the policy a prediction of the observation that its action will meet"
    if wiring.verb == HOLD:
        return f"hold {them} at {size}"
    words = {
        REORDER: "put them back in order",
        SCALE: f"multiply {them} by {size}",
    }.get(wiring.verb, f"add {size} to {them}" if is_one else "take that off")
    return words + f" before the policy sees {them}" * (wiring.layout is not None)


def action_targets(space: ActionSpace) -> list[str]:
    return [] if space.is_discrete else [f"action[{index}]" for index in range(len(space.low))]


def scale_and_shift(edit: Edit | None, space: ActionSpace) -> Array:
    """[2, numbers of an action] What the edit multiplies each by, and then adds."""
    both = np.array([[1.0], [0.0]]).repeat(len(space.low), 1)
    if edit is not None and edit.place is None:
        both[int(edit.kind == SHIFT_ACTION), edit.parts] = edit.amount
    return both


def bounded_actions(values: Array, own: Array, space: ActionSpace, masks: Any) -> Array:
    """[lanes, numbers] within their bounds. A part that the mask would forbid stays as `own`."""
    actions = space.shaped(values.clip(space.low, space.high))
    if masks is None:
        return actions
    return np.where(are_legal(actions, space, masks).reshape(own.shape), actions, own)


def are_legal(actions: Array, space: ActionSpace, masks: Array) -> Array:
    """[lanes, numbers of an action]"""
    flags = np.add(actions.reshape(len(actions), -1), mask_offsets(space))
    return np.take_along_axis(masks, flags, 1)


def mask_offsets(space: ActionSpace) -> list[int]:
    """Added to a MultiDiscrete action, these give its flags' positions in the mask."""
    sizes = (high - low + 1 for low, high in zip(space.low, space.high, strict=True))
    return [
        start - low for start, low in zip(accumulate(sizes, initial=0), space.low, strict=False)
    ]


class InputEditor:
    """Edits each lane's observation by the edits of its player."""

    def __init__(self, players: Sequence[Sequence[Edit]]) -> None:
        self._players = players
        self._arrays = {edit.place.keys for edits in players for edit in edits if edit.place}
        self._tables: dict[Keys, tuple[Array, Array]] = {}

    def __call__(self, seen: Observations, players: Array) -> Observations:
        if not self._arrays or (len(players) == 1 and not any(self._players[players[0]])):
            return seen
        arrays = seen.arrays
        for keys in self._arrays:
            arrays = with_part(arrays, keys, partial(self._edited, keys, players))
        return seen.replaced(arrays)

    def _edited(self, keys: Keys, players: Array, part: Array) -> Array:
        if keys not in self._tables:
            self._tables[keys] = self._table(keys, part)
        is_held, amounts = (table[players] for table in self._tables[keys])
        return (np.where(is_held, 0, part) if is_held.any() else part) + amounts

    def _table(self, keys: Keys, part: Array) -> tuple[Array, Array]:
        shape = len(self._players), *part.shape[1:]
        is_held = np.zeros(shape, bool)
        amounts = np.zeros(shape, part.dtype)
        for player, edits in enumerate(self._players):
            for kind, _, amount, place, _ in edits:
                if place is not None and place.keys == keys:
                    cell = player, *place.position
                    is_held[cell] |= kind == HOLD_INPUT
                    amounts[cell] = amount + (amounts[cell] if kind == SHIFT_INPUT else 0)
        return is_held, amounts
