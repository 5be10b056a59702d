"""What the policy does in each state of a log."""

from itertools import count
from typing import Any

import numpy as np
import pandas as pd

from causaltraj.core.text import number
from causaltraj.core.types import Array
from causaltraj.logs.log import Log

MAX_ACTIONS = 4
MIN_SHARE = 0.02


def proposed_actions(log: Log) -> pd.DataFrame:
    """The columns state and action, with a row for each step at which the policy's is known."""
    steps = log.steps
    if "policy_action" in steps:
        seen = steps[["state", "policy_action"]]
    elif "action" in steps:
        seen = steps.loc[steps["followed_policy"], ["state", "action"]]
    else:
        seen = steps.loc[[], ["state", "step"]]
    return seen.set_axis(["state", "action"], axis="columns").dropna()


def are_choices(actions: pd.Series) -> bool:
    """Are they a few alternatives, and not amounts?"""
    return actions.dtype != object and not pd.api.types.is_float_dtype(actions)


def action_name(log: Log, action: Any) -> str:
    system = log.setup.system
    names = (system or log.setup.provenance).action_names or ()
    first = system.action_space["low"][0] if system else 0
    return dict(zip(map(str, count(first)), names, strict=False)).get(
        str(action).removesuffix(".0"), str(action)
    )


def action_shares(log: Log) -> pd.DataFrame:
    """The columns state, action (by name) and share, commonest first. Empty for amounts."""
    seen = proposed_actions(log)
    counts = (seen if are_choices(seen["action"]) else seen.iloc[:0]).value_counts().reset_index()
    names = {action: action_name(log, action) for action in counts["action"].unique()}
    share = counts["count"] / counts.groupby("state")["count"].transform("sum")
    return counts[["state"]].assign(action=counts["action"].map(names).astype(str), share=share)


def action_moments(log: Log) -> tuple[pd.DataFrame, pd.DataFrame] | None:
    """[states, numbers of an action] means and standard deviations, if the actions are amounts."""
    seen = proposed_actions(log)
    if are_choices(seen["action"]):
        return None
    try:
        values = np.stack(seen["action"].to_list()).astype(float).reshape(len(seen), -1)
    except (ValueError, TypeError):  # A user's column may hold anything.
        return None
    by_state = pd.DataFrame(values).groupby(seen["state"].to_numpy())
    return by_state.mean(), by_state.std(ddof=0)


def policy_actions(log: Log) -> pd.Series:
    """By state, the mix of the policy's actions as text."""
    if (moments := action_moments(log)) is not None:
        means, spreads = (table.to_numpy() for table in moments)
        return pd.Series(list(map(_amounts_text, means, spreads)), moments[0].index)
    mix = action_shares(log)
    percents = mix["share"].map(lambda share: "over 99%" if share > 0.99 else f"{share:.0%}")
    # A bare number would run into its share.
    names = mix["action"].str.replace(r"^-?\d+$", r"action \g<0> in", regex=True)
    words = mix["action"].where(mix["share"] == 1, names + " " + percents.astype(str))
    place = mix.groupby("state").cumcount()
    shown = (place == 0) | ((place < MAX_ACTIONS) & (mix["share"] >= MIN_SHARE))
    return words[shown].groupby(mix["state"][shown]).agg(", ".join)


def _amounts_text(means: Array, spreads: Array) -> str:
    parts = [
        number(mean)
        if spread < 1e-9
        else f"{number(mean, 2)} \N{PLUS-MINUS SIGN} {number(spread, 2)}"
        for mean, spread in zip(means, spreads[:MAX_ACTIONS], strict=False)
    ]
    return ", ".join(parts + ["\N{HORIZONTAL ELLIPSIS}"] * (len(means) > MAX_ACTIONS))
