"""Playing programs in the policy's place, and comparing them with it on shared episodes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from causaltraj.core.types import Array
from causaltraj.deploy.programs import program_function
from causaltraj.logs.designs import FOLLOW, Controller, Override, Toss
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.models.trees import Tree
from causaltraj.policies.actions import ActionSpace
from causaltraj.rollout.controllers import DEFAULT_ALONE, POLICY_ALONE
from causaltraj.rollout.requests import Outcome, Outcomes, Request
from causaltraj.rollout.service import Rollouts
from causaltraj.states.abstractions import StateAbstraction
from causaltraj.states.features import Features
from causaltraj.states.gate_models import Reading
from causaltraj.stats.paired import Gain

# A choice is more wary of failures than the last verdict, so that what it picks is not marginal.
FAILURES_ERROR_RATE, WARY_ERROR_RATE = 0.05, 0.15
FAILURE_COST = 0.25  # in leads, on top of the return that a failure loses
MIN_EQUAL_EPISODES = 64
MAX_RANDOM_EPISODES = 64  # A search needs the lead only as a scale.


@dataclass(frozen=True)
class RowReader(StateAbstraction):
    """Reads what a program needs, without asking the policy."""

    features: Features

    def key_function(self) -> Callable[[Any, Any, Any], Any]:
        row = self.features.row
        return lambda observation, env, info: Reading(
            row(observation, env, info), np.nan, None, info.get("action_mask")
        )


@dataclass(frozen=True, eq=False)
class ProgramController:
    tree: Tree
    space: ActionSpace
    is_masked: bool

    def start_episode(self) -> Toss:
        act = program_function(self.tree, self.space)
        is_masked = self.is_masked
        return lambda step, reading, observation, draw: Override(
            FOLLOW, act(reading.inputs, reading.mask if is_masked else None)
        )


def controller_of(tree: Tree, rollouts: Rollouts) -> ProgramController:
    default = rollouts.system.default
    return ProgramController(tree, default.space, default.masked)


@dataclass(frozen=True, eq=False)
class Showing:
    """A program and the policy on the same episodes."""

    program: Outcomes
    policy: Outcomes
    lead: float  # of the policy over random play
    tolerated_failures: float = 0.0  # a rate, on top of the policy's

    @property
    def episodes(self) -> int:
        return len(self.program.returns)

    @property
    def loss(self) -> Gain:
        """In shares of the lead."""
        return Gain.by_student((self.policy.returns - self.program.returns) / self.lead)

    @property
    def recovered(self) -> float:
        return 1 - self.loss.mean if self.episodes else -np.inf

    @property
    def error(self) -> float:
        """Of `recovered`. It allows for one collapse that has not come up."""
        return float(np.hypot(self.loss.std_error, 1 / max(self.episodes, 1)))

    @property
    def added_failures(self) -> Array:
        return np.nan_to_num(self.program.failed) - np.nan_to_num(self.policy.failed)

    @property
    def score(self) -> float:
        """What a search goes by: `recovered`, with added failures counted against it."""
        if not self.episodes:
            return -np.inf
        return self.recovered - FAILURE_COST * max(self.added_failures.mean(), 0)

    def fails_more(self, error_rate: float = FAILURES_ERROR_RATE) -> bool:
        excess = self.added_failures - self.tolerated_failures
        return Gain.by_student(excess).is_positive(error_rate)

    def keeps(self, target: float, errors: float = 1.0) -> bool:
        """With so many standard errors to spare. A program that never loses needs none."""
        is_equal = self.episodes >= MIN_EQUAL_EPISODES and bool(
            (self.program.returns >= self.policy.returns).all()
        )
        is_enough = is_equal or self.recovered - errors * self.error >= target
        return is_enough and not self.fails_more(WARY_ERROR_RATE)


class Bench:
    """One stream of episodes, on which nothing is played twice."""

    def __init__(
        self,
        rollouts: Rollouts,
        fresh: Iterator[EpisodeSeed],
        max_random: int = MAX_RANDOM_EPISODES,
    ) -> None:
        self.max_random = max_random
        self.tolerated_failures = 0.0
        self.rollouts = rollouts
        self._fresh = fresh
        self._seeds: list[EpisodeSeed] = []
        self._played: dict[Any, list[Outcome]] = {POLICY_ALONE: [], DEFAULT_ALONE: []}

    def play(self, trees: Sequence[Tree], episodes: int, allowance: float = np.inf) -> None:
        """The first `episodes` of each, as far as the steps allow."""
        players = list(dict.fromkeys([POLICY_ALONE, DEFAULT_ALONE, *trees]))
        controllers = {player: self._controller(player) for player in players}
        done = {player: len(self._played.setdefault(player, [])) for player in players}
        due = {
            number: [player for player in players if done[player] <= number < self._most(player)]
            for number in range(episodes)
        }
        groups = (
            [Request(self._seed(number), controllers[player]) for player in own]
            for number, own in due.items()
            if own
        )
        results = self.rollouts.play_groups(groups, allowance=allowance).results
        for own, outcomes in zip(filter(None, due.values()), results, strict=False):
            for player, outcome in zip(own, outcomes, strict=True):
                self._played[player].append(outcome)

    @property
    def policy(self) -> Outcomes:
        return Outcomes.of(self._played[POLICY_ALONE])

    @property
    def random(self) -> Outcomes:
        return Outcomes.of(self._played[DEFAULT_ALONE])

    @property
    def lead(self) -> float:
        return float(self.policy.returns.mean() - self.random.returns.mean())

    def scores(self, outcomes: Outcomes) -> Array:
        """Per episode, in leads. A failure costs only as far as the policy avoids one."""
        cost = FAILURE_COST * (1 - np.nan_to_num(self.policy.failed).mean())
        return outcomes.returns / self.lead - cost * np.nan_to_num(outcomes.failed)

    def showing(self, tree: Tree, episodes: int | None = None) -> Showing:
        own = Outcomes.of(self._played.get(tree, [])[:episodes])
        count = len(own.returns)
        lead = self.lead if count else 1.0
        return Showing(own, self.policy.first(count), lead, self.tolerated_failures)

    def _most(self, player: Any) -> float:
        return self.max_random if player is DEFAULT_ALONE else np.inf

    def _controller(self, player: Any) -> Controller:
        is_given = player is POLICY_ALONE or player is DEFAULT_ALONE
        return player if is_given else controller_of(player, self.rollouts)

    def _seed(self, number: int) -> EpisodeSeed:
        while number >= len(self._seeds):
            self._seeds.append(next(self._fresh))
        return self._seeds[number]
