"""Playing episodes in the lanes of a vector simulator, a round for each reset of all lanes."""

import gc
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.batches import map_leaves, stacked, with_rows
from causaltraj.core.limits import ALLOCATIONS_BETWEEN_COLLECTIONS
from causaltraj.policies.actors import Lane
from causaltraj.simulators.lanes import Lanes

Job = Generator[Any, Any, Any]


class Start(NamedTuple):
    """What a job yields for an episode. It is sent its lane, observation and info."""

    reset_seed: int


class Move(NamedTuple):
    """What a job yields for a step. It is sent what `step` returns."""

    action: Any


class Seat(NamedTuple):
    round_seed: int
    lane: int


class Seating:
    """An episode that is asked for again gets the same lane under the same seed, which pairs it."""

    def __init__(self) -> None:
        self._seats: dict[int, Seat] = {}
        self._free: list[Seat] = []

    def seat(self, reset_seed: int, n_lanes: int, max_playing: int) -> Seat:
        if reset_seed not in self._seats:
            if not self._free:  # In random order, since lanes may have tasks of their own.
                lanes = np.random.default_rng(reset_seed).permutation(n_lanes)[:max_playing]
                self._free = [Seat(reset_seed, lane) for lane in lanes.tolist()]
            self._seats[reset_seed] = self._free.pop()
        return self._seats[reset_seed]

    def close_round(self) -> None:
        self._free = []


@contextmanager
def _seldom_collecting() -> Iterator[None]:
    """Searching thousands of running episodes for cycles would take half of the time."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], ALLOCATIONS_BETWEEN_COLLECTIONS))
    try:
        yield
    finally:
        gc.set_threshold(*usual)


class Rounds:
    """Runs jobs to their ends. Whatever else they yield is a question, which `answer` takes."""

    def __init__(
        self,
        lanes: Lanes,
        seating: Seating,
        max_playing: int,
        reset_options: Any,
        answer: Callable[[Sequence[Any]], Sequence[Any]],
    ) -> None:
        self._lanes = lanes
        self._seating = seating
        self._max_playing = max_playing
        self._reset_options = reset_options
        self._answer = answer
        self._results: dict[Job, Any] = {}
        self._waiting: dict[int, dict[int, deque[Job]]] = defaultdict(lambda: defaultdict(deque))

    @_seldom_collecting()
    def run(self, jobs: Iterable[Job]) -> list[Any]:
        """Each job's result, in order."""
        jobs = list(jobs)
        self._advance([(-1, job, None) for job in jobs])
        while self._waiting:
            self._seating.close_round()
            seed, queues = next(iter(self._waiting.items()))
            seated = {lane: queue.popleft() for lane, queue in queues.items() if queue}
            if not any(queues.values()):
                del self._waiting[seed]
            self._play_round(seed, seated)
        return [self._results[job] for job in jobs]

    def _play_round(self, seed: int, seated: dict[int, Job]) -> None:
        lanes = self._lanes
        playing = np.array(list(seated))
        self._guarded(seated[playing[0]], lanes.reset, seed, self._reset_options)
        replies = zip((Lane(lanes, lane) for lane in seated), *lanes.views(playing), strict=True)
        actions = None
        while moves := self._advance(zip(seated, seated.values(), replies, strict=True)):
            seated = {lane: seated[lane] for lane in moves}
            playing = np.array(list(seated))
            chosen = stacked(list(moves.values()))
            if actions is None:  # An idle lane needs an action too.
                actions = map_leaves(lambda batch: batch[:1].repeat(lanes.count, 0), chosen)
            actions = with_rows(actions, playing, chosen)
            # A copy, since a simulator may clip its actions in place.
            sent = map_leaves(np.copy, actions)
            _, *signals, _ = self._guarded(seated[playing[0]], lanes.step, sent, playing)
            observations, infos = lanes.views(playing)
            columns = (column[playing].tolist() for column in signals)
            replies = zip(observations, *columns, infos, strict=True)

    def _advance(self, turns: Iterable[tuple[int, Job, Any]]) -> dict[int, Any]:
        """Send each job its reply, until it moves or leaves its lane. Gives the moves by lane."""
        moves = {}
        while True:
            asking = []
            for lane, job, reply in turns:
                try:
                    message = job.send(reply)
                except StopIteration as stop:
                    self._results[job] = stop.value
                    continue
                if type(message) is Move:
                    moves[lane] = message.action
                elif type(message) is Start:
                    seat = self._seating.seat(*message, self._lanes.count, self._max_playing)
                    self._waiting[seat.round_seed][seat.lane].append(job)
                else:
                    asking.append((lane, job, message))
            if not asking:
                return moves
            lanes, jobs, questions = zip(*asking, strict=True)
            turns = zip(lanes, jobs, self._answer(questions), strict=True)

    @staticmethod
    def _guarded(job: Job, call: Callable[..., Any], *arguments: Any) -> Any:
        """An error in the simulator is raised in one of its episodes, which says where it was."""
        try:
            return call(*arguments)
        except (Exception, SystemExit) as error:
            job.throw(error)
            raise
