"""Edits of a policy's input or of its action, as plain data."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.text import number_text
from causaltraj.core.types import Array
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

    @property
    def parts(self) -> slice:
        """Of the flattened action."""
        if self.target == WHOLE_ACTION:
            return slice(None)
        index = int(self.target.removeprefix("action[").removesuffix("]"))
        return slice(index, index + 1)

    def words(self, unit: str = "") -> str:
        amount = f"{number_text(self.amount)} {unit}".strip()
        size = amount.removeprefix("-")
        if self.kind == SCALE_ACTION:
            return f"multiply {self.target} by {amount}"
        if self.kind == HOLD_INPUT:
            return f"tell the policy that {self.target} is {amount}"
        change = f"add {size} to" if self.amount >= 0 else f"subtract {size} from"
        return f"{change} {self.target}" + " before the policy sees it" * (self.kind == SHIFT_INPUT)


def action_targets(space: ActionSpace) -> list[str]:
    return [] if space.is_discrete else [f"action[{index}]" for index in range(len(space.low))]


def edited_action(action: Any, edits: Iterable[Edit], space: ActionSpace, mask: Any) -> Array:
    """Within its bounds. A part that the mask would then forbid stays as it was."""
    own = np.ravel(action)
    values = own.astype(float)
    for edit in edits:
        if edit.kind == SCALE_ACTION:
            values[edit.parts] *= edit.amount
        else:
            values[edit.parts] += edit.amount
    values = values.clip(space.low, space.high).astype(space.dtype)
    if mask is not None:
        is_legal = np.hstack(mask)[mask_offsets(space) + values]
        values = np.where(is_legal, values, own)
    return values.reshape(space.shape)


def mask_offsets(space: ActionSpace) -> list[int]:
    """Added to a MultiDiscrete action, these give its flags' positions in the mask."""
    sizes = (high - low + 1 for low, high in zip(space.low, space.high, strict=True))
    return [
        start - low for start, low in zip(accumulate(sizes, initial=0), space.low, strict=False)
    ]


def input_editor(edits: Sequence[Edit]) -> Callable[[Any], Any] | None:
    """A function that gives an edited copy of an observation. None if there is nothing to edit."""
    by_array: dict[Keys, list[tuple[tuple[int, ...], Edit]]] = {}
    for edit in edits:
        if edit.place is not None:
            by_array.setdefault(edit.place.keys, []).append((edit.place.position, edit))
    return partial(_edited_observation, by_array) if by_array else None


def _edited_observation(by_array: dict[Keys, Any], observation: Any) -> Any:
    for keys, edits in by_array.items():
        observation = _edited_part(observation, keys, edits)
    return observation


def _edited_part(part: Any, keys: Keys, edits: Any) -> Any:
    if keys:
        parts = dict(part) if isinstance(part, dict) else dict(enumerate(part))
        parts[keys[0]] = _edited_part(parts[keys[0]], keys[1:], edits)
        return parts if isinstance(part, dict) else tuple(parts.values())
    array = np.array(part, getattr(part, "dtype", float))
    for position, edit in edits:
        array[position] = edit.amount + (array[position] if edit.kind == SHIFT_INPUT else 0)
    return array
