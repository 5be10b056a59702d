"""The steps of many copies, held until their episodes can join the log without bias.

Of the episodes that have ended by some moment, too many are short. So an episode is logged only
once all that began before it have ended too: which episodes count then depends on when they began,
and not on how they went. None waits for an overdue episode, which is logged whenever it ends.
"""

from collections.abc import Mapping

import numpy as np

from causaltraj.core.types import Array

NONE = -1  # in place of an episode's number
# A killed run's log lacks the overdue episodes, so they may be only this share of those that wait.
MAX_OVERDUE_SHARE = 0.01
Columns = dict[str, Array]


class RunningEpisodes:
    def __init__(self, n_copies: int) -> None:
        self.number = np.full(n_copies, NONE)  # in the order of their beginning
        self.step = np.zeros(n_copies, np.int64)
        self.n_held = 0
        self._count = 0
        self._end = 0  # No episode before this one is waited for.
        self._longest = 0  # of the episodes that ended lately
        self._was_cut = False
        self._blocks: list[Columns] = []
        self._dropped: list[int] = []

    def begin(self, copies: Array) -> None:
        """`copies` is a mask. An episode that was under way there counts as truncated."""
        (rows,) = copies.nonzero()
        self._was_cut = self._was_cut or bool(self.step[rows][self.number[rows] != NONE].any())
        self.number[rows] = np.arange(self._count, self._count + len(rows))
        self.step[rows] = 0
        self._count += len(rows)

    def add(self, lanes: Array, columns: Mapping[str, Array]) -> None:
        """One step of the copies whose episodes are under way."""
        self._blocks.append({"episode": self.number[lanes], "step": self.step[lanes], **columns})
        self.n_held += len(lanes)
        self.step += 1
        self.number[lanes[columns["terminated"] | columns["truncated"]]] = NONE

    def drop(self, lanes: Array, numbers: Array) -> None:
        self._dropped += numbers.tolist()
        self.number[lanes] = NONE

    def take_settled(self, is_last: bool = False) -> Columns | None:
        """The rows of the episodes that have ended, and wait for no other.

        If `is_last`, those under way are cut. They are settled too if they are overdue, or if the
        log would hold such cut episodes anyway.
        """
        if not self._blocks:
            return None
        held = self._held()
        (lanes,) = ((self.number != NONE) & ((self.step > 0) | (not is_last))).nonzero()
        running = self.number[lanes]
        has_ended = ~np.isin(held["episode"], running)
        steps = held["step"][has_ended]
        self._longest = 1 + steps.max() if len(steps) else self._longest
        is_awaited = running >= self._end
        is_overdue = is_awaited & (self.step[lanes] > self._longest)
        if is_last or is_overdue.sum() <= MAX_OVERDUE_SHARE * np.count_nonzero(steps == 0):
            is_awaited &= ~is_overdue
        if is_last and (self._was_cut or len(self.number) == 1):
            is_awaited[:] = False
        self._end = int(running[is_awaited].min(initial=self._count))
        return self._take(held, (held["episode"] < self._end) & (has_ended | is_last))

    def take_rest(self) -> Columns | None:
        """Those that ended, though an earlier one never did. The unfinished ones go."""
        self._dropped += self.number.tolist()
        return self._take(self._held(), np.ones(self.n_held, bool)) if self._blocks else None

    def _held(self) -> Columns:
        if len(self._blocks) == 1:
            return self._blocks[0]
        return {name: np.concatenate([b[name] for b in self._blocks]) for name in self._blocks[0]}

    def _take(self, held: Columns, is_taken: Array) -> Columns | None:
        episode = held["episode"]
        is_kept = ~np.isin(episode, self._dropped)
        waiting = np.flatnonzero(is_kept & ~is_taken)
        self._blocks = [{name: values.take(waiting, 0) for name, values in held.items()}]
        self.n_held = len(waiting)
        self._dropped = []
        rows = np.flatnonzero(is_kept & is_taken)
        if not len(rows):
            return None
        rows = rows[np.argsort(episode[rows], kind="stable")]
        taken = {name: values.take(rows, 0) for name, values in held.items()}
        is_end = np.diff(taken["episode"], append=NONE) != 0
        taken["truncated"] |= is_end & ~taken["terminated"]
        return taken
