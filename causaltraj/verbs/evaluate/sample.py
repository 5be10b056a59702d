"""One policy's episodes, and the rows of the table that describe them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from causaltraj.core.types import Array
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.stats.intervals import rate_interval

POLICY, BASELINE, DIFFERENCE = "policy", "baseline", "difference"
MEASURES = RETURN, FAILED = "return", "failed"
EXAMPLE_SEEDS = 3


@dataclass(frozen=True, eq=False)
class Sample:
    outcomes: Outcomes
    seeds: Sequence[int]  # of the resets; none unless they repeat the episodes

    @property
    def failure_endings(self) -> list[str]:
        """The commonest first."""
        failures = self.outcomes.labels[self.outcomes.failed == 1]
        return [label for label, _ in Counter(failures).most_common()]

    def seeds_where(self, chosen: Array) -> list[int]:
        return [seed for seed, is_chosen in zip(self.seeds, chosen, strict=False) if is_chosen]

    def example_seeds(self, endings: Mapping[str, Array]) -> dict[str, list[int]]:
        return {name: self.seeds_where(own)[:EXAMPLE_SEEDS] for name, own in endings.items()}


def ending_labels(*sides: Outcomes) -> list[str]:
    """The commonest first."""
    counts = (Counter(side.labels).most_common() for side in sides)
    return list(dict.fromkeys(label for own in counts for label, _ in own))


def ending_measure(label: str) -> str:
    """An ending's name in the table, where two names are taken."""
    return f"{label} (ending)" if label in MEASURES else label


def by_ending(outcomes: Outcomes, labels: Sequence[str]) -> dict[str, Array]:
    """By its name in the table, which episodes had the ending."""
    return {ending_measure(label): outcomes.labels == label for label in labels}


def side_rows(
    side: str, outcomes: Outcomes, endings: Mapping[str, Array], level: float
) -> list[dict[str, Any]]:
    n = len(outcomes)
    own = outcomes.performance(level)
    spread = float(outcomes.returns.std(ddof=1)) if n > 1 else np.nan
    return [
        row(side, RETURN, own.mean_return, (own.return_low, own.return_high), n, spread),
        row(side, FAILED, own.failed, (own.failed_low, own.failed_high), n),
        *(
            row(side, name, had.mean(), rate_interval(int(had.sum()), n, level), n)
            for name, had in endings.items()
        ),
    ]


def row(
    side: str, measure: str, value: float, bounds: tuple[float, float], n: int, std: float = np.nan
) -> dict[str, Any]:
    low, high = (bound if np.isfinite(bound) else np.nan for bound in bounds)
    return {
        "policy": side,
        "measure": measure,
        "value": value,
        "ci_low": low,
        "ci_high": high,
        "episodes": n,
        "std": std,
    }
