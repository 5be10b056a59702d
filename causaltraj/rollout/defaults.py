"""The default action, which replaces the policy's on a mutated step."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Self

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.specs import name_of
from causaltraj.logs.settings import POLICY_PREFIX, names_a_policy
from causaltraj.logs.streams import DEFAULT_DRAW
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.actors import Actor, Network, actor_for
from causaltraj.policies.load import load_policy
from causaltraj.policies.sb3_policy import is_sb3_model

MAX_ACTIONS_TO_TRY = 8


@dataclass(frozen=True)
class DefaultAction:
    space: ActionSpace
    rule: Any  # "random", "repeat", "policy:NAME", or a fixed action as plain data
    masked: bool
    policy: Any = None  # loaded, if the rule names one

    @classmethod
    def parse(cls, space: ActionSpace, rule: Any, masked: bool, names: Sequence[str]) -> Self:
        if masked and not space.takes_mask:
            raise InputError(
                f"An action mask needs Discrete or MultiDiscrete actions, not {space}."
            )
        if (source := default_policy_source(rule)) is not None:
            policy = load_policy(source)
            name = policy.name if isinstance(source, Network) else name_of(source)
            return cls(space, POLICY_PREFIX + name, masked, policy)
        if isinstance(rule, str):
            if rule in ("random", "repeat"):
                return cls(space, rule, masked)
            try:
                rule = space.low[0] + names.index(rule) if rule in names else json.loads(rule)
            except ValueError:
                raise InputError(
                    f"Unknown default action {rule!r}. Write random, repeat, policy:POLICY, or an "
                    f"action of {space}"
                    f"{' such as ' + names[0] if names else ' as a number or a JSON list'}."
                ) from None
        return cls(space, np.asarray(space.coerce(rule, "The default action")).tolist(), masked)

    def actor(self, stochastic: bool) -> Actor | None:
        """A default that is a network samples if the studied policy does."""
        if self.policy is None:
            return None
        samples = isinstance(self.policy, Network) and (stochastic or self.policy.stochastic)
        return actor_for(self.policy, self.space, samples)

    def draw(self, draws: Sequence[float], last: Any, info: Mapping[str, Any]) -> Any:
        """Where there is no last action to repeat, or the mask forbids it, one is drawn."""
        if (action := self._set_action(last, info)) is not None:
            return action
        if self.space.is_discrete:
            legal = self.legal(info)
            return legal[int(draws[DEFAULT_DRAW] * len(legal))]
        if self.masked:
            choices = zip(self._legal_parts(info), draws[DEFAULT_DRAW:], strict=True)
            return np.array(
                [part[int(draw * len(part))] for part, draw in choices], self.space.dtype
            )
        return self.space.uniform(draws[DEFAULT_DRAW:])

    def options(
        self,
        draws: Sequence[float],
        last: Any,
        info: Mapping[str, Any],
        most: int = MAX_ACTIONS_TO_TRY,
    ) -> list[Any]:
        """Equally likely default actions: all where they are few, else one draw.

        None stands for the action of a policy, which only the episode itself can ask.
        """
        if self.policy is not None:
            return [None]
        if self._set_action(last, info) is None and not self.is_drawn_once(last, info, most):
            return list(self.legal(info))
        return [self.draw(draws, last, info)]

    def is_drawn_once(self, last: Any, info: Mapping[str, Any], most: int) -> bool:
        """Is the action random, with too many to try them all?"""
        is_few = self.space.is_discrete and len(self.legal(info)) <= most
        return self._set_action(last, info) is None and not is_few

    @property
    def n_forks(self) -> int:
        """About how many forks a forked step takes. The policy's own action needs none."""
        n_actions = self.space.high[0] - self.space.low[0] + 1
        tries_all = self.space.is_discrete and self.rule == "random"
        return n_actions - 1 if tries_all and n_actions <= MAX_ACTIONS_TO_TRY else 1

    def _set_action(self, last: Any, info: Mapping[str, Any]) -> Any:
        if self.rule == "random":
            return None
        action = last if self.rule == "repeat" else self.space.coerce(self.rule)
        if action is None or not self.masked:
            return action
        parts = zip(np.ravel(action), self._legal_parts(info), strict=True)
        return action if all(value in legal for value, legal in parts) else None

    def legal(self, info: Mapping[str, Any]) -> Sequence[int]:
        """Of a Discrete space."""
        if not self.masked:
            return range(self.space.low[0], self.space.high[0] + 1)
        return self._legal_parts(info)[0]

    def _legal_parts(self, info: Mapping[str, Any]) -> list[list[int]]:
        """For each number of the action. The mask holds their flags one after another."""
        ranges = [
            range(low, high + 1) for low, high in zip(self.space.low, self.space.high, strict=True)
        ]
        mask = info.get("action_mask")
        size = sum(map(len, ranges))
        parts = []
        if (
            mask is not None
            and len(flags := np.hstack(mask) if isinstance(mask, tuple) else mask) == size
        ):
            remaining = iter(flags)
            parts = [[value for value in values if next(remaining)] for values in ranges]
        if not parts or not all(parts):
            raise InputError(
                f"info['action_mask'], that key of the observation, or the environment's "
                f"action_masks() must flag the legal ones of {size} actions at every step, but the "
                f"mask is {mask}. Provide it, or "
                "leave out the action mask option."
            )
        return parts


def default_policy_source(rule: Any) -> Any:
    """What `load_policy` should load, if the default action is a policy."""
    if names_a_policy(rule):
        return rule.removeprefix(POLICY_PREFIX)
    is_policy = callable(rule) or hasattr(rule, "act_batch") or is_sb3_model(rule)
    return rule if is_policy or isinstance(rule, PathLike) else None
