"""Playing several policies on one stream of episodes, and racing those that are still in doubt."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from causaltraj.core.moments import Controller
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.rollout.requests import Request
from causaltraj.rollout.service import Rollouts, Unfinished
from causaltraj.trials.guard import Guard
from causaltraj.trials.result import TrialResult

# Takes the results by candidate, and whether no more will come. Gives the candidates that go on.
Judge = Callable[[dict[Any, TrialResult], bool], Sequence[Any]]


class PairedTrial:
    """No player plays an episode twice. A player is a controller, or what `controller_of` takes."""

    def __init__(
        self,
        rollouts: Rollouts,
        fresh: Iterator[EpisodeSeed],
        guard: Guard,
        controller_of: Callable[[Any], Controller] = lambda player: player,
        max_episodes: int = sys.maxsize,
    ) -> None:
        self.rollouts = rollouts
        self.guard = guard
        self._fresh = fresh
        self._controller_of = controller_of
        self._width = rollouts.width
        self._least = min(rollouts.round_size, max_episodes)
        self._seeds: list[EpisodeSeed] = []
        self._played: dict[Hashable, Outcomes] = defaultdict(Outcomes)
        self._unfinished: dict[Hashable, Unfinished | None] = {}
        self._is_flagged = guard.random.is_flagged

    def rounded(self, episodes: int) -> int:
        """Fewer than a round of a wide simulator would take as long."""
        return max(episodes, self._least)

    def play(self, players: Sequence[Any], episodes: int, allowance: float = math.inf) -> None:
        """The first `episodes` of each, as far as the steps allow."""
        width = self._width
        controllers = {player: self._controller_of(player) for player in players}
        done = {player: len(self._played[player]) // width for player in controllers}
        numbers = range(min(done.values()), -(-self.rounded(episodes) // width))

        def due(number: int) -> list[Any]:
            return [player for player in done if done[player] <= number]

        groups = (
            [Request(self._seed(n), controllers[player], episodes=width) for player in due(n)]
            for n in numbers
        )
        results, unfinished = self.rollouts.play_groups(groups, allowance=allowance)
        parts = {player: [self._played[player]] for player in done}
        for number, outcomes in zip(numbers, results, strict=False):
            for player, outcome in zip(due(number), outcomes, strict=True):
                parts[player].append(outcome)
        self._played |= {player: Outcomes.joined(own) for player, own in parts.items() if own[1:]}
        self._is_flagged |= any(self._played[player].is_flagged for player in parts)
        self._unfinished |= dict.fromkeys(parts, unfinished)

    def compare(
        self, baseline: Any, candidates: Sequence[Any], episodes: int, allowance: float = math.inf
    ) -> list[TrialResult]:
        """Each candidate against the baseline, all on the same episodes."""
        players = [baseline, *candidates]
        self.play(players, episodes, allowance)
        count = min(self.rounded(episodes), *(len(self._played[player]) for player in players))
        return [self.result(baseline, candidate, count) for candidate in candidates]

    def outcomes(self, player: Any, episodes: int | None = None) -> Outcomes:
        """Of the episodes that were played so far."""
        return self._played[player].first(episodes).flagged(self._is_flagged)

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


def race(
    trial: PairedTrial,
    baseline: Any,
    candidates: Sequence[Any],
    looks: Iterable[int],
    judge: Judge,
    allowance: float = math.inf,
) -> dict[Any, TrialResult]:
    """Each candidate's last result. `looks` are the numbers of episodes at which to judge."""
    budget = trial.rollouts.budget
    stop = budget.spent + allowance
    looks = sorted(set(map(trial.rounded, looks)))
    results: dict[Any, TrialResult] = {}
    for count in looks:
        found = trial.compare(baseline, candidates, count, stop - budget.spent)
        latest = dict(zip(candidates, found, strict=True))
        results |= latest
        is_last = len(found[0]) < count or count == looks[-1]
        candidates = judge(latest, is_last)
        if is_last or not candidates:
            break
    return results
