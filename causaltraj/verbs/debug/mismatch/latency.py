"""Predicting a delay away: the policy is shown the observation that its action will meet."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from causaltraj.core.text import counted
from causaltraj.core.types import Array
from causaltraj.edits.disturbances import DELAY, NOISE, Disturbance
from causaltraj.edits.edits import Edit
from causaltraj.edits.patches import Patch, Patches
from causaltraj.edits.targets import ACTION
from causaltraj.edits.wiring import PREDICT, coded_actions, idle_action
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.models.mlp import MLP, Trainer
from causaltraj.rollout.numbers import Numbers, with_verb
from causaltraj.rollout.requests import Request
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import System
from causaltraj.verbs.debug.mismatch.experiment import InputReader, half_ranges

HIDDEN, RATE, UPDATES = (192, 192), 3e-3, 4000
RIDGE = 1e-4
ACTION_NOISE, RANDOM_CHANCE = 0.08, 0.1  # of half the range; and of a choice
REFITS, MAX_STEPS = 3, 30_000  # the latter of each fit's new episodes
HORIZON = 300  # Short episodes buy more starts.

Episode = tuple[Array, Array]  # [steps, inputs], and [steps, coded actions]


def given_lags(system: System, inputs: Numbers) -> Array:
    """By input, its own delay and that which all actions share."""
    lags = np.zeros(len(inputs))
    of_actions = np.zeros(len(system.default.space.low))
    for own in (own for own in system.disturbances if own.kind == DELAY):
        if own.target.is_action:
            of_actions[own.target.spans[0].columns] += own.size
        else:
            lags += own.size * inputs.flags(own.target.spans)
    return (lags + of_actions.min()).astype(int)


def delay_words(lags: Array, inputs: Numbers) -> str:
    if (lags == np.median(lags)).mean() > 2 / 3 and np.median(lags):
        steps = counted(int(np.median(lags)), "step")
        return f"the actions, or else all inputs, are {steps} late here"
    late = (
        (inputs.words(np.flatnonzero(lags == lag)), lag) for lag in sorted({*lags.tolist()} - {0})
    )
    return "; ".join(f"{with_verb(name)} {counted(lag, 'step')} late here" for name, lag in late)


class Predictor:
    """A linear fit, and a network for what that leaves. Each fit goes on from the last."""

    def __init__(self, inputs: Numbers, lags: Array, seed: int) -> None:
        self._inputs = inputs
        self._space = inputs.system.default.space
        self._lags = lags
        self._columns = np.flatnonzero(lags)
        self._known: list[Array] = []
        self._wanted: list[Array] = []
        self._rng = np.random.default_rng(seed)

    def add_timely(self, episodes: Sequence[Episode]) -> None:
        """From a simulator without the delay, which is put in afterwards."""
        for inputs, actions in episodes:
            steps = np.arange(len(inputs))[:, None]
            late = np.take_along_axis(inputs, np.maximum(steps - self._lags, 0), 0)
            self._add(late, actions, inputs)

    def add_late(self, episodes: Sequence[Episode]) -> None:
        """From the simulator with it, where each input shows its wanted value so much later."""
        for inputs, actions in episodes:
            steps = np.arange(len(inputs) - self._lags.max())[:, None]
            self._add(
                inputs[: len(steps)], actions, np.take_along_axis(inputs, steps + self._lags, 0)
            )

    def _add(self, inputs: Array, actions: Array, wanted: Array) -> None:
        depth = self._lags.max()
        padded = np.r_[np.tile(idle_action(self._space), (depth, 1)), actions]
        pending = [padded[start : start + len(inputs)] for start in range(depth)]
        self._known.append(np.hstack([inputs, *pending]))
        self._wanted.append(wanted[:, self._columns])

    def edit(self, finding: str) -> Edit | None:
        """None without enough steps to fit."""
        known, wanted = (np.nan_to_num(np.concatenate(own)) for own in (self._known, self._wanted))
        if len(known) < 2 * known.shape[1]:
            return None
        centre, spread = known.mean(axis=0), known.std(axis=0)
        weights = np.where(spread > 1e-9, 1 / np.maximum(spread, 1e-9), 0)
        scaled = (known - centre) * weights
        normal = scaled.T @ scaled + RIDGE * len(known) * np.eye(len(centre))
        mean = wanted.mean(axis=0)
        slopes = np.linalg.solve(normal, scaled.T @ (wanted - mean))
        left = wanted - mean - scaled @ slopes
        unit = np.sqrt(left.std(axis=0) * wanted.std(axis=0)) + 1e-12
        trainer = Trainer([len(centre), *HIDDEN, len(mean)], self._rng)
        trainer.fit_targets(
            scaled.astype(np.float32), left / unit, min(UPDATES, len(known) // 4), RATE
        )
        networks = (
            _in_own_units([(slopes, mean)], centre, weights, 1),
            _in_own_units(list(trainer.network.layers), centre, weights, unit),
        )
        edit = self._inputs.edit(PREDICT, self._columns, self._lags[self._columns], finding)
        texts = tuple(json.dumps(own.to_data()) for own in networks)
        return edit._replace(wiring=edit.wiring and edit.wiring._replace(networks=texts))


def _in_own_units(
    layers: list[tuple[Array, Array]], centre: Array, weights: Array, unit: Array | float
) -> MLP:
    first = layers[0][0] * weights[:, None]
    layers[0] = first, layers[0][1] - centre @ first
    layers[-1] = layers[-1][0] * unit, layers[-1][1] * unit
    return MLP(tuple(layers))


def episodes_of(
    rollouts: Rollouts,
    inputs: Numbers,
    patches: Sequence[Patch],
    seeds: Iterator[EpisodeSeed],
    steps: float,
    is_noisy: bool,
) -> list[tuple[Array, ...]]:
    """As `InputReader` gives them. Noise on the actions shows what each of them does."""
    system = rollouts.system
    space = system.default.space
    size = ACTION_NOISE * float(half_ranges(space).min()) if space.is_continuous else RANDOM_CHANCE
    noise = [Disturbance(NOISE, system.targets.named(ACTION), size)] * is_noisy
    controller = Patches(patches, space, system.default.masked)
    requests = (
        Request(seed, controller, horizon=HORIZON, disturbances=noise)
        for seed in islice(seeds, MAX_STEPS)
    )
    return rollouts.play_each(requests, InputReader(inputs.layout), min(steps, MAX_STEPS))


def timely_episodes(
    rollouts: Rollouts, inputs: Numbers, seeds: Iterator[EpisodeSeed], steps: float
) -> list[Episode]:
    space = rollouts.system.default.space
    found = episodes_of(rollouts, inputs, (), seeds, steps, is_noisy=True)
    return [(seen, coded_actions(applied, space)) for seen, _, applied in found]
