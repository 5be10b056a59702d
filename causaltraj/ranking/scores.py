"""What every ranking method takes and gives."""

from dataclasses import dataclass
from typing import NamedTuple

from causaltraj.core.types import Array
from causaltraj.effects.fit import Options


@dataclass(frozen=True)
class RankOptions(Options):
    pass_threshold: float | None = None


class Scores(NamedTuple):
    keys: Array
    values: Array  # [states] higher is more important
    method: str  # the full name, with any choice that the method made
    notes: tuple[str, ...] = ()
    is_markov: bool = False  # if so, that assumption is checked
