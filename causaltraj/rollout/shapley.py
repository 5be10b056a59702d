"""Shapley values: what each state adds, on average over the orders of handing them back."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from causaltraj.core.progress import progress_bar
from causaltraj.core.types import Array
from causaltraj.logs.log import Log
from causaltraj.logs.streams import Purpose
from causaltraj.rollout.controllers import UNSEEN, KeptStates, StateBits
from causaltraj.rollout.requests import OUTCOMES, Request
from causaltraj.rollout.service import Rollouts
from causaltraj.stats.intervals import MIN_EPISODES

MAX_EPISODES = 1000
EPISODES_PER_ROUND = 128


def affordable_episodes_of(log: Log, steps: float, plays: int) -> int:
    """As many as take about `steps`, if each is played `plays` times."""
    length = len(log.rows.step) / log.rows.n_episodes
    return int(np.clip(steps // (plays * length), MIN_EPISODES, MAX_EPISODES))


def shapley_gains(
    keys: Sequence[str], log: Log, rollouts: Rollouts, episodes: int, seed: int, progress: bool
) -> Array:
    """[episodes, states] What each state added in that episode's own random order.

    The policy acts in all other states. So a row adds up to the policy's return, less its return
    with the default action in all of these.
    """
    rollouts = rollouts.reusing_only_if_pure()
    family = StateBits.of(keys)
    seeds = log.setup.stream(seed, Purpose.SHAPLEY).episodes(episodes)
    orders = np.array(
        [np.random.default_rng([seed, n]).permutation(len(keys)) for n in range(episodes)]
    )
    returns = []
    with progress_bar("Measuring Shapley values", episodes, show=progress) as advance:
        for start in range(0, episodes, EPISODES_PER_ROUND):
            numbers = range(episodes)[start : start + EPISODES_PER_ROUND]
            requests = [
                Request(seeds[number], KeptStates(family, kept))
                for number in numbers
                for kept in _handing_back(orders[number])
            ]
            returns += [found.returns[0] for found in rollouts.play(requests, OUTCOMES)]
            advance(len(numbers))
    gains = np.diff(np.reshape(returns, (episodes, len(keys) + 1)))
    return np.take_along_axis(gains, np.argsort(orders), axis=1)


def _handing_back(order: Array) -> Iterator[int]:
    """The kept states, from none of the listed ones to all."""
    return accumulate((2 << state for state in order.tolist()), initial=1 << UNSEEN)
