"""The randomized designs: how their coins fall, and what each contrast means."""

from collections.abc import Callable

import numpy as np

from causaltraj.logs.schema import Array

# By design, the estimand's name in tables.
ESTIMANDS = {"state": "rest_of_episode", "step": "one_step_mutated", "branch": "one_step_on_policy"}
DESIGNS = tuple(ESTIMANDS)

MEANINGS = {
    "rest_of_episode": (
        "the return gained by following the policy in a state for the rest of the episode, "
        "against the default action there, while other states are mutated at the logged rate"
    ),
    "one_step_mutated": (
        "the return gained by following the policy once in a state, against one default action, "
        "while later steps are mutated at the logged rate"
    ),
    "one_step_on_policy": (
        "the return gained by following the policy once in a state, against one default action, "
        "when the policy acts ever after"
    ),
}

Follows = Callable[[str, float], bool]


def episode_coins(design: str, mutation_rate: float) -> Follows:
    """One episode's rule: given the state and a uniform draw, does the policy act?"""
    if design == "step":
        return lambda state, draw: draw >= mutation_rate
    coins: dict[str, bool] = {}
    return lambda state, draw: coins.setdefault(state, draw >= mutation_rate)


def first_visits(episode: Array, state: Array) -> Array:
    """Per row, the row of that episode's first visit to that state. Both are integer codes."""
    pair = episode.astype(np.int64) * (int(state.max()) + 1) + state
    _, first, inverse = np.unique(pair, return_index=True, return_inverse=True)
    return first[inverse]


def propensities(
    design: str, chance: float | Array, episode: Array, state: Array, followed: Array
) -> Array:
    """Per row, the probability of following the policy given the episode so far.

    `chance` is that probability where a coin is thrown.
    """
    thrown = np.full(len(state), chance, dtype=float)
    if design == "step":
        return thrown
    is_first = first_visits(episode, state) == np.arange(len(state))
    return np.where(is_first, thrown, followed.astype(float))
