"""The same randomized experiment in any simulator: a few random actions after each reset."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from causaltraj.core.moments import Moment
from causaltraj.core.types import Array
from causaltraj.edits.wiring import coded_actions, flat_inputs
from causaltraj.logs.observations import Keys
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.policies.actions import ActionSpace
from causaltraj.rollout.requests import APPLIED, Episodes, Reader, Request
from causaltraj.rollout.service import Rollouts
from causaltraj.verbs.debug.mismatch.responses import Runs

STEPS = 10
# Of half the range. Actions of one size could all fall into a dead zone.
LEAST, MOST = 0.25, 0.75


@dataclass(frozen=True)
class InputReader(Reader):
    """Gives an episode's [steps, inputs], and its actions: the policy's, and those that arrived."""

    layout: Sequence[Keys]
    kept = ("followed", APPLIED)

    def columns(self, moment: Moment) -> dict[str, Any]:
        return {"inputs": flat_inputs(moment.seen.arrays, self.layout), "own": moment.own}

    def result(self, request: Request, episodes: Episodes, env: Any) -> tuple[Array, ...]:
        steps = episodes.steps
        return steps["inputs"].astype(float), steps["own"], steps[APPLIED]


def random_actions(space: ActionSpace, runs: int, rng: np.random.Generator) -> Array:
    """[runs, steps, ...] They are alike under any change of order or sign."""
    draws = rng.random((runs * STEPS, len(space.low)))
    if space.is_continuous:
        sizes = rng.choice([-1, 1], draws.shape) * (LEAST + (MOST - LEAST) * draws)
        draws = (1 + sizes) / 2
    return space.uniform(draws).reshape(runs, STEPS, *space.shape)


def half_ranges(space: ActionSpace) -> Array:
    return np.maximum(np.subtract(space.high, space.low) / 2, 1e-12)


def runs_of(inputs: Sequence[Array], actions: Array, space: ActionSpace) -> Runs:
    """From each run's observations, which may end early."""
    padded = np.full((len(inputs), STEPS + 1, inputs[0].shape[1]), np.nan)
    for row, own in zip(padded, inputs, strict=True):
        row[: len(own)] = own[: STEPS + 1]
    coded = coded_actions(actions[: len(inputs)], space).reshape(len(inputs), STEPS, -1)
    if space.is_discrete:
        return Runs(padded, coded - 1 / coded.shape[2])
    return Runs(padded, (coded - space.low) / half_ranges(space) - 1)


def starts_of(episodes: Sequence[Array], space: ActionSpace) -> Runs:
    """Runs that stand still at these episodes' first observations."""
    still = [own[:1].repeat(STEPS + 1, 0) for own in episodes]
    return runs_of(still, space.lowest(len(still) * STEPS).reshape(len(still), STEPS, -1), space)


def play_runs(
    rollouts: Rollouts, layout: Sequence[Keys], actions: Array, seeds: Iterator[EpisodeSeed]
) -> Runs:
    system = rollouts.system
    space = system.default.space
    requests = [
        Request(seed, prefix=space.rows(np.r_[own, own[-1:]]), horizon=STEPS + 1)
        for own, seed in zip(actions, seeds, strict=False)
    ]
    found = rollouts.of(system.without_states().without_policy()).play(
        requests, InputReader(layout)
    )
    return runs_of([inputs for inputs, *_ in found], actions, space)
