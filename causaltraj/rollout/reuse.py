"""Knowing an episode's outcome from another controller's, where the two cannot have differed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from causaltraj.core.moments import Moment
from causaltraj.rollout.controllers import Switched
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.rollout.requests import Episodes, Job, LazyReader, Request

Known = list[tuple[int, Outcomes]]  # of one seed: the switches that were on, and the outcome


@dataclass(frozen=True)
class SwitchReader(LazyReader):
    """Gives an outcome that knows which switches bore on it."""

    example: Switched

    def columns(self, moment: Moment) -> dict[str, Any]:
        return self.example.evidence(moment)

    def result(self, request: Request, episodes: Episodes, env: Any) -> Outcomes:
        if isinstance(request.controller, Switched):
            episodes.outcomes.consulted[:] = request.controller.consulted(episodes.steps)
        return episodes.outcomes


def recall(known: Known, switches: int, repeats: bool) -> Outcomes | None:
    """Unless episodes repeat from their seeds, only the same controller's outcome serves."""
    for other, outcome in known:
        if not (other ^ switches) & (outcome.consulted[0] if repeats else -1):
            return outcome
    return None


def play_in_turn(requests: Sequence[Request]) -> Job:
    """The results of one request, or of several `Switched` ones that share their seed."""
    if len(requests) == 1:
        return [(yield requests[0])]
    known: Known = []
    outcomes: list[Outcomes | None] = [None] * len(requests)
    for index, request in enumerate(requests):
        switches = cast(Switched, request.controller).switches
        outcome = recall(known, switches, repeats=True)
        if outcome is None:
            outcome = yield request
            if outcome is None:  # Most of the others would pass the horizon too.
                break
            known.append((switches, outcome))
        outcomes[index] = outcome
    return outcomes
