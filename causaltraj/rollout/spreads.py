"""The undisturbed policy's signals, whose standard deviations are the unit `sd`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.moments import Moment
from causaltraj.core.types import Array
from causaltraj.edits.targets import Signal
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.requests import Episodes, Reader, Request
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.signals import flat_signals

# No option changes these episodes, so that a size in sd is the same in every verb.
FIRST = EpisodeSeed(0, Purpose.SPREADS, 0)
MIN_EPISODES, MAX_EPISODES = 16, 1000
HORIZON, STEPS = 1000, 16_000
MAX_KEPT_NUMBERS = 500_000  # of one signal in one episode


class Recording(NamedTuple):
    """Each episode's signals, as [steps, numbers]. Of large ones, only its first steps."""

    episodes: Sequence[Mapping[Signal, Array]]

    def joined(self, signal: Signal) -> Array:
        return np.concatenate([episode[signal] for episode in self.episodes])

    def spreads(self) -> dict[Signal, Array]:
        return {own: _spread(self.joined(own)) for own in self.episodes[0]}


def _spread(values: Array) -> Array:
    """Rounding must not make a constant vary."""
    values = np.ma.masked_invalid(values)
    return np.ma.filled(values.std(axis=0, dtype=float) * (values.max(0) > values.min(0)), 0)


@dataclass(frozen=True)
class SignalReader(Reader):
    signals: Sequence[Signal]  # the action last

    def columns(self, moment: Moment) -> dict[str, Any]:
        found = flat_signals(self.signals[:-1], moment.seen.arrays)
        return {str(number): values for number, values in enumerate(found.values())}

    def result(self, request: Request, episodes: Episodes, env: Any) -> dict[Signal, Array]:
        steps = episodes.steps
        columns = [*(steps[str(n)] for n in range(len(self.signals) - 1)), steps["action"]]
        return {
            own: values.reshape(-1, own.size)[: 1 + MAX_KEPT_NUMBERS // own.size].copy()
            for own, values in zip(self.signals, columns, strict=True)
        }


def record_signals(rollouts: Rollouts) -> Recording:
    system = rollouts.system.undisturbed().without_states()
    playing = rollouts.of(system)
    read = SignalReader(system.targets.signals)
    horizon = min(HORIZON, system.step_limit)
    requests = [Request(seed, horizon=horizon) for seed in FIRST.episodes(MAX_EPISODES)]
    before = playing.budget.spent
    found = _all_of(playing, requests[:MIN_EPISODES], read)
    if not any(signal.is_image for signal in read.signals):
        count = MIN_EPISODES * STEPS // (playing.budget.spent - before)
        found += _all_of(playing, requests[MIN_EPISODES:count], read)
    return Recording(found)


def _all_of(rollouts: Rollouts, requests: Sequence[Request], read: Reader) -> list[Any]:
    if len(found := rollouts.play_each(requests, read)) < len(requests):
        raise InputError(
            f"It takes up to {STEPS + HORIZON:,} steps to measure the signals' standard "
            "deviations, which the budget does not allow. Raise --budget."
        )
    return found


def measure_spreads(rollouts: Rollouts) -> None:
    """If the system's disturbances need them."""
    system = rollouts.system
    for own in (own for own in system.disturbances if own.is_in_sd):
        system.spreads.update(system.spreads or record_signals(rollouts).spreads())
        if not own.target.values(system.spreads).any():
            raise InputError(
                f"{own.target.name} does not vary under the policy, so a size in sd would change "
                "nothing. Give it in its own units."
            )
