"""The result of `explain`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, NotRequired, Self, TypedDict

from causaltraj.core.errors import InputError, warn
from causaltraj.core.result_files import TABLE_SUFFIXES
from causaltraj.core.text import number
from causaltraj.core.types import Array
from causaltraj.pages.results import Result, View
from causaltraj.verbs.explain import view


@dataclass(frozen=True)
class Rescue:
    """A run of other actions that beat the policy, on forks that played no part in choosing it."""

    step: int
    length: int
    action: Any  # the one to hold, or else in words how the policy's is changed
    gain: float
    ci_low: float
    ci_high: float
    words: str


class ExplainedEpisode(TypedDict):
    seed: int
    env: str
    lost_step: int | None
    action_names: dict[str, str]
    # Files of format 2 lack these.
    lost: NotRequired[tuple[int, int] | None]
    rescue: NotRequired[Rescue | None]


class Films(NamedTuple):
    """A frame before each action, and one of the end."""

    original: Sequence[Array] = ()
    rescued: Sequence[Array] = ()
    rescued_return: float = math.nan


LATER_COLUMNS = {
    **dict.fromkeys(("outlook_low", "outlook_high", "policy_outlook"), math.nan),
    "situation": "",
}


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Result):
    """Where one episode was lost and what rescues it, with each step's outlook, effect and margin.

    A step that the budget did not reach has no numbers. `save` also writes an `.html` page, with
    frames unless the result was loaded from a file.
    """

    episode: Mapping[str, Any] = field(default_factory=dict)
    film: Callable[[], Films] = Films

    _VIEW: ClassVar[View] = view
    _COLUMNS: ClassVar[Mapping[str, type]] = {
        "step": int,
        "action": object,
        **dict.fromkeys(("effect", "ci_low", "ci_high"), float),
        "best_action": object,
        **dict.fromkeys(("margin", "best_gain", "outlook", "reward"), float),
        "replicates": int,
        "observation": str,
        **{name: type(blank) for name, blank in LATER_COLUMNS.items()},
    }
    _BLANKS: ClassVar[Mapping[str, Any]] = LATER_COLUMNS
    _ATTACHED: ClassVar[Mapping[str, Any]] = {"episode": ExplainedEpisode}
    _SUFFIXES: ClassVar[tuple[str, ...]] = (*TABLE_SUFFIXES, ".html")

    def _films(self) -> Films:
        try:
            return self.film()
        except Exception as error:  # The numbers are worth having without pictures.
            warn(f"The page has no frames, since rendering failed: {error!r}")
            return Films()

    def _as_edited(self) -> Self:
        steps = self._table["step"].to_list()
        if steps != list(range(len(steps))) or max(self.lost or [0]) >= len(steps):
            raise InputError(
                "The column 'step' must count the episode's steps from 0, with none left out. Use "
                "the file as it was saved."
            )
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"film": Films}

    @property
    def episode_seed(self) -> int:
        """The seed of the episode's reset."""
        return int(self.episode["seed"])

    @property
    def lost_step(self) -> int | None:
        """The step after which the episode was lost. None if no one step decided that."""
        return self.episode["lost_step"]

    @property
    def lost(self) -> tuple[int, int] | None:
        """The first and last step of the stretch over which it was lost. None if it was not."""
        step = self.lost_step
        return self.episode.get("lost", None if step is None else (step, step))

    @property
    def rescue(self) -> Rescue | None:
        """The confirmed alternative, with `step`, `length`, `action`, `gain` and its interval."""
        return self.episode.get("rescue")

    @property
    def final_return(self) -> float:
        """Discounted as the outlook is."""
        discount = self.provenance.options.get("discount", 1)
        return float((self._table["reward"] * float(discount) ** self._table["step"]).sum())

    def action_name(self, action: Any) -> str:
        return str(self.episode["action_names"].get(str(action), action))

    def __repr__(self) -> str:
        table = self._table
        lost = "" if self.lost is None else ", lost over steps {} to {}".format(*self.lost)
        if self.lost_step is not None:
            lost = f", lost after step {self.lost_step}"
        return (
            f"Explanation(episode seed {self.episode_seed}, return "
            f"{number(table['reward'].sum())}, {len(table):,} steps{lost})"
        )
