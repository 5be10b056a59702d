"""Effects summed over all the decisions in which the policy takes one action."""

import numpy as np
import pandas as pd

from causaltraj.core.types import Array
from causaltraj.effects.control_variates import control_variates
from causaltraj.effects.estimators.paired import fork_gains
from causaltraj.effects.inference.testing import is_supported
from causaltraj.effects.weights import arm_weights, held_out_episodes
from causaltraj.logs.designs import FORKING
from causaltraj.logs.log import Log, column
from causaltraj.logs.policy_actions import action_name, action_shares, are_choices
from causaltraj.stats.multiplicity import q_values
from causaltraj.stats.paired import Gain

MIN_EPISODES = 10


def action_totals(log: Log, discount: float, level: float) -> pd.DataFrame:
    """Per action: its decisions an episode, and the sum of their effects with an interval.

    A state may be too rare to show its effect, where its action is not. Empty unless the actions
    are a few alternatives.
    """
    rows = log.rows
    names = _actions(log)
    is_used, gains, arms = (_fork_scores if log.design in FORKING else _coin_scores)(log, discount)
    steps = pd.DataFrame(
        {"action": names[is_used], "episode": rows.episode[is_used], "gain": gains}
    )
    counts = pd.Series(names[(rows.fork == 0) if log.design in FORKING else is_used]).value_counts()
    episodes = held_out_episodes(log)
    found = []
    for action, own in steps.groupby("action"):
        smaller_arm = min(own["episode"][arm[own.index]].nunique() for arm in arms)
        if smaller_arm < MIN_EPISODES:
            continue
        sums = np.bincount(own["episode"], own["gain"], rows.n_episodes)[episodes]
        gain = Gain.by_student(sums, effective_episodes=smaller_arm)
        decisions = counts[action] / len(episodes)
        found.append((action, decisions, gain.mean, *gain.interval(level), gain.p_value))
    table = pd.DataFrame(
        found, columns=["action", "decisions", "effect", "ci_low", "ci_high", "p_value"]
    )
    table["q_value"] = q_values(table["p_value"].to_numpy(float))
    return table.assign(clear=is_supported(table)).sort_values("effect", ascending=False)


def _actions(log: Log) -> Array:
    """Per row, the name of the policy's action, which must not depend on that row's coin."""
    if "policy_action" in log.steps and are_choices(log.steps["policy_action"]):
        own = pd.Series(column(log, "policy_action"))
        return own.map({a: action_name(log, a) for a in own.dropna().unique()}).to_numpy()
    commonest = action_shares(log).drop_duplicates("state").set_index("state")["action"]
    return commonest.reindex(log.rows.keys).to_numpy()[log.rows.state]


def _coin_scores(log: Log, discount: float) -> tuple[Array, Array, tuple[Array, ...]]:
    """Each decision's weighted return, less what the state's other episodes lead one to expect."""
    rows = log.rows
    used = log.rows.randomized
    outcome = (rows.returns_onward(discount) - control_variates(log, discount, seed=0))[used]
    state = rows.state[used]
    followed = rows.followed[used]
    visit = pd.factorize(rows.episode[used] * rows.n_states + state)[0]
    sums, counts = (
        np.bincount(state, values)[state] - np.bincount(visit, values)[visit]
        for values in (outcome, np.ones(len(outcome)))
    )
    expected = (sums + outcome.mean()) / (counts + 1)
    signed = np.subtract(*arm_weights(log))[used]
    return used, signed * (outcome - expected), (followed, ~followed)


def _fork_scores(log: Log, discount: float) -> tuple[Array, Array, tuple[Array, ...]]:
    forked, weight, gains = fork_gains(log, log.rows.returns_onward(discount))
    return forked, weight * gains, (np.ones(len(gains), bool),)
