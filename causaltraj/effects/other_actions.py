"""Each other action against the policy's own, state by state, from sums over a log of any size."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.effects.diagnostics.coin_check import coin_sums, coin_verdict
from causaltraj.effects.estimators.summed import POOR_OVERLAP, SummedContrast, contrast_sums
from causaltraj.effects.fit import Diagnostic, Options
from causaltraj.effects.inference.testing import is_supported
from causaltraj.effects.off_policy.draws import listed_actions, refuse_other_draws
from causaltraj.effects.off_policy.own_return import is_the_policys_own
from causaltraj.effects.state_sums import sum_log
from causaltraj.effects.weights import action_keys, arm_weights, is_held_out
from causaltraj.logs.designs import SAMPLED, StateDesign
from causaltraj.logs.log import Log
from causaltraj.logs.policy_actions import action_name
from causaltraj.stats.multiplicity import q_values

MIN_EFFECTIVE_EPISODES = 5
# An action that could be drawn at this share of a state's steps or less is not compared there.
MIN_REACH, REACH_ERRORS = 0.9, 3
NEEDS_OWN = (
    "In a state design, other actions are compared among the random ones alone. That needs the "
    "column policy_action, and random actions that include it."
)


def has_stuck_coins(log: Log) -> bool:
    rows = log.pilot.rows
    return log.design == StateDesign.name and bool((rows.propensity == 0).any())


def other_action_effects(log: Log, options: Options) -> tuple[pd.DataFrame, Diagnostic]:
    """A row for each state and each action that is not always the policy's own there."""
    pilot = log.pilot
    refuse_other_draws(pilot)
    actions = listed_actions(log.sample, "debug LOG tries shifts of amounts.")
    if (are_stuck := has_stuck_coins(log)) and "policy_action" not in pilot.steps:
        raise InputError(NEEDS_OWN)
    discount = options.return_discount
    shift = float(pilot.rows.returns_onward(discount).mean())
    found = sum_log(log, partial(_sums, actions, are_stuck, discount, shift), options)
    if len(unknown := found.sums["actions"].index.difference(actions)):
        raise InputError(f"The action {unknown[0]!r} first comes up late in the log. Shuffle it.")
    by_action = [
        {name[len(prefix) :]: own for name, own in found.sums.items() if name.startswith(prefix)}
        for prefix in (f"{number}/" for number in range(len(actions)))
    ]
    tables = [
        _table(sums, log, options, shift).assign(state=found.keys, action=action)
        for action, sums in zip(actions, by_action, strict=True)
    ]
    table = pd.concat(tables, ignore_index=True)
    table = table[table.pop("is_other")]
    names = {action: action_name(log, action) for action in actions}
    table = table.assign(
        action_name=table["action"].map(names),
        q_value=q_values(table["p_value"].to_numpy()),
        estimator="ipw",
        estimand=_estimand(log, are_stuck),
        discount=float(discount),
        level=float(options.level),
    )
    coins = coin_verdict(found.sums)
    return table.assign(clear=is_supported(table) & (coins.passed is not False)), coins


def _estimand(log: Log, are_stuck: bool) -> str:
    if is_the_policys_own(log):
        return "certain_action"
    return "other_action_stuck" if are_stuck else "other_action"


def _sums(
    actions: list[str], are_stuck: bool, discount: float, shift: float, log: Log
) -> dict[str, Any]:
    rows = log.rows
    outcome = rows.returns_onward(discount) - shift
    taken = action_keys(log)
    own = action_keys(log, "policy_action") if "policy_action" in log.steps else None
    policy, default = arm_weights(log)
    if are_stuck:  # The later visits then go on alike after both actions.
        default = 1.0 * (~rows.followed & is_held_out(log))
        policy = default * (taken == own)
    if log.design == SAMPLED:
        default = default * (log.setup.experiment.actions or 1)
    sums = coin_sums(log) | {"actions": pd.Series(taken).value_counts()}

    def by_state(terms: Array) -> Array:
        return np.bincount(rows.state, terms, rows.n_states).astype(float)

    for number, action in enumerate(actions):
        differs = np.ones(len(taken), bool) if own is None else own != action
        weights = np.array([policy, default * (taken == action)]) * differs
        # What the action's weights should add up to, if it could be drawn wherever the policy's is.
        due = (
            differs * is_held_out(log) * (1 if log.design == SAMPLED else default * (taken == own))
        )
        is_other = differs if own is not None else rows.followed & (taken != action)
        is_other = is_other | (own is None and log.design == SAMPLED)
        parts = contrast_sums(rows, weights, outcome)
        parts |= {
            "others": by_state(is_other),
            "due": by_state(due),
            "due_squares": by_state(due**2),
        }
        sums |= {f"{number}/{name}": part for name, part in parts.items()}
    return sums


def _table(sums: dict[str, Any], log: Log, options: Options, shift: float) -> pd.DataFrame:
    n_policy, n_default = sums["episodes"].T.astype(np.int64)
    table = pd.DataFrame(
        {"is_other": sums["others"] > 0, "n_policy": n_policy, "n_default": n_default}
    )
    numbers = ("effect", "std_error", "ci_low", "ci_high", "p_value", "mean_policy", "mean_default")
    table = table.assign(status=POOR_OVERLAP, **dict.fromkeys(numbers, np.nan))
    if not (n_policy * n_default).any():
        return table
    contrast = SummedContrast.of(sums)
    usable = contrast.effective_episodes().min(axis=1) >= MIN_EFFECTIVE_EPISODES
    if log.design == SAMPLED or (log.setup.system and log.setup.system.action_mask):
        usable &= _reaches_all_steps(sums, log.design == SAMPLED)
    if not usable.any():
        return table
    own = contrast.intervals(usable, options, log.design == SAMPLED)
    # The contrast is the policy's lead, and an effect here is the other action's.
    columns = [
        -contrast.effects(),
        own["std_error"],
        -own["ci_high"],
        -own["ci_low"],
        own["p_value"],
    ]
    table.loc[usable, list(numbers)] = np.column_stack([*columns, *contrast.means() + shift])[
        usable
    ]
    table.loc[usable, "status"] = "ok"
    return table


def _reaches_all_steps(sums: dict[str, Any], is_sampled: bool) -> Array:
    """A mask, or a chance of 0, keeps an action from some steps. The two arms then differ."""
    drawn, due = sums["weights"][:, 1], sums["due"]
    variance = sums["squared_weights"][:, 1] + sums["due_squares"] * (not is_sampled)
    return special.ndtr((drawn - MIN_REACH * due) / np.sqrt(variance + 1e-300)) > special.ndtr(
        -REACH_ERRORS
    )
