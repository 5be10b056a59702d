"""Measuring a gate and its baselines on fresh episodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from causaltraj.core.progress import progress_bar
from causaltraj.deploy.stored_gate import GATE, RANDOM, SPREAD, TARGET, setting_for
from causaltraj.logs.designs import FOLLOW, MUTATE, Coin, Controller, Toss
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.rollout.requests import Outcomes
from causaltraj.rollout.service import Rollouts
from causaltraj.states.gate_models import GateController, GateModel
from causaltraj.stats.paired import Gain
from causaltraj.stats.recovery import NO_BETTER, Recovery

FIRST_SETTINGS = {GATE: (0.25, 0.5, 0.75, 0.9), RANDOM: (0.3, 0.6, 0.85), SPREAD: (0.3, 0.6, 0.85)}
REFINEMENTS = {GATE: 5, RANDOM: 3, SPREAD: 3}
MAX_POINTS = 2 + sum(map(len, FIRST_SETTINGS.values())) + sum(REFINEMENTS.values())
MIN_EPISODES, MAX_EPISODES = 8, 400
NOTHING_LEARNED = (
    "Nothing was learned: the gate is not clearly better than handing steps to the default at "
    "random. Raise the budget, or name features that show when the policy is needed."
)


@dataclass(frozen=True)
class SpreadController:
    """The policy acts where its own logits or Q-values differ most."""

    threshold: float

    def start_episode(self) -> Toss:
        def toss(step: int, reading: Any, observation: Any, draw: float) -> Coin:
            return FOLLOW if reading.spread >= self.threshold else MUTATE

        return toss


def affordable_episodes(steps: float, episode_length: float) -> int:
    """For each point, so that all points together take about `steps`."""
    return int(np.clip(steps // (MAX_POINTS * episode_length), MIN_EPISODES, MAX_EPISODES))


def measure_gate(
    model: GateModel,
    rollouts: Rollouts,
    episodes: int,
    first: EpisodeSeed,
    level: float,
    progress: bool,
) -> tuple[pd.DataFrame, list[str]]:
    """The curves and notes on them. The system's abstraction is the gate's reader."""
    methods = [GATE, RANDOM, *[SPREAD] * bool(model.spread_quantiles)]
    wanted = [(GATE, 0.0), (GATE, 1.0), *((m, s) for m in methods for s in FIRST_SETTINGS[m])]
    found: dict[tuple[str, float], Outcomes] = {}
    seeds = first.episodes(episodes)
    total = episodes * (1 + REFINEMENTS[GATE])
    with progress_bar("Evaluating the gate", total, show=progress) as advance:
        for done in range(1 + REFINEMENTS[GATE]):
            controllers = [_controller(model, *point) for point in wanted]
            found.update(zip(wanted, rollouts.outcomes(controllers, seeds, advance), strict=True))
            found |= {(m, end): found[GATE, end] for m in methods for end in (0.0, 1.0)}
            recovery = Recovery(
                found[GATE, 1.0].returns, found[GATE, 0.0].returns, level, first.seed
            )
            table = _table(found, recovery, methods)
            refined = (m for m in methods if done < REFINEMENTS[m] and recovery.is_defined)
            wanted = [(m, _next_setting(table[table["method"] == m])) for m in refined]
    if not recovery.is_defined:
        return table, [NO_BETTER.format(recovery.original.mean(), recovery.default.mean())]
    return table, [] if not model.is_flat and _beats_random(found) else [NOTHING_LEARNED]


def _controller(model: GateModel, method: str, setting: float) -> Controller:
    """`setting` is the share of the learning steps in which the policy would have acted."""
    if method == SPREAD:
        return SpreadController(float(np.quantile(model.spread_quantiles, 1 - setting)))
    if method == RANDOM:
        return GateController(None, float(special.logit(setting)))
    return GateController(model, model.offset(setting))


def _next_setting(curve: pd.DataFrame) -> float:
    """The middle of the gap where the curve reaches 90%, or of a wide gap beside that."""
    settings = np.sort(curve["setting"].to_numpy())
    middles = (settings[1:] + settings[:-1]) / 2
    widths = np.diff(settings)
    crossing = int(
        np.clip(
            np.searchsorted(settings, setting_for(curve, "recovered", TARGET)) - 1,
            0,
            len(widths) - 1,
        )
    )
    return float(middles[np.argmax(widths / 5.0 ** np.abs(np.arange(len(widths)) - crossing))])


def _table(
    found: Mapping[tuple[str, float], Outcomes], recovery: Recovery, methods: Sequence[str]
) -> pd.DataFrame:
    rows = []
    for method, setting in sorted(found, key=lambda point: (methods.index(point[0]), point[1])):
        returns, steps, policy_steps = found[method, setting]
        low, high = recovery.interval(returns)
        rows.append(
            {
                "method": method,
                "steps_fraction": policy_steps.sum() / steps.sum(),
                "policy_steps": policy_steps.mean(),
                "mean_return": returns.mean(),
                "recovered": recovery.share(returns),
                "ci_low": low,
                "ci_high": high,
                "setting": setting,
            }
        )
    return pd.DataFrame(rows)


def _beats_random(found: Mapping[tuple[str, float], Outcomes]) -> bool:
    """Is the area under the gate's curve the larger, by a paired test over the episodes?"""
    areas = []
    for method in (GATE, RANDOM):
        points = [outcomes for (name, _), outcomes in found.items() if name == method]
        shares = np.array([point.policy_steps.sum() / point.steps.sum() for point in points])
        returns = np.array([point.returns for point in points])
        order = np.argsort(shares)
        areas.append(np.trapezoid(returns[order], shares[order], axis=0))
    return Gain.by_student(areas[0] - areas[1]).is_positive(0.01)
