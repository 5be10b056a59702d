"""Patched policies played on the same fresh episodes, within a budget of steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.rollout.engine import Playing, Simulator
from causaltraj.rollout.workers import Runner
from causaltraj.states.patches import Fix, Patches

EPISODES_PER_TASK, LEAST_CHUNK, HORIZON_GROWTH = 32, 4, 3


@dataclass
class Budget:
    """The steps that are left, and what is set aside for any one episode.

    An episode that passes the horizon does not count. It is played again under a longer one.
    """

    left: int
    horizon: int
    step_limit: int
    advance: Callable[[int], None]
    episodes_drawn: int = 0

    def spend(self, steps: int) -> None:
        self.left -= steps
        self.advance(steps)


class Played(NamedTuple):
    """Sets of fixes are integers, with a bit for each of the arena's."""

    applied: int
    met: int  # the fixes whose situation came up, applied or not
    total_reward: float


class Paired(NamedTuple):
    """Per episode."""

    before: Array
    after: Array
    met: Array


class Arena:
    """Its episodes are new when it is made. It knows its fixes from the start.

    Where episodes repeat, one is not played again for a fix whose situation it never meets.
    """

    def __init__(
        self,
        runner: Runner,
        fixes: Sequence[Fix],
        budget: Budget,
        first: EpisodeSeed,
        repeats: bool,
    ) -> None:
        self._runner, self._fixes, self._budget = runner, list(dict.fromkeys(fixes)), budget
        self._first, self._repeats = first, repeats
        self.seeds: list[EpisodeSeed] = []
        self._played: list[list[Played]] = []
        self.steps = self.plays = 0
        self.is_cut = False  # the last comparison stopped at an episode that was too long to finish
        self._unfinished: set[int] = set()

    def compare(
        self,
        base: Sequence[Fix],
        additions: Sequence[Sequence[Fix]],
        episodes: int,
        allowance: float,
    ) -> list[Paired]:
        """Each addition on top of `base`, on the first `episodes` or as many as the steps allow."""
        variants = [self._variant(fixes) for fixes in (base, *([*base, *a] for a in additions))]
        bits, stop = [own for own, _ in variants], self.steps + allowance
        rows: list[list[Any]] = []
        chunk = LEAST_CHUNK

        def take_known() -> None:
            for entries in self._played[len(rows) : episodes]:
                if None in (row := [_recall(entries, own, self._repeats) for own in bits]):
                    return
                rows.append(row)

        take_known()
        # An episode that was begun is finished if it can be, or the long ones would go missing.
        while len(rows) < episodes and (self.steps < stop or len(rows) in self._unfinished):
            # However long they turn out, the chunk's episodes must fit in the budget.
            if not (room := self._budget.left // (self._budget.horizon * len(variants))):
                break
            numbers = list(range(len(rows), min(episodes, len(rows) + min(chunk, room))))
            self._draw(numbers[-1] + 1)
            cost = self._play(numbers, variants) / len(numbers)
            chunk = int(np.clip((stop - self.steps) / cost / 2, 1, 4 * len(numbers)))
            take_known()
        self.is_cut = len(rows) < episodes and len(rows) in self._unfinished
        returns = np.array([[p.total_reward for p in row] for row in rows]).reshape(
            len(rows), len(bits)
        )
        return [
            Paired(
                returns[:, 0],
                returns[:, n],
                np.array([bool(row[n].met & own & ~bits[0]) for row in rows], bool),
            )
            for n, own in enumerate(bits[1:], 1)
        ]

    def _variant(self, fixes: Sequence[Fix]) -> tuple[int, Patches]:
        bits = sum(1 << self._fixes.index(fix) for fix in set(fixes))
        return bits, patches_for(self._runner.simulator, fixes)

    def _draw(self, count: int) -> None:
        while len(self.seeds) < count:
            reset = self._first.numbered(self._budget.episodes_drawn).reset_seed()
            self._budget.episodes_drawn += 1
            self.seeds.append(self._first.from_reset(reset))
            self._played.append([])

    def _play(self, numbers: list[int], variants: Sequence[tuple[int, Patches]]) -> int:
        task = partial(_play_all, self._fixes, variants, self._repeats, self._budget.horizon)
        size = (
            min(EPISODES_PER_TASK, -(-len(numbers) // 2)) if self._runner.executor else len(numbers)
        )
        groups = [numbers[start : start + size] for start in range(0, len(numbers), size)]
        tasks = (
            partial(task, [(self.seeds[n], self._played[n]) for n in group]) for group in groups
        )
        spent = 0
        for group, (played, steps) in zip(groups, self._runner.map(tasks), strict=True):
            for number, entries in zip(group, played, strict=True):
                self.plays += len(entries) - len(self._played[number])
                self._played[number] = entries
            spent += steps
        self._unfinished -= set(numbers)
        if cut := [
            n
            for n in numbers
            if any(_recall(self._played[n], bits, self._repeats) is None for bits, _ in variants)
        ]:
            self._unfinished.update(cut)
            self._budget.horizon = min(
                HORIZON_GROWTH * self._budget.horizon, self._budget.step_limit
            )
        self.steps += spent
        self._budget.spend(spent)
        return spent


def patches_for(simulator: Simulator, fixes: Sequence[Fix]) -> Patches:
    default = simulator.system.default
    return Patches.of(fixes, default.space.low[0] if default.masked else None)


def _recall(entries: Sequence[Played], bits: int, repeats: bool) -> Played | None:
    for entry in entries:
        if not (entry.applied ^ bits) & (entry.met if repeats else -1):
            return entry
    return None


def _play_all(
    fixes: Sequence[Fix],
    variants: Sequence[tuple[int, Patches]],
    repeats: bool,
    horizon: int,
    episodes: Sequence[tuple[EpisodeSeed, list[Played]]],
    simulator: Simulator,
) -> tuple[list[list[Played]], int]:
    watched, spent = patches_for(simulator, fixes), 0
    owner = [index for index, fix in enumerate(fixes) for _ in fix]

    def play(seed: EpisodeSeed, known: list[Played], env: Any) -> Playing:
        nonlocal spent
        entries = list(known)
        for bits, patches in variants:
            if _recall(entries, bits, repeats) is None:
                toss = patches.start_episode()
                episode = yield from simulator.play(env, seed, toss, most_steps=horizon)
                spent += len(steps := episode.steps)
                if simulator.was_stopped(episode, horizon):
                    break
                met = {owner[index] for step in steps for index in watched.matching(step.state)}
                total = sum(step.reward for step in steps)
                if not np.isfinite(total):
                    raise InputError("The environment gave a reward that is not finite.")
                entries.append(Played(bits, sum(1 << index for index in met), total))
        return entries

    played = simulator.run(partial(play, *episode) for episode in episodes)
    return played, spent
