"""Knowing an episode's outcome from another controller's, where the two cannot have differed."""

from collections.abc import Sequence
from typing import cast

from causaltraj.rollout.controllers import Switched
from causaltraj.rollout.engine import Playing, Simulator
from causaltraj.rollout.outcomes import Outcome
from causaltraj.rollout.requests import Read, Request, play_request

Known = list[tuple[int, Outcome]]  # of one episode: the switches that were on, and the outcome


def recall(known: Known, switches: int, repeats: bool) -> Outcome | None:
    """Unless episodes repeat from their seeds, only the same controller's outcome serves."""
    for other, outcome in known:
        if not (other ^ switches) & (outcome.consulted if repeats else -1):
            return outcome
    return None


def play_in_turn(
    simulator: Simulator, requests: Sequence[Request], read: Read, horizon: int | None
) -> Playing:
    """The results of one request, or of several `Switched` ones that share their seed."""
    if len(requests) == 1:
        return [(yield from play_request(simulator, requests[0], read, horizon))]
    known: Known = []
    outcomes: list[Outcome | None] = [None] * len(requests)
    for index, request in enumerate(requests):
        switches = cast(Switched, request.controller).switches
        outcome = recall(known, switches, repeats=True)
        if outcome is None:
            outcome = yield from play_request(simulator, request, read, horizon)
            if outcome is None:  # Most of the others would pass the horizon too.
                break
            known.append((switches, outcome))
        outcomes[index] = outcome
    return outcomes
