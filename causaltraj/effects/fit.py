"""What every estimator takes and gives."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.types import Array
from causaltraj.stats.randomization import Coins


@dataclass(frozen=True)
class Options:
    discount: float | None = None  # None is the estimator's own choice
    level: float = 0.95
    resamples: int = 0  # 0 asks for the point estimates alone
    seed: int = 0
    covariates: tuple[str, ...] = ()
    states: tuple[str, ...] = ()
    variant: str = ""  # what follows the colon in the estimator's name
    progress: bool = False
    executor: Executor | None = None  # for the pass over a large log

    def asked(self) -> dict[str, Any]:
        """The keywords of `estimate` that `compare` takes too."""
        names = "covariates", "discount", "level", "resamples", "seed"
        return {name: getattr(self, name) for name in names}

    @property
    def return_discount(self) -> float:
        return 1.0 if self.discount is None else self.discount


class Diagnostic(NamedTuple):
    """A check and its verdict in plain words. `passed` is None where it does not apply."""

    name: str
    passed: bool | None
    verdict: str


@dataclass(frozen=True, eq=False)
class Fit:
    """Arrays have one entry per state. Numbers count only where the status is "ok"."""

    keys: Array
    effect: Array
    status: Array
    n_policy: Array
    n_default: Array
    estimand: str
    discount: float
    # The effects when episodes count this many times each: how estimators are compared.
    reweighted: Callable[[Array], Array]
    visits: Array  # expected decisions per episode
    means: Array  # [arms, states] of the outcome in the policy's arm and in the default's
    # What the estimator's randomization test redraws, if it has one.
    coins: Coins | None = None
    resamples: int | None = None  # if it used another number than was asked for
    uncertainty: Mapping[str, Array] = field(default_factory=dict)  # by column name
    notes: tuple[str, ...] = ()
    checks: tuple[Diagnostic, ...] = ()
    details: Mapping[str, Any] = field(default_factory=dict)


def arm_status(n_policy: Array, n_default: Array, outcome: Array) -> Array:
    status = np.full(len(n_policy), "ok" if np.ptp(outcome) else "constant_outcome", dtype=object)
    status[n_policy == 0] = "no_policy_draws"
    status[n_default == 0] = "no_default_draws"
    status[(n_policy == 0) & (n_default == 0)] = "never_randomized"
    return status
