"""How each lane's episode ended, and what it returned."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.moments import by_lane
from causaltraj.core.types import Array
from causaltraj.rollout.outcomes import Outcomes, end_numbers
from causaltraj.rollout.simulator import CUT, METERED, REPORTED, UNREPORTED, Simulator
from causaltraj.simulators.endings import CUT_SHORT, SUCCESS_KEYS, Ending
from causaltraj.simulators.lanes import TERMINATED, TRUNCATED, Lanes
from causaltraj.simulators.monitors import is_same_amount, reported_return
from causaltraj.simulators.signals import reward_error

AT_LIMIT = 4  # beside the simulator's two flags
TELLING_KEYS = (*SUCCESS_KEYS, "episode", "final_info")


class Ends:
    def __init__(self, simulator: Simulator, lanes: Lanes) -> None:
        self.steps = np.zeros(lanes.count, int)  # at which each lane's episode ended
        self._system = simulator.system
        self._tally = simulator.tally
        self._lanes = lanes
        self._kinds: dict[tuple[Ending, bool, bool], int] = {}  # with: truncated, stopped
        self._labels = np.empty(0, object)
        self._numbers = np.empty((0, 0))
        self._kind = np.zeros(lanes.count, int)
        self._reported: dict[int, float] = {}  # by lane, a monitor's return
        self._reads_reports = self._system.reads_monitors and not self._system.has_meter

    def note(self, lanes: Array, flags: Array, steps: Array, seats: Array) -> None:
        """Where no flag is set, the episode was stopped or met its limit."""
        self.steps[lanes] = steps
        flags = flags + AT_LIMIT * (steps == self._system.step_limit)
        if self._system.endings.function is None and not self._lanes.may_tell(TELLING_KEYS):
            self._kind[lanes] = self._plain_kinds[flags]
            self._tally[UNREPORTED] += int(np.count_nonzero(flags)) * self._reads_reports
        else:
            own = lanes.tolist(), seats[lanes], flags.tolist(), self._lanes.last_steps(lanes)
            self._kind[lanes] = by_lane(lanes, self._noted, *own)

    @cached_property
    def _plain_kinds(self) -> Array:
        """By the flags, where nothing else bears on an ending."""
        return np.array(
            [self._kind_of(None, flags, None, 0.0, {}) for flags in range(2 * AT_LIMIT)]
        )

    def _noted(self, lane: int, seat: Any, flags: int, last: Sequence[Any]) -> int:
        self._tally[METERED] += self._lanes.was_metered(lane)
        if flags and self._reads_reports and not seat.ticket.request.start:
            if (reported := reported_return(last[-1])) is None:
                self._tally[UNREPORTED] += 1
            elif math.isfinite(reported):
                self._reported[lane] = reported
            else:
                raise InputError(f"{reward_error(reported)}.")
        return self._kind_of(seat.env, flags, *last)

    def _kind_of(self, env: Any, flags: int, observation: Any, reward: float, info: Any) -> int:
        terminated = bool(flags & TERMINATED)
        truncated = bool(flags & TRUNCATED) or not terminated
        cut_short = flags == AT_LIMIT and self._system.settings.max_steps is None
        ending = Ending(CUT_SHORT * cut_short)
        if flags and not cut_short:
            last = observation, reward, terminated, truncated, info
            ending = self._system.endings.of(env, last, flags >= AT_LIMIT)
        if (kind := (ending, truncated, not flags)) not in self._kinds:
            self._kinds[kind] = len(self._kinds)
            self._labels = np.array([ending.label for ending, _, _ in self._kinds], object)
            self._numbers = np.array([end_numbers(*kind) for kind in self._kinds], float)
        return self._kinds[kind]

    def outcomes(self, lanes: Array, lengths: Array, columns: Mapping[str, Array]) -> Outcomes:
        """`columns` are [steps, lanes]. A last reward makes up what a monitor reports more."""
        rewards = columns["reward"]
        for row, lane in enumerate(lanes.tolist() if self._reported else ()):
            if (reported := self._reported.pop(lane, None)) is not None:
                own = rewards[: lengths[row], row]
                if not is_same_amount(total := own.cumsum()[-1], reported):
                    own[-1] = own[-1] + reported - total
                    self._tally[REPORTED] += 1
        kinds = self._kind[lanes]
        labels = self._labels[kinds]
        self._tally[CUT] += labels.tolist().count(CUT_SHORT)
        return Outcomes.of_steps(
            rewards, columns["followed"], lengths, self._numbers[kinds], labels
        )
