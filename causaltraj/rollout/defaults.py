"""The default action, which replaces the policy's on a mutated step."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Self

import numpy as np

from causaltraj.core.batches import where_rows
from causaltraj.core.errors import InputError
from causaltraj.core.specs import name_of
from causaltraj.core.types import Array
from causaltraj.edits.edits import are_legal
from causaltraj.logs.settings import POLICY_PREFIX, names_a_policy
from causaltraj.logs.streams import DEFAULT_DRAW
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.actors import Actor, Network
from causaltraj.policies.asking import Asker
from causaltraj.policies.load import load_policy
from causaltraj.policies.masks import stacked_masks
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

    def asker(self, stochastic: bool, source: str = "The default policy's action") -> Asker | None:
        """A default that is a network samples if the studied policy does."""
        if self.policy is None:
            return None
        samples = isinstance(self.policy, Network) and (stochastic or self.policy.stochastic)
        return Asker(self.policy, self.space, samples, source=source)

    def actor(self, stochastic: bool) -> Actor | None:
        asker = self.asker(stochastic)
        return None if asker is None else asker.actor

    def draw(self, draws: Array, last: tuple[Array, Array] | None, masks: Any) -> Array:
        """For as many lanes as `draws` has rows. `last` is their last actions, and who has one.

        Where there is no last action to repeat, or the mask forbids it, one is drawn.
        """
        draws = draws[:, DEFAULT_DRAW:]
        if self.masked:
            parts = zip(self._legal_parts(masks), draws.T, strict=True)
            places = [_drawn_place(legal, draw) for legal, draw in parts]
            drawn = self.space.shaped(np.column_stack(places) + self.space.low)
        else:
            drawn = self.space.uniform(draws)
        if self.rule == "random":
            return drawn
        actions, is_set = self._set_actions(len(draws), last, masks)
        return where_rows(is_set, actions, drawn)

    def options(
        self, draws: Array, last: Any, mask: Any, most: int = MAX_ACTIONS_TO_TRY
    ) -> list[Any]:
        """For one step, equally likely default actions: all where they are few, else one draw.

        None stands for the action of a policy, which only the episode itself can ask.
        """
        if self.policy is not None:
            return [None]
        if self._is_random(last, mask) and not self.is_drawn_once(last, mask, most):
            return list(self.legal(mask))
        return self.space.rows(self.draw(draws[None], _one_last(last), stacked_masks([mask])))

    def is_drawn_once(self, last: Any, mask: Any, most: int) -> bool:
        """Is the action random, with too many to try them all?"""
        is_few = self.space.is_discrete and len(self.legal(mask)) <= most
        return self._is_random(last, mask) and not is_few

    @property
    def n_forks(self) -> int:
        """About how many forks a forked step takes. The policy's own action needs none."""
        n_actions = self.space.high[0] - self.space.low[0] + 1
        tries_all = self.space.is_discrete and self.rule == "random"
        return n_actions - 1 if tries_all and n_actions <= MAX_ACTIONS_TO_TRY else 1

    def _is_random(self, last: Any, mask: Any) -> bool:
        if self.rule == "random" or self.policy is not None:
            return self.rule == "random"
        return not self._set_actions(1, _one_last(last), stacked_masks([mask]))[1][0]

    def _set_actions(self, count: int, last: Any, masks: Any) -> tuple[Array, Array]:
        """The fixed or repeated actions, and where they can be taken."""
        if self.rule == "repeat":
            actions, is_set = last or (self.space.lowest(count), np.zeros(count, bool))
        else:
            actions = self.space.shaped(np.tile(np.ravel(self.rule), (count, 1)))
            is_set = np.ones(count, bool)
        if self.masked:
            self._legal_parts(masks)
            is_set = is_set & are_legal(actions, self.space, masks).all(axis=1)
        return actions, is_set

    def legal(self, mask: Any) -> Sequence[int]:
        """Of a Discrete space."""
        low = self.space.low[0]
        if not self.masked:
            return range(low, self.space.high[0] + 1)
        return list((low + np.flatnonzero(self._legal_parts(stacked_masks([mask]))[0])).tolist())

    def _legal_parts(self, masks: Any) -> list[Array]:
        """[lanes, values] for each number of the action."""
        ends = np.cumsum(np.subtract(self.space.high, self.space.low) + 1)
        if masks is not None and masks.shape[1] == ends[-1]:
            parts = np.split(masks, ends[:-1], axis=1)
            has_some = np.all([part.any(axis=1) for part in parts], axis=0)
            if has_some.all():
                return parts
            masks = masks[~has_some]
        raise InputError(
            f"info['action_mask'], that key of the observation, or the environment's "
            f"action_masks() must flag the legal ones of {ends[-1]} actions at every step, but the "
            f"mask is {None if masks is None else masks[0] * 1}. Provide it, or "
            "leave out the action mask option."
        )


def _drawn_place(legal: Array, draws: Array) -> Array:
    counts = legal.cumsum(axis=1)
    return (counts > (draws * counts[:, -1]).astype(int)[:, None]).argmax(axis=1)


def _one_last(action: Any) -> tuple[Array, Array] | None:
    return None if action is None else (np.array([action]), np.ones(1, bool))


def default_policy_source(rule: Any) -> Any:
    """What `load_policy` should load, if the default action is a policy."""
    if names_a_policy(rule):
        return rule.removeprefix(POLICY_PREFIX)
    is_policy = callable(rule) or hasattr(rule, "act_batch") or is_sb3_model(rule)
    return rule if is_policy or isinstance(rule, PathLike) else None
