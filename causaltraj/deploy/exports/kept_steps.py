"""Steps from the judging episodes, on which an export is tried before it is written."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

STORED_CHARACTERS = 30_000  # about one cell of a spreadsheet


class KeptStep(NamedTuple):
    observation: Any
    mask: Any  # None if the environment gives none
    own: Any  # the action of the policy that was studied

    @property
    def info(self) -> dict[str, Any]:
        return {} if self.mask is None else {"action_mask": self.mask}


@dataclass(frozen=True)
class KeptSteps:
    """The most varied come first, since a file holds only the first."""

    steps: Sequence[KeptStep] = ()

    def to_data(self) -> dict[str, Any]:
        stored: list[Any] = []
        size = 0
        for step in self.steps:
            try:
                size += len(json.dumps(data := _plain(tuple(step))))
            except TypeError:  # The observations are objects of the user's.
                break
            if size > STORED_CHARACTERS:
                break
            stored.append(data)
        return {"steps": stored}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "KeptSteps":
        return cls([KeptStep(*_restored(step)) for step in data.get("steps", ())])


def _plain(value: Any) -> Any:
    """As JSON that keeps each part's type and every bit of its numbers."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        content = base64.b64encode(value.tobytes()).decode()
        return {"array": [value.dtype.str, value.shape, content]}
    if isinstance(value, Mapping):
        return {"dict": [[_plain(key), _plain(part)] for key, part in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": list(map(_plain, value))}
    return list(map(_plain, value)) if isinstance(value, list) else value


def _restored(data: Any) -> Any:
    if not isinstance(data, dict):
        return list(map(_restored, data)) if isinstance(data, list) else data
    if "array" in data:
        dtype, shape, content = data["array"]
        return np.frombuffer(base64.b64decode(content), dtype).reshape(shape).copy()[()]
    return tuple(_restored(data["tuple"])) if "tuple" in data else dict(_restored(data["dict"]))
