"""Which actions a log's random draws could have given, and with what chance."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from causaltraj.core.errors import InputError
from causaltraj.core.text import listed
from causaltraj.core.types import Array
from causaltraj.effects.off_policy.logged import policy_ratios, propensities
from causaltraj.effects.weights import action_keys
from causaltraj.logs.designs import FORKING, SAMPLED
from causaltraj.logs.log import Log, column
from causaltraj.logs.schema import ACTION_PROBABILITY
from causaltraj.policies.actions import ActionSpace
from causaltraj.stats.randomization import uniformity_p_value

MAX_ACTIONS = 64
UNIFORM_LEVEL = 1e-4
# A random Box action stands for one that is this near, in ranges: in the part that differs from
# the policy's, and in the others.
NEAR_SHIFTED, NEAR_OTHER = 0.125, 0.25
NO_ACTIONS = (
    "The log does not say which actions were taken. Name that column: convert --column action=NAME"
)
NO_DRAWS = "A branch log has no random actions to compare. Collect one with --design step."
NOT_RANDOM = (
    "This log's default action, {}, depends on the situation, so its actions were not tried in the "
    "same moments as the policy's. Record with the default action random."
)
UNEVEN = (
    "The table's random actions are not drawn alike in all states, so they may depend on the "
    "situation. Give each action's chance in the column action_probability, with convert --actions."
)
NOT_CHOICES = (
    "The log's actions are amounts, or more than {} alternatives, so they cannot be listed. {}"
)


def refuse_other_draws(log: Log) -> None:
    """Other actions compare with the policy's only if chance alone picked them."""
    system = log.setup.system
    if log.design in FORKING:
        raise InputError(NO_DRAWS)
    if "action" not in log.steps:
        raise InputError(NO_ACTIONS)
    if system and isinstance(system.default_action, str) and system.default_action != "random":
        raise InputError(NOT_RANDOM.format(system.default_action))
    if system is None and log.design != SAMPLED and not _are_drawn_alike(log):
        raise InputError(UNEVEN)


def _are_drawn_alike(log: Log) -> bool:
    """A draw may leave out the policy's own action."""
    if not _are_listable(log):
        return True
    own = action_keys(log, "policy_action") if "policy_action" in log.steps else 0
    draws = pd.DataFrame({"state": log.rows.state, "own": own, "taken": action_keys(log)})
    tables = (
        pd.crosstab(g["state"], g["taken"]) for _, g in draws[~log.rows.followed].groupby("own")
    )
    p_values = [uniformity_p_value(table.to_numpy()) for table in tables]
    return not any(p_value * len(p_values) < UNIFORM_LEVEL for p_value in p_values)


def _are_listable(log: Log) -> bool:
    if system := log.setup.system:
        space = ActionSpace(**system.action_space)
        return space.is_discrete and space.high[0] - space.low[0] < MAX_ACTIONS
    return np.isscalar(log.steps["action"].iloc[0]) and log.steps["action"].nunique() <= MAX_ACTIONS


def listed_actions(log: Log, remedy: str) -> list[str]:
    """Their keys. Those of a table are the ones that it holds."""
    if not _are_listable(log):
        raise InputError(NOT_CHOICES.format(MAX_ACTIONS, remedy))
    if system := log.setup.system:
        return list(
            map(str, range(system.action_space["low"][0], system.action_space["high"][0] + 1))
        )
    names = [name for name in ("action", "policy_action") if name in log.steps]
    keys = {key for name in names for key in pd.unique(action_keys(log, name))}
    return sorted(keys, key=int if all(map(_is_whole, keys)) else str)


def _is_whole(key: str) -> bool:
    return key.removeprefix("-").isdecimal()


