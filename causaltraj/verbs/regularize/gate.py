"""The result of `regularize`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.deploy.stored_gate import GATE, TARGET, StoredGate, setting_for
from causaltraj.pages.results import View
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.actors import Context, actor_for
from causaltraj.policies.load import load_policy
from causaltraj.policies.protocols import AbstractionLike
from causaltraj.states.features import POLICY_OUTPUT, PolicyOutput
from causaltraj.states.gate_models import (
    KeyReader,
)
from causaltraj.verbs.regularize import view


@dataclass(frozen=True, eq=False, repr=False)
class Gate(StoredGate):
    """How much each moment needs the policy, with its curve of reward against policy steps.

    The table has the methods `gate`, `random` (the same chance at every step) and, where the policy
    shows logits or Q-values, `spread` (the policy acts where those differ most).
    """

    _VIEW: ClassVar[View] = view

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
        if isinstance(reader, KeyReader):
            key = reader.abstraction.key_function()
            return np.array([self._model.score(key(seen, None, {})) for seen in observations])
        if code.get("policy") is None:
            raise InputError("This gate reads the policy's action too. Pass policy=.")
        space = ActionSpace(**(self.provenance.action_space or {}))
        actor = actor_for(load_policy(code["policy"]), space, False)
        read = reader.key_function()
        scores = []
        for observation in observations:
            actor.reset()
            action, shown = actor.act_with_scores(
                observation, Context(partial(np.random.default_rng, 0))
            )
            info = {POLICY_OUTPUT: PolicyOutput(space.coerce(action), shown, None)}
            scores.append(self._model.score(read(observation, None, info).inputs))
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
