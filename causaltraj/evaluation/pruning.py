"""Pruned policies as controllers, each played at most once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from causaltraj.core.types import Array
from causaltraj.evaluation.recovery import Recovery
from causaltraj.evaluation.trials import Memo, Outcome, Outcomes, Trials
from causaltraj.logs.designs import FOLLOW, MUTATE, Controller, Toss
from causaltraj.logs.log import Log
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.rollout.engine import Playing, Simulator, Step
from causaltraj.rollout.envs.grids import grid_world
from causaltraj.rollout.workers import Runner

# A set of kept states is an integer with one bit per state of the log, set where the policy
# acts. Bit 0 stands for all states that the log never saw.
UNSEEN = 0
EVERYWHERE, NOWHERE = -1, 0


def kept_bits(positions: Array, n_states: int) -> int:
    flags = np.zeros(n_states + 1, bool)
    flags[positions] = True
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


@dataclass(frozen=True, eq=False)
class KeptStates:
    position: Mapping[str, int]  # each state's bit
    bits: int

    @cached_property
    def _flags(self) -> bytes:
        size = len(self.position)
        packed = (self.bits & ((2 << size) - 1)).to_bytes(size // 8 + 1, "little")
        return np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little").tobytes()

    def start_episode(self) -> Toss:
        coins, flags, place = (MUTATE, FOLLOW), self._flags, self.position.get
        return lambda step, state, observation, draw: coins[flags[place(state, UNSEEN)]]


class SameStatesMemo(Memo):
    """Two pruned policies that agree on every state of an episode play the very same episode."""

    def __init__(self) -> None:
        self._played: list[tuple[int, int, Outcome]] = []

    def recall(self, controller: KeptStates) -> Outcome | None:
        bits = controller.bits
        return next((o for other, visited, o in self._played if not (bits ^ other) & visited), None)

    def note(self, controller: KeptStates, steps: Sequence[Step], outcome: Outcome) -> None:
        visited = {controller.position.get(state, UNSEEN) for state in {s.state for s in steps}}
        self._played.append((controller.bits, sum(1 << bit for bit in visited), outcome))


class Pruning:
    """The outcomes of a log's pruned policies, by their kept states."""

    def __init__(self, log: Log, runner: Runner, episodes: int, seed: int) -> None:
        # An episode then depends only on its seed and on where the policy acts.
        repeatable = runner.simulator.is_pure and log.setup.reproducible.policy
        first = log.setup.evaluation_seed(seed)
        self.trials = Trials(runner, first, SameStatesMemo if repeatable else Memo)
        self.position = {state: index for index, state in enumerate(log.rows.keys, 1)}
        self.episodes = episodes
        self.outcomes: dict[int, Outcomes] = {}

    def measure(self, policies: Sequence[int], advance: Callable[[int], None]) -> None:
        new = [kept for kept in dict.fromkeys(policies) if kept not in self.outcomes]
        controllers = [KeptStates(self.position, kept) for kept in new]
        found = self.trials.play(controllers, range(self.episodes), advance)
        self.outcomes.update(zip(new, found, strict=True))

    def recovery(self, level: float, seed: int) -> Recovery:
        ends = self.outcomes[EVERYWHERE].returns, self.outcomes[NOWHERE].returns
        return Recovery(*ends, level, seed)

    def example(self, kept: int) -> dict[str, Any] | None:
        """In a grid world, one episode played by the original and by the pruned policy.

        It is the one whose return and share of policy steps are nearest to those of all.
        """
        returns, steps, policy_steps = self.outcomes[kept]
        figures = (
            (returns, returns.mean()),
            (policy_steps / steps, policy_steps.sum() / steps.sum()),
        )
        distance = sum(np.abs(own - overall) / (own.std() or 1) for own, overall in figures)
        seed = self.trials.first.numbered(int(np.argmin(distance)))
        simulator = self.trials.runner.simulator
        controllers = (KeptStates(self.position, bits) for bits in (EVERYWHERE, kept))
        original, pruned = simulator.run(partial(_path, simulator, seed, c) for c in controllers)
        return original and {"original": original, "pruned": pruned}


def _path(simulator: Simulator, seed: EpisodeSeed, controller: Controller, env: Any) -> Playing:
    grid, core = grid_world(env), env.unwrapped
    if grid is None:
        return None
    layouts: list[str] = []
    cells: list[list[int]] = []

    def observe(*_: Any) -> None:
        if not cells:
            layouts.append(grid.layout(core))
        cells.append([int(value) for value in grid.pose(core)[:2]])

    toss = controller.start_episode()
    steps = (yield from simulator.play(env, seed, toss, observe=observe, lazy=True)).steps
    observe()
    return {
        "layout": layouts[0],
        "cells": cells,
        "followed": [int(step.followed) for step in steps],
        "return": sum(step.reward for step in steps),
    }