@dataclass(frozen=True, eq=False)
class Draws:
    """A row for each step. Discrete actions are numbers, and the others [rows, parts]."""

    space: ActionSpace
    taken: Array
    own: Array | None  # the policy's, if the log has it for every step
    own_ratios: Array
    weights: Array  # one over the chance of this draw, or of any if `space` is not Discrete
    is_open: Array  # another action than the policy's could have been drawn

    @classmethod
    def of(cls, log: Log) -> Self:
        refuse_other_draws(log)
        if log.setup.system and log.setup.system.action_mask:
            raise InputError(
                "The log does not say which actions were legal at each step, so a patch cannot be "
                "tested on it. Use estimate --by-action, or debug with the simulator."
            )
        space, number = _space_of(log)
        taken = number("action")
        own = number("policy_action") if "policy_action" in log.steps else None
        if log.design == SAMPLED:
            weights = 1 / column(log, ACTION_PROBABILITY)
            return cls(space, taken, own, policy_ratios(log), weights, weights > 0)
        is_drawn, rates = ~log.rows.followed, 1 - propensities(log)
        weights = is_drawn / np.where(is_drawn, rates, 1)
        if log.setup.system and log.setup.system.default_action == "random":
            weights *= space.high[0] - space.low[0] + 1 if space.is_discrete else 1
        elif space.is_discrete:
            pairs = pd.DataFrame({"own": 0 if own is None else own, "taken": taken})[is_drawn]
            sizes = (pairs.groupby(by).transform("size") for by in ("own", ["own", "taken"]))
            weights[is_drawn] *= (next(sizes) / next(sizes)).to_numpy()
        else:
            raise InputError("Shifts of an action are tested on random ones. Record with those.")
        return cls(space, taken, own, policy_ratios(log), weights, rates > 0)

    @property
    def unpatched(self) -> Array:
        """The actions that a patch starts from: the policy's, or else those that were taken."""
        return self.taken if self.own is None else self.own

    def take(self, rows: Array) -> Self:
        columns = (self.taken, self.own, self.own_ratios, self.weights, self.is_open)
        parts: list[Any] = [None if own is None else own[rows] for own in columns]
        return type(self)(self.space, *parts)

    def ratios(self, actions: Array) -> Array:
        """Per row, the importance weight for a policy that takes these in place of its own."""
        if self.space.is_discrete or self.own is None:
            return self.weights * (self.taken == actions)
        low, high = np.array([self.space.low, self.space.high], float)
        if not self.space.is_continuous:
            return self.weights * (self.taken == actions).all(axis=1) * np.prod(high - low + 1)
        reach = np.where(actions != self.own, NEAR_SHIFTED, NEAR_OTHER) * (high - low)
        least, most = (actions - reach).clip(low, high), (actions + reach).clip(low, high)
        is_near = ((self.taken >= least) & (self.taken <= most)).all(axis=1)
        shares = np.divide(most - least, high - low, where=high > low, out=np.ones_like(most))
        return self.weights * is_near / np.maximum(shares.prod(axis=1), 1e-300)


def _space_of(log: Log) -> tuple[ActionSpace, Any]:
    """With a function that reads a column of actions. A table's words count from 0."""
    if system := log.setup.system:
        space = ActionSpace(**system.action_space)
        if space.is_discrete:
            return space, lambda name: column(log, name)
        return space, lambda name: np.concatenate(column(log, name)).reshape(len(log.steps), -1)
    keys = listed_actions(log, "A table's must be a few. For shifts, log them with a recorder.")
    numbers = {key: int(key) for key in keys if _is_whole(key)}
    if len(numbers) < len(keys):
        words = log.setup.provenance.action_names or ()
        if not set(keys) <= set(words):
            raise InputError(
                f"A patch needs the actions' numbers, and the table has {listed(keys)}. List them "
                "with convert --action-names, in the order that your policy numbers them from 0."
            )
        numbers = {word: number for number, word in enumerate(words)}
    space = ActionSpace(
        "Discrete", [min(0, *numbers.values())], [max(numbers.values())], [], "int64"
    )
    return space, lambda name: pd.Series(action_keys(log, name)).map(numbers).to_numpy(int)
