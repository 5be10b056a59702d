"""The default action, which replaces the policy's on a mutated step."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.logs.streams import DEFAULT_DRAW
from causaltraj.policies.actions import ActionSpace

MOST_ACTIONS_TO_TRY = 8


@dataclass(frozen=True)
class DefaultAction:
    space: ActionSpace
    rule: Any  # "random", "repeat", or a fixed action as plain data
    masked: bool

    @classmethod
    def parse(cls, space: ActionSpace, rule: Any, masked: bool, names: Sequence[str]) -> Self:
        if masked and not space.is_discrete:
            raise InputError(f"An action mask needs a Discrete action space, not {space}.")
        if isinstance(rule, str):
            if rule in ("random", "repeat"):
                return cls(space, rule, masked)
            try:
                rule = space.low[0] + names.index(rule) if rule in names else json.loads(rule)
            except ValueError:
                raise InputError(
                    f"Unknown default action {rule!r}. Write random, repeat, or an action of "
                    f"{space}{' such as ' + names[0] if names else ' as a number or a JSON list'}."
                ) from None
        return cls(space, np.asarray(space.coerce(rule, "The default action")).tolist(), masked)

    def draw(self, draws: Sequence[float], last: Any, info: Mapping[str, Any]) -> Any:
        """`repeat` has no last action at an episode's start, and draws a random one there."""
        if not self._is_random(last):
            return last if self.rule == "repeat" else self.space.coerce(self.rule)
        if self.space.is_discrete:
            legal = self._legal(info)
            return legal[int(draws[DEFAULT_DRAW] * len(legal))]
        return self.space.uniform(draws[DEFAULT_DRAW:])

    def options(self, draws: Sequence[float], last: Any, info: Mapping[str, Any]) -> list[Any]:
        """Equally likely default actions: all of them where they are few, else one draw."""
        few = self.space.is_discrete and self._is_random(last)
        if few and len(self._legal(info)) <= MOST_ACTIONS_TO_TRY:
            return list(self._legal(info))
        return [self.draw(draws, last, info)]

    @property
    def n_forks(self) -> int:
        """About how many forks a forked step takes. The policy's own action needs none."""
        n_actions = self.space.high[0] - self.space.low[0] + 1
        tries_all = self.space.is_discrete and self.rule == "random"
        return n_actions - 1 if tries_all and n_actions <= MOST_ACTIONS_TO_TRY else 1

    def _is_random(self, last: Any) -> bool:
        return bool(self.rule == "random" or (self.rule == "repeat" and last is None))

    def _legal(self, info: Mapping[str, Any]) -> Sequence[int]:
        actions = range(self.space.low[0], self.space.high[0] + 1)
        if not self.masked:
            return actions
        mask = info.get("action_mask")
        if mask is None or len(mask) != len(actions) or not any(mask):
            raise InputError(
                f"info['action_mask'] must flag the legal ones of {len(actions)} actions at every "
                f"step, but it is {mask}. Provide it, or leave out the action mask option."
            )
        return [action for action, is_legal in zip(actions, mask, strict=True) if is_legal]
