"""What every ranking method takes and gives."""

from dataclasses import dataclass
from typing import NamedTuple

from causaltraj.core.types import Array


@dataclass(frozen=True)
class RankOptions:
    variant: str = ""  # what follows the colon in the method's name
    discount: float | None = None
    pass_threshold: float | None = None
    seed: int = 0
    progress: bool = False


class Scores(NamedTuple):
    values: Array  # [states] higher is more important
    method: str  # the full name, with any choice that the method made
    notes: tuple[str, ...] = ()
    is_markov: bool = False  # if so, that assumption is checked
