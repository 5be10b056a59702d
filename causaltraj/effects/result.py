"""The result of `estimate`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import pandas as pd

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.effects import view
from causaltraj.effects.fit import Diagnostic
from causaltraj.effects.inference.testing import is_clear
from causaltraj.logs.log import Log
from causaltraj.pages.results import Result, View
from causaltraj.stats.multiplicity import DISCOVERY_LEVEL
from causaltraj.stats.randomization import Coins

ACTION_COLUMNS = {"action": object, "action_name": str}  # only in effects by action


@dataclass(frozen=True, eq=False, repr=False)
class Effects(Result):
    """Each state's causal effect on the return, largest first.

    A result that was loaded from a file has the table and the provenance alone.
    """

    _log: Log | None = None
    _details: Mapping[str, Any] = field(default_factory=dict)
    _coins: Coins | None = None
    _estimate: Callable[..., "Effects"] | None = None  # the verb, to run on a large log's sample

    _VIEW: ClassVar[View] = view
    _COLUMNS: ClassVar[Mapping[str, type]] = {
        "state": str,
        **dict.fromkeys(("effect", "std_error", "ci_low", "ci_high", "p_value", "q_value"), float),
        **dict.fromkeys(("n_policy", "n_default"), int),
        **dict.fromkeys(("status", "estimator", "estimand"), str),
        **dict.fromkeys(("discount", "level"), float),
        **dict.fromkeys(("mean_policy", "mean_default"), float),
        "clear": bool,
        **ACTION_COLUMNS,
    }
    _NEEDED: ClassVar[tuple[str, ...]] = tuple(_COLUMNS)[:-5]  # Format 1 lacks the last.

    @property
    def _is_by_action(self) -> bool:
        return "action" in self._table

    @cached_property
    def _of_sample(self) -> "Effects":
        """DoWhy's model and the refits need rows, so of a large log they get a sample."""
        if self._log is None or self._estimate is None or not self._log.is_large:
            return self
        return self._estimate(self._log.sample, **self.provenance.options, progress=False)

    @property
    def model(self) -> Any:
        """DoWhy's `CausalModel`, or None for `paired` and `markov`, which need no adjustment."""
        return self._of_sample._details.get("model")

    @property
    def estimand(self) -> Any:
        """DoWhy's `IdentifiedEstimand` of that model."""
        return self._of_sample._details.get("estimand")

    @property
    def importances(self) -> pd.Series | None:
        """`forest` only: each feature's share in driving the effect."""
        return self._details.get("importances")

    @property
    def calibration(self) -> pd.DataFrame | None:
        """`forest` only: predicted beside observed effects, on held-out episodes."""
        return self._details.get("calibration")

    def predict(self, observations: Sequence[Any]) -> Array:
        """`forest` only: the effects at `observations`, which the log need not have seen.

        If the log keeps features per step, give those features of each observation.
        """
        if "predict" not in self._details:
            raise InputError("Only a result of estimate(log, estimator='forest') can predict.")
        return self._details["predict"](observations)

    def of_log(self, log: Log, estimate: Callable[..., "Effects"]) -> Self:
        """For the package's own use: effects from a file need their log for the diagnostics."""
        return replace(self, _log=log, _estimate=estimate) if self._log is None else self

    @cached_property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        """Checks with `name`, `passed` and `verdict`. They run on first use."""
        if self._log is None:
            return ()
        from causaltraj.effects.diagnostics.diagnose import coin_check, diagnose, summed_checks

        if self._is_by_action:
            return (coin_check(self._log),)
        if not self._log.is_large:
            decisions = self._details.get("decisions")
            return diagnose(self._log, self._table, self.provenance.options, self._coins, decisions)
        on_sample = f"On the first {self._log.sample.n_episodes:,} episodes: "
        checks = self._of_sample.diagnostics
        whole = {check.name: check for check in summed_checks(self._log, self._table)}
        return tuple(
            whole.get(own.name, own._replace(verdict=on_sample + own.verdict)) for own in checks
        )

    def __repr__(self) -> str:
        table = self._table
        first = self._table.iloc[0]
        what = "pairs of a state and an action" if self._is_by_action else "states"
        return (
            f"Effects({first['estimator']}, {first['estimand']}: "
            f"{(table['status'] == 'ok').sum():,} of {len(table):,} {what} estimated, "
            f"{(table['q_value'] < DISCOVERY_LEVEL).sum():,} with q < {DISCOVERY_LEVEL}, "
            f"{is_clear(table).sum():,} clear)"
        )
