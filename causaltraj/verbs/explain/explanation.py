"""The result of `explain`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, NotRequired, Self, TypedDict

from causaltraj.core.errors import InputError
from causaltraj.core.text import number
from causaltraj.pages.results import Result, View
from causaltraj.rollout.filming import Film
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
    # The shares of tries that went well, with it and by the policy alone. Older files lack them.
    saves: float = math.nan
    policy_saves: float = math.nan
    tries: int = 0


class ExplainedEpisode(TypedDict):
    seed: int
    env: str
    lost_step: int | None
    action_names: dict[str, str]
    # Older files lack these.
    lost: NotRequired[tuple[int, int] | None]
    rescue: NotRequired[Rescue | None]
    ending: NotRequired[str]
    is_gradual: NotRequired[bool]
    saves_by_ending: NotRequired[bool]  # Else a try goes well if it returns more.
    margins_end: NotRequired[int]  # From here on the policy has nothing left to lose.


class Films(NamedTuple):
    original: Film = Film()
    rescued: Film = Film()  # a typical try


LATER_COLUMNS = {
    **dict.fromkeys(("outlook_low", "outlook_high", "policy_outlook"), math.nan),
    "situation": "",
}


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Result):
    """Where one episode was lost and what rescues it, with each step's outlook, effect and margin.

    A step that the budget did not reach has no numbers. A page has frames unless the result was
    loaded from a file.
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
        """The first and last step of the short stretch that lost it. None if none was found.

        If the loss `is_gradual`, it is the steps that the rescue replaces.
        """
        step = self.lost_step
        return self.episode.get("lost", None if step is None else (step, step))

    @property
    def is_gradual(self) -> bool:
        """Was it lost over more steps than a short stretch has, as far as could be shown?"""
        return bool(self.episode.get("is_gradual"))

    @property
    def rescue(self) -> Rescue | None:
        """The confirmed alternative, with `step`, `length`, `action`, `gain` and `saves`."""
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
            lost = f", lost at step {self.lost_step}"
        if self.is_gradual:
            lost = ", lost gradually"
        return (
            f"Explanation(episode seed {self.episode_seed}, return "
            f"{number(table['reward'].sum())}, {len(table):,} steps{lost})"
        )
