"""The one loop that steps simulators. Verbs reach it only through `Rollouts`.

Every step is taken for all playing lanes at once. Python deals with single episodes only where
they begin and end.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from causaltraj.core.batches import where_rows
from causaltraj.core.caches import fingerprint
from causaltraj.core.errors import InputError, StepError
from causaltraj.core.moments import Controller, in_lane, lazy
from causaltraj.core.types import Array
from causaltraj.edits.disturber import Disturber
from causaltraj.policies.actors import Context
from causaltraj.rollout.blame import episode_error
from causaltraj.rollout.choosing import Choice, Controls, Turn
from causaltraj.rollout.ends import Ends
from causaltraj.rollout.requests import (
    APPLIED,
    NOT_REPRODUCIBLE,
    Episodes,
    Fork,
    Job,
    Reader,
    Request,
)
from causaltraj.rollout.seating import CopySeating, RoundSeating, Seat, Ticket
from causaltraj.rollout.simulator import STEPS, Simulator
from causaltraj.rollout.tape import Tape
from causaltraj.simulators.probes import global_generators, refuse_old_api
from causaltraj.simulators.signals import nan_row, nan_warning, reward_error
from causaltraj.simulators.snapshots import renew_noise


def play(
    simulator: Simulator,
    jobs: Iterable[Job],
    controllers: Sequence[Controller],
    reader: Reader,
    horizon: int | None = None,
) -> list[Any]:
    """Each job's result. The jobs' requests may name these controllers.

    A request that has no horizon of its own, and passes this one, gets None for its result.
    """
    return Loop(simulator, controllers, reader, horizon).run(list(jobs))


class Loop:
    """Its arrays have a row for each lane. Time is counted in ticks, one for each step of all."""

    def __init__(
        self,
        simulator: Simulator,
        controllers: Sequence[Controller],
        reader: Reader,
        horizon: int | None,
    ) -> None:
        self._simulator = simulator
        self._system = system = simulator.system
        self._reader = reader
        self._horizon = horizon
        self._controls = Controls(controllers)
        self._numbers = {id(controller): number for number, controller in enumerate(controllers)}
        self.seating = CopySeating(simulator) if system.lanes is None else RoundSeating(simulator)
        count = self.seating.lanes.count
        self._ends = Ends(simulator, self.seating.lanes)
        self._tape = Tape(np.arange(count))
        self._results: dict[Job, Any] = {}
        self._watches_nan = system.has_floats
        self._forks: dict[int, list[Seat]] = defaultdict(list)  # by tick
        self._is_playing = np.zeros(count, bool)
        self._players = np.zeros(count, int)
        self._deadlines = np.zeros(count, int)
        self._prefixes: dict[int, Array] = {}  # by lane, the actions that are still to be given
        self._disturber = Disturber(count, system.default.space, system.spreads)
        self.tick = 0
        self.seats = np.empty(count, object)
        self.step_zero = np.zeros(count, int)  # the tick of the episode's first step
        self.last = system.default.space.lowest(count)
        self.memories: dict[int, dict[Any, Any]] = defaultdict(dict)
        self.contexts: dict[int, dict[str, Context]] = defaultdict(dict)

    def run(self, jobs: Sequence[Job]) -> list[Any]:
        for job in jobs:
            self._advance(job, None)
        while self._start():
            playing = self._is_playing.nonzero()[0]
            try:
                ended = self._play_until_an_end(playing)
            except (Exception, SystemExit) as error:
                lanes = [error.lane] if hasattr(error, "lane") else playing.tolist()
                raise self._placed(error, self.seats[lanes]) from error
            self._is_playing[ended] = False
            for seat in self.seating.finished(ended, self.seats, self._is_playing):
                self._advance(seat.ticket.job, self._result(seat), is_next=True)
        return [self._results[job] for job in jobs]

    def _advance(self, job: Job, result: Any, is_next: bool = False) -> None:
        try:
            self.seating.add(Ticket(job, job.send(result)), is_next)
        except StopIteration as stop:
            self._results[job] = stop.value

    def _start(self) -> bool:
        """Begin what episodes can begin. Is any lane playing then?"""
        if seats := self.seating.take_seats():
            for seat in seats:
                self._seat(seat)
            if self._system.lanes is not None:
                self._tape = Tape(
                    np.concatenate([seat.lanes for seat in seats]), self.tick, self._tape
                )
                self.memories.clear()
                self.contexts.clear()
            try:
                self.seating.reset(seats)
                self._simulator.reset_policies()
            except (Exception, SystemExit) as error:
                failed = self.seats[[error.lane]] if hasattr(error, "lane") else seats
                raise self._placed(error, failed) from error
        return bool(seats) or bool(self._is_playing.any())

    def _seat(self, seat: Seat) -> None:
        request = seat.ticket.request
        lanes = seat.lanes
        limit = self._system.step_limit
        seat.first_tick = self.tick
        step_zero = self.tick - request.start
        self.seats[lanes] = seat
        self._is_playing[lanes] = True
        self._players[lanes] = self._numbers[id(request.controller)]
        self.step_zero[lanes] = step_zero
        self._deadlines[lanes] = step_zero + min(limit, request.horizon or self._horizon or limit)
        for held in (self.memories, self.contexts, self._prefixes):
            held.pop(seat.lane, None)
        disturbances = (*self._system.disturbances, *request.disturbances)
        if disturbances or self._disturber:
            self._disturber.start(lanes, disturbances, request.seed.reset_seed())
        if request.start:
            self.last[lanes] = request.prefix[request.start - 1]
        if len(request.prefix) > request.start:
            self._prefixes[seat.lane] = np.array(request.prefix[request.start :])
        if request.fork:
            self._forks[step_zero + request.fork.step].append(seat)

    def _play_until_an_end(self, playing: Array) -> Array:
        """Gives the lanes whose episodes ended."""
        lanes = self.seating.lanes
        chooser = self._simulator.chooser
        reader = self._reader
        disturber = self._disturber or None
        space = self._system.default.space
        roles = self._controls.roles(self._players[playing])
        deadlines = self._deadlines[playing]
        deadline = deadlines.min()
        rows = playing if len(playing) < lanes.count else slice(None)
        self._tape.play(playing, min(seat.first_tick for seat in self.seating.seated))
        while True:
            moment = _Moment(chooser, lanes.observations(playing), roles)
            moment.loop = self
            if disturber:
                moment.seen = disturber.observed(moment.seen, moment.steps)
            if self._watches_nan and (row := nan_row(moment.seen)) is not None:
                self._simulator.warn_once(nan_warning(self._place(self.seats[playing[row]])))
                self._watches_nan = False
            for seat in self._forks.pop(self.tick, ()):
                self._fork(seat, moment)
            columns = reader.columns(moment)
            choice = self._choose(moment) if self._prefixes else moment.choose(reader.is_lazy)
            applied = choice.action
            if disturber:
                masks = moment.masks if chooser.default.masked else None
                applied = disturber.applied(applied, playing, moment.steps, masks)
            for name in reader.kept:
                columns[name] = applied if name == APPLIED else getattr(choice, name)
            rewards, ends = lanes.advance(playing, applied, space)
            if np.count_nonzero(np.isfinite(rewards)) < len(rewards):
                _refuse_rewards(rewards, playing)
            columns["reward"] = rewards
            self._tape.write(self.tick, columns)
            self.last[rows] = choice.action
            if ends is not None or self.tick + 1 == deadline:
                break
            self.tick += 1
        ends = np.zeros(len(playing), int) if ends is None else ends
        is_over = (ends > 0) | (deadlines == self.tick + 1)
        ended = playing[is_over]
        self._ends.note(ended, ends[is_over], self.tick + 1 - self.step_zero[ended], self.seats)
        self.tick += 1
        return ended

    def _choose(self, moment: Turn) -> Choice:
        """Where some episodes' first actions are given."""
        given = self.last.copy()
        is_free = np.ones(len(given), bool)
        for lane, prefix in list(self._prefixes.items()):
            step = self.tick - self.seats[lane].first_tick
            if step < len(prefix) and self._is_playing[lane]:
                given[lane] = prefix[step]
                is_free[lane] = False
            else:
                del self._prefixes[lane]
        playing = moment.seen.lanes
        choice = moment.choose(self._reader.is_lazy, is_free := is_free[playing])
        return choice._replace(action=where_rows(is_free, choice.action, given[playing]))

    def _fork(self, seat: Seat, moment: Turn) -> None:
        """Check the observation, and renew the noise."""
        fork = seat.ticket.request.fork or Fork(0)
        if self.seats[seat.lane] is not seat or not self._is_playing[seat.lane]:
            return
        observation = moment.seen[moment.seen.lanes.searchsorted(seat.lane)]
        if fork.view is not None and fingerprint(observation) != fork.view:
            raise in_lane(InputError(NOT_REPRODUCIBLE), seat.lane)
        if fork.noise_seed is not None:
            renew_noise(seat.copy, fork.noise_seed, seat.emulator_noise)
            self._disturber.reseed(seat.lanes, fork.noise_seed)
            for library in self._system.seeds_globally:
                global_generators()[library].seed(fork.noise_seed)

    def _result(self, seat: Seat) -> Any:
        request = seat.ticket.request
        lengths = self._ends.steps[seat.lanes] - request.start
        longest = int(lengths.max())
        self._simulator.tally[STEPS] += int(lengths.sum())
        self._simulator.pool.longest = max(self._simulator.pool.longest, longest)
        columns = self._tape.read(seat.first_tick, longest, seat.lanes)
        try:
            outcomes = self._ends.outcomes(seat.lanes, lengths, columns)
            if request.horizon is None and outcomes.stopped.any():
                return None
            steps = Tape.by_episode(columns, lengths) if self._reader.reads_steps else {}
            episodes = Episodes(outcomes, steps, seat.reset_seed)
            return self._reader.result(request, episodes, seat.env)
        finally:
            self.seating.release(seat)

    def _place(self, seat: Seat) -> str:
        seed = seat.ticket.request.seed
        purpose = seed.purpose.name.lower()
        episode = f"{purpose} episode {seed.episode} (reset seed {seat.reset_seed})"
        if seat.reset_seed is None:  # No seed of its own repeats a lane's episode.
            episode = f"a lane's {purpose} episode"
        return f"{episode}, step {self.tick - self.step_zero[seat.lane]}"

    def _placed(self, error: BaseException, seats: Any) -> Exception:
        first = seats[0]
        places = " or ".join(dict.fromkeys(map(self._place, seats)))
        if isinstance(error, InputError):
            return StepError(f"{error} Found in {places}.")
        failure = episode_error(error, places)
        is_first_step = first.first_tick == self.tick and first.reset_seed is not None
        if is_first_step and isinstance(error, Exception):
            refuse_old_api(first.env, first.reset_seed, stepping=True)
        return failure


