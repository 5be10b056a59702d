"""Playing programs in the policy's place, and comparing them with it on shared episodes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from causaltraj.core.moments import Control, Controller, Decision, Moment
from causaltraj.core.types import Array
from causaltraj.deploy.programs import Programs
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.models.trees import Tree
from causaltraj.policies.actions import ActionSpace
from causaltraj.rollout.controllers import POLICY_ALONE, Mutating
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.rollout.service import Rollouts
from causaltraj.states.abstractions import StateAbstraction, StateReader
from causaltraj.states.features import Features
from causaltraj.stats.paired import Gain
from causaltraj.trials.guard import Guard
from causaltraj.trials.paired import PairedTrial
from causaltraj.trials.result import ERROR_RATE, TrialResult

# A choice is more wary of failures than the last verdict, so that what it picks is not marginal.
WARY_ERROR_RATE = 0.15
FAILURE_COST = 0.25  # in leads, on top of the return that a failure loses
MIN_EQUAL_EPISODES = 64
MAX_USUAL_EPISODES = 128  # of the policy, beside which a generation's endings are judged


@dataclass(frozen=True)
class RowReader(StateAbstraction):
    """Reads what a program needs, without asking the policy."""

    features: Features

    def reader(self) -> StateReader:
        return self.features.rows


@dataclass(frozen=True, eq=False)
class ProgramController:
    tree: Tree
    space: ActionSpace
    is_masked: bool

    @staticmethod
    def control(controllers: Sequence["ProgramController"]) -> Control:
        programs = Programs([own.tree for own in controllers], controllers[0].space)

        def decide(moment: Moment, players: Array) -> Decision:
            masks = moment.masks if controllers[0].is_masked else None
            actions = programs(moment.states, masks, players)
            return Decision(amend=lambda own: actions, needs_policy=False)

        return decide


def controller_of(tree: Any, rollouts: Rollouts) -> Controller:
    """The policy and random play stand for themselves."""
    if isinstance(tree, Mutating):
        return tree
    default = rollouts.system.default
    return ProgramController(tree, default.space, default.masked)


@dataclass(frozen=True, eq=False)
class Recovered:
    """How much of the policy's lead a program kept in a trial."""

    result: TrialResult
    lead: float  # of the policy over random play
    tolerated_failures: float  # a rate, on top of the policy's

    @property
    def episodes(self) -> int:
        return len(self.result)

    @cached_property
    def _gain(self) -> Gain:
        return Gain.by_student(self.result.gains / self.lead)

    @property
    def share(self) -> float:
        return 1 + self._gain.mean if self.episodes else -np.inf

    @property
    def error(self) -> float:
        """Of the share. It allows for one collapse that has not come up."""
        return float(np.hypot(self._gain.std_error, 1 / max(self.episodes, 1)))

    @property
    def added_failures(self) -> float:
        return max(self.result.failed_change, 0) if self.episodes else 0.0

    @property
    def score(self) -> float:
        """What a search goes by: the share, with added failures counted against it."""
        return self.share - FAILURE_COST * self.added_failures

    def fails_more(self, error_rate: float = ERROR_RATE) -> bool:
        return self.result.fails_more(error_rate, self.tolerated_failures)

    def keeps(self, target: float, errors: float = 1.0) -> bool:
        """With so many standard errors to spare. A program that never loses needs none."""
        is_equal = self.episodes >= MIN_EQUAL_EPISODES and bool((self.result.gains >= 0).all())
        is_enough = is_equal or self.share - errors * self.error >= target
        return is_enough and not self.fails_more(WARY_ERROR_RATE)


class ProgramTrial(PairedTrial):
    """Its players are trees, which are compared with the policy."""

    def __init__(self, rollouts: Rollouts, fresh: Iterator[EpisodeSeed], guard: Guard) -> None:
        super().__init__(rollouts, fresh, guard, partial(controller_of, rollouts=rollouts))
        self.tolerated_failures = 0.0

    @property
    def lead(self) -> float:
        """A search needs it only as a scale, so the guard's random episodes serve."""
        own = self.outcomes(POLICY_ALONE).returns
        return float(own.mean() - self.guard.random.returns.mean()) if len(own) else 1.0

    def play_trees(self, trees: Sequence[Tree], episodes: int, allowance: float) -> None:
        self.play([POLICY_ALONE, *trees], episodes, allowance)

    def recovered(self, tree: Tree, episodes: int | None = None) -> Recovered:
        result = self.result(POLICY_ALONE, tree, episodes)
        return Recovered(result, self.lead, self.tolerated_failures)

    def scores(self, outcomes: Outcomes) -> Array:
        """Per episode, in leads. A failure costs only as far as the policy avoids one."""
        usual = self.outcomes(POLICY_ALONE, MAX_USUAL_EPISODES)
        _, own, failed = self.guard.watch(usual, outcomes).rates[0]
        return outcomes.returns / self.lead - FAILURE_COST * (1 - own.mean()) * failed
