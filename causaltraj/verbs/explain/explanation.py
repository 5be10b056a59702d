"""The result of `explain`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypedDict

import msgspec

from causaltraj.core.errors import InputError
from causaltraj.core.result_files import TABLE_SUFFIXES
from causaltraj.core.results import Result
from causaltraj.core.types import Array


class ExplainedEpisode(TypedDict):
    seed: int
    env: str
    lost_step: int | None
    action_names: dict[str, str]


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Result):
    """Each step of one episode: its effect, the best action there, and its safety margin.

    A step that the budget did not reach has no numbers. `save` also writes an `.html` page, with
    frames unless the result was loaded from a file.
    """

    episode: Mapping[str, Any] = field(default_factory=dict)
    film: Callable[[], Sequence[Array]] = tuple

    _COLUMNS: ClassVar[Mapping[str, type]] = {
        "step": int,
        "action": object,
        **dict.fromkeys(("effect", "ci_low", "ci_high"), float),
        "best_action": object,
        **dict.fromkeys(("margin", "best_gain", "outlook", "reward"), float),
        "replicates": int,
        "observation": str,
    }
    _NEEDED: ClassVar[tuple[str, ...]] = (*_COLUMNS, "episode")
    _ATTACHED: ClassVar[Mapping[str, Callable[[Any], Any]]] = {
        "episode": lambda data: msgspec.convert(data, ExplainedEpisode)
    }
    _SUFFIXES: ClassVar[tuple[str, ...]] = (*TABLE_SUFFIXES, ".html")

    def _attached(self) -> dict[str, Any]:
        return {"episode": dict(self.episode)}

    def _as_edited(self) -> Self:
        steps = self._table["step"].to_list()
        if steps != list(range(len(steps))) or (self.lost_step or 0) >= len(steps):
            raise InputError(
                "The column 'step' must count the episode's steps from 0, with none left out. Use "
                "the file as it was saved."
            )
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"film": tuple}

    @property
    def episode_seed(self) -> int:
        """The seed of the episode's reset."""
        return int(self.episode["seed"])

    @property
    def lost_step(self) -> int | None:
        """The step after which the episode was lost. None if no one step decided that."""
        return self.episode["lost_step"]

    def action_name(self, action: Any) -> str:
        return str(self.episode["action_names"].get(str(action), action))

    def __repr__(self) -> str:
        table = self._table
        lost = "" if self.lost_step is None else f", lost after step {self.lost_step}"
        return (
            f"Explanation(episode seed {self.episode_seed}, return {table['reward'].sum():.4g}, "
            f"{table['effect'].notna().sum():,} of {len(table):,} steps measured{lost})"
        )
