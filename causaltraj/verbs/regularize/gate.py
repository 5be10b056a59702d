"""The result of `regularize`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from causaltraj.core.errors import InputError
from causaltraj.core.moments import Observations
from causaltraj.core.types import Array
from causaltraj.pages.results import Result, View, refuse_other_rows
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.actors import Context
from causaltraj.policies.asking import Asker
from causaltraj.policies.load import load_policy
from causaltraj.policies.protocols import AbstractionLike
from causaltraj.rollout.choosing import Chooser, TurnInContexts
from causaltraj.rollout.defaults import DefaultAction
from causaltraj.states.gate_models import (
    FeatureReader,
    GateModel,
    KeyReader,
    NetworkGate,
    TableGate,
    gate_from_data,
)
from causaltraj.stats.performance import BOUNDS_AND_FAILURES, Performance
from causaltraj.verbs.regularize import view
from causaltraj.verbs.regularize.view import GATE, RANDOM, SPREAD

TARGET = 0.9
SAFE = "safe_recovered"  # less its standard error


@dataclass(frozen=True)
class Chosen:
    """The policy, and the one that is regularized to keep 90%, on episodes that chose nothing."""

    before: Performance = field(default_factory=Performance)
    after: Performance = field(default_factory=Performance)
    steps_fraction: float = math.nan
    steps_before: float = math.nan  # the policy's own, in an episode
    steps_after: float = math.nan


@dataclass(frozen=True, eq=False, repr=False)
class Gate(Result):
    """How much each moment needs the policy, with its curve of reward against policy steps.

    The table has the methods `gate`, `random` (the same chance at every step) and, where the policy
    shows logits or Q-values, `spread` (the policy acts where those differ most).
    """

    _model: GateModel = field(default_factory=lambda: TableGate({}, 0.0))
    chosen: Chosen = field(default_factory=Chosen)
    # For `score`, in the process that learned the gate.
    _code: Mapping[str, Any] = field(default_factory=dict)

    _VIEW: ClassVar[View] = view
    _COLUMNS: ClassVar[Mapping[str, type]] = {
        "method": str,
        **dict.fromkeys(("steps_fraction", "policy_steps", "mean_return", "recovered"), float),
        **dict.fromkeys(("ci_low", "ci_high", "setting"), float),
    }
    _NEEDED: ClassVar[tuple[str, ...]] = (*_COLUMNS, "model")
    # Files of format 2 lack these.
    _COLUMNS = {
        **_COLUMNS,
        "episodes": int,
        SAFE: float,
        **dict.fromkeys(BOUNDS_AND_FAILURES, float),
    }
    _ATTACHED: ClassVar[Mapping[str, Any]] = {"model": gate_from_data, "chosen": Chosen}
    _NEEDS_ACTIONS: ClassVar[bool] = True

    @classmethod
    def _checked(cls, table: pd.DataFrame) -> pd.DataFrame:
        refuse_other_rows(table, "method", (GATE, RANDOM, SPREAD))
        if table[["steps_fraction", "setting"]].isna().any(axis=None):
            raise InputError("A point of the gate's curve has no steps_fraction or setting.")
        if "episodes" in table and (table["episodes"] < 1).any():
            raise InputError(
                "A point of the gate's curve has fewer than 1 in the column 'episodes'."
            )
        if not {0, 1} <= set(table["setting"][table["method"] == GATE]):
            raise InputError(
                "The gate's curve lacks an end: a row of the method gate with the setting 0 or 1. "
                "Use the file as it was saved."
            )
        return table

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_code": {}}

    def _reader(self, features: Any, abstraction: Any) -> FeatureReader | KeyReader:
        from causaltraj.deploy.mixed_policy import recorded_reader

        source = self._model.source if isinstance(self._model, NetworkGate) else None
        return recorded_reader(self.provenance, source, features, abstraction)

    def score(
        self,
        observations: Sequence[Any],
        *,
        policy: Any = None,
        features: Any = None,
        abstraction: AbstractionLike | None = None,
    ) -> Array:
        """Per observation, the log odds of following the policy, up to a constant.

        A gate over features reads the policy's action too. So one that was loaded from a file needs
        `policy`, and `features` or `abstraction` if those were your own code.
        """
        named = {"policy": policy, "features": features, "abstraction": abstraction}
        code = {**self._code, **{name: value for name, value in named.items() if value is not None}}
        reader = self._reader(code.get("features"), code.get("abstraction"))
        space = ActionSpace(**(self.provenance.action_space or {}))
        asker = None
        if not isinstance(reader, KeyReader):
            if code.get("policy") is None:
                raise InputError("This gate reads the policy's action too. Pass policy=.")
            asker = Asker(load_policy(code["policy"]), space, False, wants_scores=True)
        chooser = Chooser(DefaultAction(space, "random", False), reader.reader(), asker)
        scores = []
        for observation in observations:  # Each is the first of an episode.
            if asker is not None:
                asker.actor.reset()
            context = Context(partial(np.random.default_rng, 0))
            turn = TurnInContexts(chooser, Observations.of([observation]), (), [context], "")
            scores.append(self._model.score(turn.states)[0])
        return np.array(scores)

    def summary(self) -> pd.DataFrame:
        """Per method, the share of steps and the policy steps an episode for 90% of the lead.

        They are read off the curve after making it monotone, and are NaN if it has no such point.
        """
        rows = []
        for method, curve in self._table.groupby("method", sort=False):
            setting = setting_for(curve, "recovered", TARGET)
            columns = ("steps_fraction", "policy_steps")
            curve = curve.sort_values("setting")
            steps, count = (np.interp(setting, curve["setting"], curve[name]) for name in columns)
            rows.append({"method": method, "steps_for_90": steps, "policy_steps_for_90": count})
        return pd.DataFrame(rows)

    def __repr__(self) -> str:
        share = self.summary().set_index("method")["steps_for_90"].get(GATE, math.nan)
        if math.isnan(share):
            return "Gate(no reward to recover)"
        return f"Gate(90% of the lead over the default with the policy in {share:.0%} of the steps)"


def setting_for(curve: pd.DataFrame, column: str, target: float) -> float:
    """The least setting at which the column, made monotone, reaches the target."""
    from scipy import optimize

    curve = curve.sort_values("setting")
    if curve[column].isna().any():
        return math.nan
    settings = curve["setting"].to_numpy()
    values = curve[column].to_numpy()
    if target <= values[0] or target >= 1:
        return float(target >= 1)
    # The ends are 0 and 1 by definition, and so are not averaged with their noisy neighbours.
    weights = curve["episodes"].to_numpy(float)[1:-1] if "episodes" in curve else None
    inner = optimize.isotonic_regression(values[1:-1], weights=weights).x
    values = np.r_[values[0], inner, values[-1]]
    above = int(np.argmax(values >= target))
    return float(np.interp(target, values[above - 1 : above + 1], settings[above - 1 : above + 1]))
