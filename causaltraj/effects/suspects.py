"""Where one other logged action did clearly better than the policy's."""

import numpy as np
import pandas as pd

from causaltraj.core.text import number
from causaltraj.effects.inference.contrast import EpisodeContrast
from causaltraj.effects.weights import action_keys, arm_weights
from causaltraj.logs.designs import SAMPLED
from causaltraj.logs.log import Log
from causaltraj.logs.policy_actions import action_name
from causaltraj.stats.multiplicity import DISCOVERY_LEVEL
from causaltraj.stats.paired import Gain
from causaltraj.stats.randomization import uniformity_p_value

MAX_ACTIONS = 32
MIN_EPISODES = 30
MAX_SUSPECTS = 5
UNIFORM_LEVEL = 1e-4
SUSPECT = "Suspect: "
UNCONFIRMED = "A suspect is only a lead. Only debug, or a trial of the change, can confirm it."


def suspect_sentences(log: Log, discount: float) -> list[str]:
    """With Bonferroni's correction for every state and action."""
    if "action" not in log.steps or log.steps["action"].dtype == object or not _is_random(log):
        return []
    taken, actions = pd.factorize(action_keys(log))
    if len(actions) > MAX_ACTIONS:
        return []
    rows = log.rows
    outcome = rows.returns_onward(discount)
    policy, default = arm_weights(log)
    level = 1 - DISCOVERY_LEVEL / len(actions) / rows.n_states
    found = []
    for code, action in enumerate(actions):
        weights = np.array([policy, default * (taken == code)])
        contrast = EpisodeContrast.of(rows.episode, rows.state, weights, outcome, rows.n_states)
        gains = -contrast.effects()
        errors = contrast.robust_errors()
        sizes = contrast.sums["episodes"].min(axis=1)
        for state in np.flatnonzero(sizes >= MIN_EPISODES):
            gain = Gain(gains[state], errors[state], np.nan, int(sizes[state]))
            if gain.interval(level)[0] > 0:
                found.append((gain.mean, _sentence(log, rows.keys[state], action, gain)))
    sentences = [sentence for _, sentence in sorted(found, reverse=True)[:MAX_SUSPECTS]]
    return sentences + [UNCONFIRMED] * bool(sentences)


def _sentence(log: Log, key: str, action: str, gain: Gain) -> str:
    name = action_name(log, action)
    low, high = map(number, gain.interval(0.95))
    return (
        f"{SUSPECT}when {key}, {f'action {name}' if name == action else f'“{name}”'} did better "
        f"than the policy's own choice, by {number(gain.mean)} a decision ({low} to {high}), on "
        "episodes that did not teach the rules."
    )


def _is_random(log: Log) -> bool:
    """A default that looks at the situation would be compared in other moments than the policy."""
    if (system := log.setup.system) is not None:
        return system.default_action == "random" and not system.action_mask
    if log.design == SAMPLED:
        return True
    mutated = ~log.rows.followed
    table = pd.crosstab(log.rows.state[mutated], action_keys(log)[mutated]).to_numpy()
    return uniformity_p_value(table) > UNIFORM_LEVEL
