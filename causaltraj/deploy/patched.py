"""A policy behind patches."""

from dataclasses import replace
from typing import Any

from causaltraj.core.errors import InputError
from causaltraj.core.provenance import Provenance
from causaltraj.deploy.mixed_policy import MixedPolicy
from causaltraj.edits.patches import Patches
from causaltraj.rollout.choosing import Turn
from causaltraj.states.gate_models import FeatureReader, KeyReader


class Patched(MixedPolicy):
    def __init__(
        self,
        policy: Any,
        patches: Patches,
        origin: Provenance,
        reader: FeatureReader | KeyReader,
        reference: Any = None,
        env: Any = None,
        seed: int = 0,
    ) -> None:
        self._patches = patches
        if not patches.need_reference:
            origin = replace(origin, default_action="random")
            reference = None
        self._set_up(policy, origin, reader, env, seed, reference)

    @property
    def has_memory(self) -> bool:
        return super().has_memory or self._patches.have_memory

    def _controller(self) -> Patches:
        return self._patches

    def _check(self, turn: Turn) -> None:
        has_rules = isinstance(self._abstraction, FeatureReader)
        if self._default.masked and has_rules and not self._followed.all() and turn.masks is None:
            raise InputError(
                "These patches respect the action mask. Call policy(observation, info=info)."
            )
