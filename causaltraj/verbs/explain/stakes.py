"""What an episode had to lose, by the policy's other episodes and the default action's."""

import math
from typing import NamedTuple, Self

import numpy as np

from causaltraj.verbs.explain.episodes import Survey
from causaltraj.verbs.explain.forks import Trajectory

TOLERATED_SHARE = 0.05  # of the span
NO_TOLERANCE = 1e-9  # where all known returns are equal, any loss counts
PAYING_STEPS, REPRIEVE = 0.9, 0.3  # shares of the episode's steps, and of its return


class Stakes(NamedTuple):
    usual: float  # the policy's mean return
    span: float  # of that, the default action's and the episode's own
    tolerance: float
    is_bad: bool  # The episode is known to have gone wrong.
    lag: float  # behind the usual return
    failure_cost: float  # that a run is charged
    most_loss: float  # that the account is about

    @classmethod
    def of(cls, episode: Trajectory, own: Survey, default: Survey, tolerance: float | None) -> Self:
        total = float(episode.rewards.sum())
        usual, without = (float(np.mean(found.returns or total)) for found in (own, default))
        span = float(np.ptp([usual, without, total]))
        tolerance = float(tolerance or TOLERATED_SHARE * span or NO_TOLERANCE)
        lag = max(usual - total, 0) * (episode.discount == 1)
        has_failed = episode.failed == 1
        # Where lasting pays and the policy falls sooner or later, any early change may give it a
        # luckier run. The question is then until when this fall could be put off.
        is_doomed = has_failed and own.mostly_fails and (episode.rewards > 0).mean() > PAYING_STEPS
        most = (
            max(REPRIEVE * episode.value(episode.rewards), 2 * tolerance) if is_doomed else math.inf
        )
        is_bad = has_failed or total < without + tolerance
        return cls(usual, span, tolerance, is_bad, lag, lag * (has_failed and not is_doomed), most)