def _refuse_rewards(rewards: Array, lanes: Array) -> None:
    row = np.isfinite(rewards).argmin()
    raise in_lane(InputError(f"{reward_error(rewards[row])}."), lanes[row])


class _Moment(Turn):
    loop: Loop

    @lazy
    def given_infos(self) -> Any:
        return self.loop.seating.lanes.infos(self.seen.lanes)

    @lazy
    def given_masks(self) -> Any:
        return self.loop.seating.lanes.masks(self.seen.lanes)

    @lazy
    def envs(self) -> Any:
        return self.loop.seating.envs(self.seen.lanes)

    @lazy
    def requests(self) -> Sequence[Request]:
        return [seat.ticket.request for seat in self.loop.seats[self.seen.lanes]]

    @lazy
    def steps(self) -> Array:
        return self.loop.tick - self.loop.step_zero[self.seen.lanes]

    @lazy
    def draws(self) -> Array:
        return self.loop.seating.draws(self.seen.lanes, self.steps)

    @lazy
    def last(self) -> Array:
        return self.loop.last[self.seen.lanes]

    @lazy
    def memories(self) -> Any:
        return list(map(self.loop.memories.__getitem__, self.seen.lanes.tolist()))

    def contexts(self, name: str) -> Sequence[Context]:
        found = []
        for lane, env, info in zip(self.seen.lanes.tolist(), self.envs, self.infos, strict=True):
            if (context := (own := self.loop.contexts[lane]).get(name)) is None:
                seat = self.loop.seats[lane]
                apart = [lane] * (seat.reset_seed is None)  # A request may have several lanes.
                context = Context(partial(seat.ticket.request.seed.policy_rng, *apart), env)
                own[name] = context
            context.info = info
            found.append(context)
        return found
