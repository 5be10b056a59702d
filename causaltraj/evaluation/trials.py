"""Playing pruned policies on shared evaluation episodes, each policy at most once."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from causaltraj.logs.schema import Array
from causaltraj.rollout.engine import Playing, Simulator
from causaltraj.rollout.grids import grid_world
from causaltraj.rollout.streams import EpisodeSeed, Purpose
from causaltraj.rollout.workers import Runner

# A pruned policy is an integer with one bit per state of the log, set where the policy acts.
# Bit 0 stands for all states that the log never saw.
UNSEEN = 0
EVERYWHERE, NOWHERE = -1, 0
EPISODES_PER_TASK = 10


class Outcomes(NamedTuple):
    """Each has one entry per evaluation episode."""

    returns: Array
    steps: Array
    policy_steps: Array


def kept_bits(positions: Array, n_states: int) -> int:
    flags = np.zeros(n_states + 1, bool)
    flags[positions] = True
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


class Trials:
    def __init__(
        self, runner: Runner, states: Sequence[str], episodes: int, seed: int, repeatable: bool
    ) -> None:
        """If `repeatable`, an episode depends only on its seed and on where the policy acts."""
        self.runner, self.episodes = runner, episodes
        self.position = {state: index for index, state in enumerate(states, 1)}
        self._play = partial(_play_all, self.position, seed, repeatable)
        self._seed = seed
        self.outcomes: dict[int, Outcomes] = {}
        self.simulated_steps = 0

    def measure(self, policies: Sequence[int], advance: Callable[[int], None]) -> None:
        new = [kept for kept in dict.fromkeys(policies) if kept not in self.outcomes]
        starts = range(0, self.episodes, EPISODES_PER_TASK)
        spans = [range(start, min(start + EPISODES_PER_TASK, self.episodes)) for start in starts]
        blocks = []
        for block, steps in self.runner.map(partial(self._play, new, span) for span in spans):
            blocks.append(block)
            self.simulated_steps += steps
            advance(len(block))
        for index, kept in enumerate(new):
            self.outcomes[kept] = Outcomes(*np.concatenate([b[:, index] for b in blocks]).T)

    def example(self, kept: int) -> dict[str, Any] | None:
        """In a grid world, one episode played by the original and by the pruned policy.

        Of the episodes with a default step, it is the one with the median return.
        """
        returns, steps, policy_steps = self.outcomes[kept]
        order = np.argsort(returns, kind="stable")
        if (policy_steps < steps).any():
            order = order[(policy_steps < steps)[order]]
        number = int(order[len(order) // 2])
        seed, simulator = EpisodeSeed(self._seed, Purpose.EVALUATION, number), self.runner.simulator
        jobs = (
            partial(_path, simulator, seed, _rule(self.position, k)) for k in (EVERYWHERE, kept)
        )
        original, pruned = simulator.run(jobs)
        return original and {"original": original, "pruned": pruned}


def _rule(position: Mapping[str, int], kept: int) -> Callable[[str, float], bool]:
    bits = (kept & ((2 << len(position)) - 1)).to_bytes(len(position) // 8 + 1, "little")
    flags = np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little").tobytes()
    return lambda state, draw: flags[position.get(state, UNSEEN)] == 1


def _play_all(
    position: Mapping[str, int],
    seed: int,
    repeatable: bool,
    policies: Sequence[int],
    numbers: range,
    simulator: Simulator,
) -> tuple[Array, int]:
    """[episodes, policies, 3] outcomes, and the steps that were simulated for them."""
    rules, simulated = [_rule(position, kept) for kept in policies], 0

    def play(start: EpisodeSeed, env: Any) -> Playing:
        nonlocal simulated
        outcomes = []
        earlier: list[tuple[int, int, tuple[float, int, int]]] = []
        for kept, rule in zip(policies, rules, strict=True):
            # Two policies that agree on every state of an episode play the very same episode.
            same = (found for other, visited, found in earlier if not (kept ^ other) & visited)
            outcome = next(same, None)
            if outcome is None:
                steps = (yield from simulator.play(env, start, rule, lazy=True)).steps
                states, followed, rewards, _, _ = zip(*steps, strict=True)
                outcome = sum(rewards), len(steps), sum(followed)
                simulated += len(steps)
                if repeatable:
                    bits = {position.get(state, UNSEEN) for state in set(states)}
                    earlier.append((kept, sum(1 << bit for bit in bits), outcome))
            outcomes.append(outcome)
        return outcomes

    jobs = (partial(play, EpisodeSeed(seed, Purpose.EVALUATION, number)) for number in numbers)
    return np.array(simulator.run(jobs), float), simulated


def _path(simulator: Simulator, seed: EpisodeSeed, rule: Any, env: Any) -> Playing:
    grid, core = grid_world(env), env.unwrapped
    if grid is None:
        return None
    layouts: list[str] = []
    cells: list[list[int]] = []

    def observe(*_: Any) -> None:
        if not cells:
            layouts.append(grid.layout(core))
        cells.append([int(value) for value in grid.pose(core)[:2]])

    steps = (yield from simulator.play(env, seed, rule, observe=observe, lazy=True)).steps
    observe()
    return {
        "layout": layouts[0],
        "cells": cells,
        "followed": [int(step[1]) for step in steps],
        "return": sum(step[2] for step in steps),
    }
