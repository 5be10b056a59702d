"""Patches: where the policy's action is replaced, and by what."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from causaltraj.logs.designs import FOLLOW, MUTATE, Coin, Override
from causaltraj.models.rules import Rule
from causaltraj.states.gate_models import Reading


class Patch(NamedTuple):
    state: str  # a key, or the rule in words
    policy_action: int | None  # None where actions are not discrete
    better_action: int | None  # None is the reference policy's
    rule: Rule | None = None


# Patches that are tested as one. There are several only where none helps without the others.
Fix = tuple[Patch, ...]


@dataclass(frozen=True, eq=False)
class Patches:
    """A later patch overrides an earlier one."""

    patches: Sequence[Patch]
    first_action: int | None = None  # given if the action mask must be respected

    @classmethod
    def of(cls, fixes: Iterable[Fix], first_action: int | None = None) -> Self:
        return cls([patch for fix in fixes for patch in fix], first_action)

    @cached_property
    def _by_state(self) -> Mapping[str, list[int]]:
        found: dict[str, list[int]] = {}
        for index, patch in enumerate(self.patches):
            found.setdefault(patch.state, []).append(index)
        return found

    def matching(self, reading: Reading) -> list[int]:
        """The positions of the patches that apply at this step."""
        is_key = isinstance(reading.inputs, str)
        near = self._by_state.get(reading.inputs, ()) if is_key else range(len(self.patches))
        return [index for index in near if self._applies(self.patches[index], reading)]

    def _applies(self, patch: Patch, reading: Reading) -> bool:
        if patch.policy_action is not None and patch.policy_action != reading.action:
            return False
        if patch.rule is not None and not patch.rule.holds(reading.inputs.item):
            return False
        return patch.better_action is None or self.is_legal(patch.better_action, reading)

    def is_legal(self, action: int, reading: Reading) -> bool:
        if self.first_action is None or reading.mask is None:
            return True
        return bool(reading.mask[action - self.first_action])

    def patch_at(self, reading: Reading) -> Patch | None:
        found = self.matching(reading)
        return self.patches[found[-1]] if found else None

    def decide(self, reading: Reading) -> Coin | Override:
        if (patch := self.patch_at(reading)) is None:
            return FOLLOW
        return MUTATE if patch.better_action is None else Override(FOLLOW, patch.better_action)
