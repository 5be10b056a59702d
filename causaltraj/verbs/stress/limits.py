"""The result of `stress`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pandas as pd

from causaltraj.pages.results import Result, View, refuse_other_rows
from causaltraj.rollout.filming import Film
from causaltraj.stats.performance import Performance
from causaltraj.verbs.stress import view
from causaltraj.verbs.stress.statuses import BREAKS, STATUSES

BASELINE_COLUMNS = {
    **{f"baseline_{name}": float for name in ("breaks_at", "ci_low", "ci_high", "tried_to")},
    "baseline_status": str,
    "more_brittle": bool,
}


@dataclass(frozen=True)
class Curve:
    """A weak point's episodes by size. Harm is a share: of the lead, or of the episodes."""

    disturbance: str
    neutral: float  # the size that changes nothing
    sizes: Sequence[float]
    episodes: Sequence[int]
    lost: Sequence[float]  # empty if the policy has no lead
    added_failures: Sequence[float]
    fitted_sizes: Sequence[float]
    fitted: Sequence[float]  # by the measure that breaks first


@dataclass(frozen=True)
class Combined:
    """The share of their limits at which several disturbances together break the policy."""

    share: float = math.nan
    ci_low: float = math.nan
    ci_high: float = math.nan
    disturbances: Sequence[str] = ()  # at that share


@dataclass(frozen=True)
class StressDetails:
    loss: float = math.nan
    undisturbed: Performance = field(default_factory=Performance)
    baseline: Performance | None = None
    random: Performance = field(default_factory=Performance)  # of random play
    curves: Sequence[Curve] = ()  # the weakest first
    together: Combined = field(default_factory=Combined)
    verdict: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Limits(Result):
    """The size at which each disturbance breaks a policy, the weakest point first.

    Only the `status` held says that a row is robust.
    """

    details: StressDetails = field(default_factory=StressDetails)
    _film: Callable[[], Film] = Film

    _VIEW: ClassVar[View] = view
    _COLUMNS: ClassVar[Mapping[str, type]] = {
        **dict.fromkeys(("kind", "target"), str),
        **dict.fromkeys(("breaks_at", "ci_low", "ci_high"), float),
        "unit": str,
        "tried_to": float,
        "episodes": int,
        **dict.fromkeys(("disturbance", "status", "direction", "part_of"), str),
        "distortion": float,
        "checked": bool,
        "check_episodes": int,
        **dict.fromkeys(("check_return", "check_failed", "plain_failed"), float),
        "episode_seed": object,
        **BASELINE_COLUMNS,
    }
    _NEEDED: ClassVar[tuple[str, ...]] = (
        *(n for n in _COLUMNS if n not in (*BASELINE_COLUMNS, "plain_failed")),
        "details",
    )
    _ATTACHED: ClassVar[Mapping[str, Any]] = {"details": StressDetails}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_film": Film}

    @classmethod
    def _checked(cls, table: pd.DataFrame) -> pd.DataFrame:
        refuse_other_rows(table, "status", STATUSES)
        return table

    @property
    def verdict(self) -> str | None:
        """`worse` if it is clearly more brittle than the baseline, `no worse` or `undecided`."""
        return self.details.verdict

    @property
    def together(self) -> float:
        """The share of their limits at which the disturbances break it together, or NaN."""
        return self.details.together.share

    def __repr__(self) -> str:
        broken = self._table[self._table["status"] == BREAKS]
        weakest = "".join(f", the weakest {own.disturbance}" for own in self.details.curves[:1])
        return f"Limits({len(broken):,} found{weakest})"
