"""A policy with its confirmed faults mended."""

from dataclasses import replace
from typing import Any

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.types import AnyPath
from causaltraj.evaluation.debugging.faults import Faults
from causaltraj.evaluation.mixed_policy import MixedPolicy, recorded_reader
from causaltraj.logs.designs import FOLLOW, Override
from causaltraj.logs.settings import POLICY_PREFIX
from causaltraj.policies.protocols import AbstractionLike
from causaltraj.states.patches import Patches


class PatchedPolicy(MixedPolicy):
    """Takes the better action at each confirmed fault, and follows the policy elsewhere.

    After a call, `followed` says whether the policy chose. With an action mask, pass `info=` too.

    Args:
        policy: The policy that was debugged, as `load_policy` takes it.
        faults: `Faults`, or their file. A row whose `confirmed` you clear there is left out.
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
        reference: Any = None,
        features: Any = None,
        abstraction: AbstractionLike | None = None,
        env: Any = None,
        seed: int = 0,
    ) -> None:
        faults = Faults.load(faults)
        code, origin, numbers = faults._code, faults.provenance, set(faults._confirmed["patch"])
        fixes = [tuple(fix) for n, fix in enumerate(faults._search.fixes, 1) if n in numbers]
        first_action = (origin.action_space or {})["low"][0] if origin.action_mask else None
        self._patches = Patches.of(fixes, first_action)
        if all(patch.better_action is not None for patch in self._patches.patches):
            origin, reference = replace(origin, default_action="random"), None
        elif reference is None and (reference := code.get("reference")) is None:
            raise InputError("A patch takes the reference policy's action. Pass it as reference=.")
        reader = recorded_reader(
            origin,
            faults._search.source,
            features or code.get("features"),
            abstraction or code.get("abstraction"),
        )
        default = POLICY_PREFIX + reference if isinstance(reference, str) else reference
        self._set_up(policy, origin, reader, env, seed, default)

    def _follows(self, state: Any, rng: np.random.Generator) -> bool | Override:
        if (patch := self._patches.patch_at(state)) is None:
            return True
        if patch.bounds is not None and self._default.masked and state.mask is None:
            raise InputError(
                "These patches respect the action mask. Call policy(observation, info=info)."
            )
        return False if patch.better_action is None else Override(FOLLOW, patch.better_action)

    def __repr__(self) -> str:
        return f"PatchedPolicy({len(self._patches.patches):,} patches)"
