"""Playing several policies on one stream of episodes, with common random numbers."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from causaltraj.logs.designs import Controller
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.rollout.outcomes import Outcome, Outcomes
from causaltraj.rollout.requests import Request
from causaltraj.rollout.service import Rollouts, Unfinished
from causaltraj.trials.guard import Guard
from causaltraj.trials.result import TrialResult


class PairedTrial:
    """No player plays an episode twice. A player is a controller, or what `controller_of` takes."""

    def __init__(
        self,
        rollouts: Rollouts,
        fresh: Iterator[EpisodeSeed],
        guard: Guard,
        controller_of: Callable[[Any], Controller] = lambda player: player,
    ) -> None:
        self.rollouts = rollouts
        self.guard = guard
        self._fresh = fresh
        self._controller_of = controller_of
        self._seeds: list[EpisodeSeed] = []
        self._played: dict[Hashable, list[Outcome]] = {}
        self._outcomes: dict[tuple[Hashable, int], Outcomes] = {}
        self._unfinished: dict[Hashable, Unfinished | None] = {}
        self._is_flagged = guard.random.is_flagged

    def play(self, players: Sequence[Any], episodes: int, allowance: float = math.inf) -> None:
        """The first `episodes` of each, as far as the steps allow."""
        played = {player: self._played.setdefault(player, []) for player in players}
        controllers = {player: self._controller_of(player) for player in played}
        numbers = range(min(map(len, played.values())), episodes)
        done = {player: len(own) for player, own in played.items()}

        def due(number: int) -> list[Any]:
            return [player for player in played if done[player] <= number]

        groups = ([Request(self._seed(n), controllers[p]) for p in due(n)] for n in numbers)
        results, unfinished = self.rollouts.play_groups(groups, allowance=allowance)
        for number, outcomes in zip(numbers, results, strict=False):
            for player, outcome in zip(due(number), outcomes, strict=True):
                played[player].append(outcome)
                self._is_flagged |= outcome.ending.has_flag
        self._unfinished |= dict.fromkeys(played, unfinished)
        self._outcomes.clear()

    def compare(
        self, baseline: Any, candidates: Sequence[Any], episodes: int, allowance: float = math.inf
    ) -> list[TrialResult]:
        """Each candidate against the baseline, all on the same episodes."""
        players = [baseline, *candidates]
        self.play(players, episodes, allowance)
        count = min(episodes, *(len(self._played[player]) for player in players))
        return [self.result(baseline, candidate, count) for candidate in candidates]

    def outcomes(self, player: Any, episodes: int | None = None) -> Outcomes:
        """Of the episodes that were played so far."""
        own = self._played.get(player, [])[:episodes]
        return self._outcomes.setdefault((player, len(own)), Outcomes(own, self._is_flagged))

    def result(self, baseline: Any, candidate: Any, episodes: int | None = None) -> TrialResult:
        count = min(len(self.outcomes(player, episodes)) for player in (baseline, candidate))
        before, after = (self.outcomes(player, count) for player in (baseline, candidate))
        unfinished = self._unfinished.get(candidate)
        return TrialResult(before, after, self._seeds[:count], self.guard, unfinished)

    def without_copies(self, result: TrialResult) -> TrialResult:
        """Copies of one episode count once."""
        if all(map(self.rollouts.repeats_one, (result.before, result.after))):
            return replace(result.first(1), is_one_episode=True)
        return result

    def _seed(self, number: int) -> EpisodeSeed:
        while number >= len(self._seeds):
            self._seeds.append(next(self._fresh))
        return self._seeds[number]
