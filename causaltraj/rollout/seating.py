"""Which lanes play which request, and when: copies one by one, a vector's lanes in rounds."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from causaltraj.core.moments import by_lane
from causaltraj.core.types import Array
from causaltraj.logs.streams import DEFAULT_DRAW, EpisodeSeed, StepDraws
from causaltraj.rollout.requests import Job, Request
from causaltraj.rollout.simulator import Simulator
from causaltraj.simulators.copy_lanes import CopyLanes
from causaltraj.simulators.lanes import VectorLanes
from causaltraj.simulators.snapshots import Resumed, emulator_noise


class Ticket(NamedTuple):
    job: Job
    request: Request


@dataclass(eq=False)
class Seat:
    """A request that is being played."""

    ticket: Ticket
    lanes: Array
    lane: int  # the first of them
    env: Any
    copy: Any = None  # without the wrapper that starts it at a snapshot
    reset_seed: int | None = None  # None unless that alone repeats the episode
    emulator_noise: Any = None
    first_tick: int = 0


class CopySeating:
    """A copy begins its next episode as soon as one has ended."""

    def __init__(self, simulator: Simulator) -> None:
        system = simulator.system
        self.lanes = CopyLanes(simulator.max_playing, system.endings, system.has_meter)
        self.seated: set[Seat] = set()
        self._system = system
        self._pool = simulator.pool
        self._waiting = deque[Ticket]()
        self._free = list(reversed(range(self.lanes.count)))
        self._draws = StepDraws(self.lanes.count, len(system.default.space.low))
        self.draws = self._draws.at

    def add(self, ticket: Ticket, is_next: bool) -> None:
        """`is_next` for a job that has begun, and goes before those that have not."""
        (self._waiting.appendleft if is_next else self._waiting.append)(ticket)

    def take_seats(self) -> list[Seat]:
        seats = []
        while self._waiting and self._free:
            ticket = self._waiting.popleft()
            lane = self._free.pop()
            copy = self._pool.take()
            fork = ticket.request.fork
            env = Resumed(copy, fork.snapshot) if fork and fork.snapshot else copy
            (seed,) = self._system.reset_seeds([ticket.request.seed])
            seats.append(Seat(ticket, np.array([lane]), lane, env, copy, seed))
        self.seated.update(seats)
        return seats

    def reset(self, seats: Sequence[Seat]) -> None:
        by_lane([seat.lane for seat in seats], self._reset, seats)

    def _reset(self, seat: Seat) -> None:
        request = seat.ticket.request
        if request.fork and request.fork.noise_seed is not None:
            seat.emulator_noise = emulator_noise(seat.copy, request.fork.noise_seed)
        self._draws.start(seat.lane, request.seed)
        self.lanes.reset(seat.lane, seat.env, seat.reset_seed)

    def envs(self, lanes: Array) -> list[Any]:
        return self.lanes.envs(lanes)

    def finished(self, ended: Array, seats: Array, is_playing: Array) -> Sequence[Seat]:
        return list(seats[ended])

    def release(self, seat: Seat) -> None:
        self.seated.remove(seat)
        self._pool.give_back(seat.copy)
        self._free.append(seat.lane)


class RoundSeating:
    """All lanes are reset together, and each plays at most one episode of that round.

    A seed that is asked for again gets the same lanes under the same reset, which pairs it.
    """

    def __init__(self, simulator: Simulator) -> None:
        system = simulator.system
        self.lanes = cast(VectorLanes, system.lanes)
        self.seated: list[Seat] = []
        self._system = system
        self._env = simulator.pool.take()
        self._max_playing = simulator.max_playing
        self._places = simulator.pool.places[self._max_playing]
        self._open: tuple[Any, int] = None, self._max_playing  # a round, and its first free place
        self._waiting: dict[Any, dict[int, deque[Ticket]]] = defaultdict(lambda: defaultdict(deque))
        self._round: tuple[EpisodeSeed, int]

    def add(self, ticket: Ticket, is_next: bool) -> None:
        key = ticket.request.seed, ticket.request.episodes
        if key not in self._places:
            named, place = self._open
            if place + key[1] > self._max_playing:
                named, place = key, 0
            self._places[key] = named, place
            self._open = named, place + key[1]
        named, place = self._places[key]
        self._waiting[named][place].append(ticket)

    def take_seats(self) -> list[Seat]:
        if self.seated or not self._waiting:
            return []
        self._open = None, self._max_playing
        self._round, queues = next(iter(self._waiting.items()))
        # In random order, since lanes may have tasks of their own.
        order = self._round[0].turns_rng().permutation(self.lanes.count)
        for place, queue in queues.items():
            if queue:
                ticket = queue.popleft()
                lanes = order[place : place + ticket.request.episodes]
                self.seated.append(Seat(ticket, lanes, int(lanes[0]), self._env))
        if not any(queues.values()):
            del self._waiting[self._round]
        return self.seated

    def reset(self, seats: Sequence[Seat]) -> None:
        seed, episodes = self._round
        # Rounds that one seed opened for different numbers of episodes must not overlap.
        reset_seed = (seed.reset_seed() + episodes - 1) % 2**31
        self.lanes.reset(reset_seed, self._system.settings.reset_options)

    def draws(self, lanes: Array, steps: Array) -> Array:
        count, size = self.lanes.count, len(self._system.default.space.low)
        rng = self._round[0].step_rng(int(steps[0]) * count, size)
        draws = rng.random((count, DEFAULT_DRAW + size))
        return draws if len(lanes) == count else draws.take(lanes, 0)

    def envs(self, lanes: Array) -> list[Any]:
        return [self._env] * len(lanes)

    def finished(self, ended: Array, seats: Array, is_playing: Array) -> Sequence[Seat]:
        if is_playing.any():
            return ()
        finished, self.seated = self.seated, []
        return finished

    def release(self, seat: Seat) -> None:
        """Its lanes are free for the next round."""
