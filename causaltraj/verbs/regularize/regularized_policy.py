"""A policy regularized toward the default action."""

import math
from typing import Any

from causaltraj.core.checks import check_share
from causaltraj.core.errors import InputError
from causaltraj.core.types import AnyPath
from causaltraj.deploy.mixed_policy import MixedPolicy
from causaltraj.policies.protocols import AbstractionLike
from causaltraj.states.gate_models import GateController
from causaltraj.verbs.regularize.gate import SAFE, TARGET, Gate, setting_for
from causaltraj.verbs.regularize.view import GATE

# Near its top the curve is flat, so a little luck there picks a far lower setting.
CAUTIOUS_FROM = 0.8


class RegularizedPolicy(MixedPolicy):
    """Follows a policy with a probability that rises with the gate's score.

    Call `reset()` between episodes. After a call, `followed` says whether the policy chose.
    It saves no computation: the policy runs at every step, since the gate reads its action.

    Args:
        policy: The policy that the gate was learned for, as `load_policy` takes it.
        gate: A `Gate`, or its file.
        recovered: The share of the policy's lead over the default action to keep, by default 0.9.
            From 0.8 up, it errs toward keeping more where the gate's curve is uncertain.
        steps_fraction: Or else the share of steps in which the policy should act.
        features: The gate's features, if those were your own code.
        abstraction: The gate's abstraction, if that was your own code.
        default_action: The gate's default action, if that was a policy.
        env: The environment, if the features or the abstraction read it, as `ram` does.
        seed: The seed of the coins, of random default actions and of the policy's sampling.
    """

    def __init__(
        self,
        policy: Any,
        gate: Gate | AnyPath,
        *,
        recovered: float | None = None,
        steps_fraction: float | None = None,
        features: Any = None,
        abstraction: AbstractionLike | None = None,
        default_action: Any = None,
        env: Any = None,
        seed: int = 0,
    ) -> None:
        if recovered is not None and steps_fraction is not None:
            raise InputError("Give either recovered or steps_fraction, not both.")
        column = "steps_fraction"
        target = steps_fraction
        if target is None:
            column = "recovered"
            target = TARGET if recovered is None else recovered
        check_share(column, target, zero=True, one=True)
        gate = Gate.load(gate)
        curve = gate._table[gate._table["method"] == GATE]
        is_cautious = column == "recovered" and target >= CAUTIOUS_FROM and SAFE in curve
        setting = setting_for(curve, SAFE if is_cautious else column, target)
        if math.isnan(setting):
            raise InputError(
                "The gate's policy was not clearly better than the default action, so there is no "
                "reward to recover. Ask for a steps_fraction instead."
            )
        self._gate = GateController(gate._model, gate._model.offset(setting))
        reader = gate._reader(
            features or gate._code.get("features"), abstraction or gate._code.get("abstraction")
        )
        default = gate._code.get("default_action") if default_action is None else default_action
        self._set_up(policy, gate.provenance, reader, env, seed, default)
        self._aim = f"{column}={target:g}"

    def _controller(self) -> GateController:
        return self._gate

    def __repr__(self) -> str:
        return f"RegularizedPolicy({self._aim}, otherwise {self._default.rule!r})"
