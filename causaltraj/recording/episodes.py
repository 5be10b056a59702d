"""The steps of many copies, held until their episodes can join the log without bias.

Of the episodes that have ended by some moment, too many are short. So an episode is logged only
once all that began before it have ended too: which episodes count then depends on when they began,
and not on how they went.
"""

from collections.abc import Mapping

import numpy as np

from causaltraj.core.types import Array

NONE = -1  # in place of an episode's number
Columns = dict[str, Array]


class RunningEpisodes:
    def __init__(self, n_copies: int) -> None:
        self.number = np.full(n_copies, NONE)  # in the order of their beginning
        self.step = np.zeros(n_copies, np.int64)
        self.n_held = 0
        self._count = 0
        self._blocks: list[Columns] = []
        self._cut: list[int] = []
        self._dropped: list[int] = []

    def begin(self, copies: Array) -> None:
        """`copies` is a mask. An episode that was under way there counts as truncated."""
        self._cut += self.number[copies & (self.step > 0) & (self.number != NONE)].tolist()
        count = int(copies.sum())
        self.number[copies] = np.arange(self._count, self._count + count)
        self.step[copies] = 0
        self._count += count

    def add(self, columns: Mapping[str, Array], is_bad: Array) -> None:
        """One step of every copy. An episode with a bad step is left out."""
        self._dropped += self.number[is_bad].tolist()
        self.number[is_bad] = NONE
        self._blocks.append({"episode": self.number.copy(), "step": self.step.copy(), **columns})
        self.n_held += len(self.number)
        self.step += 1
        self.number[columns["terminated"] | columns["truncated"]] = NONE

    def take_settled(self, is_last: bool = False) -> Columns | None:
        """The rows of the episodes that began before every one that is still under way."""
        running = self.number[(self.number != NONE) & ((self.step > 0) | (not is_last))]
        return self._take(int(running.min(initial=self._count)))

    def take_rest(self) -> Columns | None:
        """Those that ended, though an earlier one never did. The unfinished ones go."""
        self._dropped += self.number[self.number != NONE].tolist()
        self.number[:] = NONE
        return self._take(self._count)

    def _take(self, end: int) -> Columns | None:
        if not self._blocks:
            return None
        held = {name: np.concatenate([b[name] for b in self._blocks]) for name in self._blocks[0]}
        episode = held["episode"]
        is_kept = (episode != NONE) & ~np.isin(episode, self._dropped)
        waiting = np.flatnonzero(is_kept & (episode >= end))
        self._blocks = [{name: values.take(waiting, 0) for name, values in held.items()}]
        self.n_held = len(waiting)
        self._dropped = []
        rows = np.flatnonzero(is_kept & (episode < end))
        if not len(rows):
            return None
        rows = rows[np.argsort(episode[rows], kind="stable")]
        taken = {name: values.take(rows, 0) for name, values in held.items()}
        is_end = np.diff(taken["episode"], append=NONE) != 0
        taken["truncated"] |= is_end & np.isin(taken["episode"], self._cut)
        self._cut = [number for number in self._cut if number >= end]
        return taken
