"""Measuring a gate and its baselines on fresh episodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from causaltraj.core.moments import Control, Controller, Decision
from causaltraj.core.progress import progress_bar
from causaltraj.core.text import told_apart
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.rollout.service import Rollouts
from causaltraj.states.gate_models import GateController, GateModel, spreads
from causaltraj.stats.paired import Gain
from causaltraj.stats.recovery import NO_BETTER, Recovery
from causaltraj.trials.guard import Guard
from causaltraj.trials.result import TrialResult
from causaltraj.verbs.regularize.gate import SAFE, TARGET, Chosen, setting_for
from causaltraj.verbs.regularize.view import GATE, RANDOM, SPREAD

FIRST_SETTINGS = {GATE: (0.25, 0.5, 0.75, 0.9), RANDOM: (0.3, 0.6, 0.85), SPREAD: (0.3, 0.6, 0.85)}
REFINEMENTS = {GATE: 5, RANDOM: 3, SPREAD: 3}
# The ends and two points near 90% get three times a point's episodes. The last test gets twice.
FOCUS, FOCUS_POINTS, FINAL = 3, 2, 2
CURVE_POINTS = sum(map(len, FIRST_SETTINGS.values())) + sum(REFINEMENTS.values())
MAX_POINTS = CURVE_POINTS + FOCUS * (2 + FOCUS_POINTS) + 2 * FINAL  # in a point's episodes
MIN_EPISODES, MAX_EPISODES = 8, 400
NOTHING_LEARNED = (
    "Nothing was learned: the gate is not clearly better than handing steps to the default at "
    "random. Raise the budget, or name features that show when the policy is needed."
)

Point = tuple[str, float]  # a method and its setting


@dataclass(frozen=True)
class SpreadController:
    """The policy acts where its own logits or Q-values differ most."""

    threshold: float

    @staticmethod
    def control(controllers: Sequence["SpreadController"]) -> Control:
        thresholds = np.array([own.threshold for own in controllers])
        return lambda moment, players: Decision(spreads(moment) >= thresholds[players])


def affordable_episodes(steps: float, episode_length: float) -> int:
    """For each point, so that all points together take about `steps`."""
    return int(np.clip(steps // (MAX_POINTS * episode_length), MIN_EPISODES, MAX_EPISODES))


class Measured(NamedTuple):
    table: pd.DataFrame
    chosen: Chosen
    warnings: list[str]
    notes: Sequence[str] = ()


def measure_gate(
    model: GateModel,
    rollouts: Rollouts,
    episodes: int,
    first: EpisodeSeed,
    level: float,
    progress: bool,
) -> Measured:
    """The system's abstraction is the gate's reader."""
    methods = [GATE, RANDOM, *[SPREAD] * bool(model.spread_quantiles)]
    found: dict[Point, Outcomes] = {}
    # The curves and the choice of a setting take other resets than its measurement does.
    choosing = first.stream(Purpose.CONFIRMATION)

    def play(points: Sequence[Point], seeds: Sequence[EpisodeSeed]) -> list[Outcomes]:
        return rollouts.outcomes([_controller(model, *point) for point in points], seeds, advance)

    def gate_setting() -> float:
        table = _table(found, recovery, methods)
        return setting_for(table[table["method"] == GATE], SAFE, TARGET)

    total = episodes * (1 + REFINEMENTS[GATE] + FOCUS * (1 + FOCUS_POINTS) + FINAL)
    with progress_bar("Evaluating the gate", total, show=progress) as advance:
        many = choosing.episodes(FOCUS * episodes)
        default, own = play([(GATE, 0.0), (GATE, 1.0)], many)
        found |= {(m, end): o for m in methods for end, o in ((0.0, default), (1.0, own))}
        recovery = Recovery(own.returns, default.returns, level, first.seed)
        is_defined = recovery.is_defined and recovery.of_first(episodes).is_defined
        wanted = [(m, s) for m in methods for s in FIRST_SETTINGS[m]]
        for done in range(1 + REFINEMENTS[GATE]):
            found.update(zip(wanted, play(wanted, many[:episodes]), strict=True))
            table = _table(found, recovery, methods)
            refined = (m for m in methods if done < REFINEMENTS[m] and is_defined)
            wanted = [(m, _next_setting(table[table["method"] == m])) for m in refined]
        if not is_defined:
            notes = [NO_BETTER.format(*told_apart(own.returns.mean(), default.returns.mean()))]
            return Measured(table, Chosen(), notes)
        has_learned = not model.is_flat and _beats_random(found, episodes)
        for _ in range(FOCUS_POINTS):
            point = GATE, gate_setting()
            (found[point],) = play([point], many)
        fresh = first.stream(Purpose.MEASUREMENT).episodes(FINAL * episodes)
        before, after = play([(GATE, 1.0), (GATE, gate_setting())], fresh)
    share = float(after.policy_steps.sum() / after.steps.sum())
    result = TrialResult(before, after, fresh, Guard.of(rollouts, first, default))
    return Measured(
        _table(found, recovery, methods),
        Chosen(
            *result.performances(level),
            share,
            *(float(own.policy_steps.mean()) for own in (before, after)),
        ),
        [NOTHING_LEARNED] * (not has_learned),
        [result.guard_sentence("The regularized policy", False), *result.watch.sentences()],
    )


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
    found: Mapping[Point, Outcomes], recovery: Recovery, methods: Sequence[str]
) -> pd.DataFrame:
    on_first = cache(recovery.of_first)
    rows = []
    for method, setting in sorted(found, key=lambda point: (methods.index(point[0]), point[1])):
        outcomes = found[method, setting]
        returns, steps, policy_steps = outcomes.returns, outcomes.steps, outcomes.policy_steps
        paired = on_first(len(returns))
        low, high = paired.interval(returns)
        rows.append(
            {
                "method": method,
                "steps_fraction": policy_steps.sum() / steps.sum(),
                "policy_steps": policy_steps.mean(),
                "mean_return": returns.mean(),
                "recovered": paired.share(returns),
                "ci_low": low,
                "ci_high": high,
                "setting": setting,
                "episodes": len(returns),
                SAFE: (paired.share if setting in (0, 1) else paired.safe_share)(returns),
                **outcomes.performance(recovery.level).bounds_and_failures(),
            }
        )
    return pd.DataFrame(rows)


def _beats_random(found: Mapping[Point, Outcomes], episodes: int) -> bool:
    """Is the area under the gate's curve the larger, by a paired test over the episodes?"""
    areas = []
    for method in (GATE, RANDOM):
        points = [
            outcomes.first(episodes) for (name, _), outcomes in found.items() if name == method
        ]
        shares = np.array([point.policy_steps.sum() / point.steps.sum() for point in points])
        returns = np.array([point.returns for point in points])
        order = np.argsort(shares)
        areas.append(np.trapezoid(returns[order], shares[order], axis=0))
    return Gain.by_student(areas[0] - areas[1]).is_positive(0.01)
