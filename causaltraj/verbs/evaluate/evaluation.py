"""The result of `evaluate`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pandas as pd

from causaltraj.core.errors import InputError
from causaltraj.core.text import number, rate_words
from causaltraj.pages.results import Result, View, refuse_other_rows
from causaltraj.rollout.filming import Film
from causaltraj.stats.performance import Performance
from causaltraj.verbs.evaluate import view
from causaltraj.verbs.evaluate.sample import BASELINE, DIFFERENCE, MEASURES, POLICY, RETURN


@dataclass(frozen=True)
class WarningSign:
    """Its counts are from episodes that played no part in finding it."""

    ending: str
    rule: str
    flagged: int  # episodes in which the rule held before their last steps
    flagged_failures: int
    others: int
    other_failures: int
    lead: float  # the median number of steps from its first holding to the failure


@dataclass(frozen=True)
class RiskyStarts:
    """From episodes that were picked by their starts, and are no part of the failure rate."""

    picked: int
    seeds: Sequence[int]  # of those that failed
    rule: str = ""  # empty unless it held up on episodes that played no part in finding it
    share: float = math.nan  # of all starts
    inside: int = 0  # those episodes
    inside_failures: int = 0
    outside: int = 0
    outside_failures: int = 0


@dataclass(frozen=True)
class LostEpisode:
    seed: int
    policy_return: float
    baseline_return: float
    policy_ending: str
    baseline_ending: str


@dataclass(frozen=True)
class Loss:
    """A situation in which the two policies act differently."""

    state: str
    words: str
    change: str  # of the action
    met: float  # the share of episodes that meet it
    cost: float  # in each of those
    ci_low: float
    ci_high: float
    clear: bool


@dataclass(frozen=True)
class Example:
    """An episode to look at."""

    seed: int
    words: str
    has_film: bool = False


@dataclass(frozen=True)
class Histogram:
    edges: Sequence[float] = ()  # none if all returns are equal
    failures: Sequence[str] = ()  # those of its endings
    counts: Mapping[str, Mapping[str, Sequence[int]]] = field(
        default_factory=dict
    )  # by side and ending


@dataclass(frozen=True)
class Details:
    """What an evaluation found besides its table, as plain data."""

    env: str = ""
    verdict: str | None = None
    tolerance: float = math.nan
    failure_tolerance: float = math.nan
    failed_seeds: Sequence[int] = ()
    example_seeds: Mapping[str, Sequence[int]] = field(default_factory=dict)  # by ending
    signs: Sequence[WarningSign] = ()
    lost_episodes: Sequence[LostEpisode] = ()
    losses: Sequence[Loss] = ()
    loss_measure: str = RETURN
    failure_endings: Sequence[str] = ()  # those that came up
    risky_starts: RiskyStarts | None = None
    traces_gain: bool = False  # A loss's cost is then a gain.
    examples: Sequence[Example] = ()
    histogram: Histogram = field(default_factory=Histogram)


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Result):
    """A policy's return and endings and, given a baseline, the verdict on their difference."""

    details: Details = field(default_factory=Details)
    _film: Callable[[int], Film] | None = None  # by the reset's seed

    _VIEW: ClassVar[View] = view
    _COLUMNS: ClassVar[Mapping[str, type]] = {
        **dict.fromkeys(("policy", "measure"), str),
        **dict.fromkeys(("value", "ci_low", "ci_high"), float),
        "episodes": int,
        "std": float,
    }
    _ATTACHED: ClassVar[Mapping[str, Any]] = {"details": Details}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_film": None}

    @classmethod
    def _checked(cls, table: pd.DataFrame) -> pd.DataFrame:
        refuse_other_rows(table, "policy", (POLICY, BASELINE, DIFFERENCE))
        for side in {POLICY, *table["policy"]}:
            measures = table["measure"][table["policy"] == side].to_list()
            for measure in (m for m in MEASURES if measures.count(m) != 1):
                raise InputError(
                    f"The evaluation needs one row of the {side} with the measure {measure!r}. "
                    "Use the file as it was saved."
                )
        return table

    @property
    def verdict(self) -> str | None:
        """`better`, `no worse`, `worse` or `undecided`. None without a baseline."""
        return self.details.verdict

    @property
    def failed_seeds(self) -> list[int]:
        """The reset seeds of the policy's failed episodes. None where seeds do not repeat them."""
        return list(self.details.failed_seeds)

    @property
    def risky_seeds(self) -> list[int]:
        """Those of further failed episodes, found by picking starts. They are in no rate."""
        return list(self.details.risky_starts.seeds) if self.details.risky_starts else []

    def performance(self, side: str = POLICY) -> Performance:
        rows = self._table[self._table["policy"] == side].set_index("measure")
        figures = rows.loc[list(MEASURES), ["value", "ci_low", "ci_high"]].to_numpy().ravel()
        return Performance(*figures.tolist(), int(rows.loc[RETURN, "episodes"]))  # type: ignore[call-arg]

    def __repr__(self) -> str:
        own = self.performance()
        failures = "" if math.isnan(own.failed) else f", {rate_words(own.failed)} failed"
        verdict = f"{self.verdict}; " if self.verdict else ""
        return (
            f"Evaluation({verdict}return {number(own.mean_return)}{failures}, "
            f"{own.episodes:,} episodes)"
        )
