"""A policy with its confirmed faults mended."""

from dataclasses import replace
from typing import Any

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.types import AnyPath
from causaltraj.deploy.mixed_policy import MixedPolicy, recorded_reader
from causaltraj.logs.designs import Coin, Override
from causaltraj.logs.settings import POLICY_PREFIX
from causaltraj.policies.protocols import AbstractionLike
from causaltraj.verbs.debug.faults import Faults


class PatchedPolicy(MixedPolicy):
    """A policy with the edits that `debug` confirmed.

    After a call, `followed` says whether the policy chose. With an action mask, pass `info=` too.

    Args:
        policy: The policy that was debugged, as `load_policy` takes it.
        faults: `Faults`, or their file. The patches are the rows that are `confirmed`, with
            their actions and amounts as the table has them, so your changes there take effect.
        trade_offs: Also apply the edits that raise the return but make failures more common.
        reference: The reference policy, if a patch takes its action.
        features: The features, if those were your own code.
        abstraction: The abstraction, if that was your own code.
        env: The environment, if the features or the abstraction read it.
        seed: The seed of the policies' sampling.
    """

    def __init__(
        self,
        policy: Any,
        faults: Faults | AnyPath,
        *,
        trade_offs: bool = False,
        reference: Any = None,
        features: Any = None,
        abstraction: AbstractionLike | None = None,
        env: Any = None,
        seed: int = 0,
    ) -> None:
        faults = Faults.load(faults)
        code = faults._code
        origin = faults.provenance
        self._patches = faults.patches(trade_offs)
        if not any(patch.needs_reference for patch in self._patches.patches):
            origin = replace(origin, default_action="random")
            reference = None
        elif reference is None and (reference := code.get("reference")) is None:
            raise InputError("A patch takes the reference policy's action. Pass it as reference=.")
        reader = recorded_reader(
            origin,
            faults.search.source,
            features or code.get("features"),
            abstraction or code.get("abstraction"),
        )
        default = POLICY_PREFIX + reference if isinstance(reference, str) else reference
        self._set_up(policy, origin, reader, env, seed, default)

    def _perceive(self, observation: Any) -> Any:
        perceive = self._patches.perceive
        return observation if perceive is None else perceive(observation)

    def _decide(self, state: Any, rng: np.random.Generator) -> Coin | Override:
        lacks_mask = self._default.masked and state.mask is None
        if lacks_mask and not isinstance(state.inputs, str) and self._patches.matching(state):
            raise InputError(
                "These patches respect the action mask. Call policy(observation, info=info)."
            )
        return self._patches.decide(state)

    def __repr__(self) -> str:
        return f"PatchedPolicy({len(self._patches.patches):,} patches)"
