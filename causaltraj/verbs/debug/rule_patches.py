"""Proposing patches over features: the boxes in which another action is predicted to gain most."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
from threadpoolctl import threadpool_limits

from causaltraj.core.types import Array
from causaltraj.edits.patches import Fix, Patch, Patches
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.models.advantages import Batch, Scaling, ValueModel
from causaltraj.models.mlp import HIDDEN, Trainer, updates_for
from causaltraj.models.rules import Condition, Rule, round_threshold
from causaltraj.rollout.defaults import DefaultAction
from causaltraj.rollout.service import Rollouts
from causaltraj.stats.performance import failure_cost
from causaltraj.verbs.debug.exploration import Explorer

RATE = 0.15
REFERENCE_RATE = 0.3
ROUNDS_KEPT = 2
MAX_CANDIDATES = 8
MAX_ACTIONS = 64
MAX_ROWS = 8000
MIN_TRIES = 8
BINS = 32
MAX_FEATURES = 3
# Losses first count for little, or a small region of gains would never be found. A box is kept at
# each of the later weights, since one step's gain says little of how far a patch should reach.
LOSS_WEIGHTS = (0.05, 0.25, 1.0, 5.0)
MIN_IMPROVEMENT = 1.04


class RuleProposer:
    def __init__(
        self,
        default: DefaultAction,
        n_features: int,
        within: Callable[[Rule, Patch], Patch],
        seed: int,
    ) -> None:
        self._space = default.space
        self._has_reference = default.policy is not None
        self._n_features = n_features
        self._within = within
        self._rng = np.random.default_rng(seed)
        self._rounds: deque[Batch] = deque(maxlen=ROUNDS_KEPT)
        self._models: tuple[Scaling, ValueModel, Trainer] | None = None

    def explore(
        self, rollouts: Rollouts, stream: EpisodeSeed, patches: Patches, steps: int
    ) -> None:
        explorer = Explorer(patches, REFERENCE_RATE if self._has_reference else RATE)
        length = self._rounds[-1].episode_length if self._rounds else 300
        self._rounds.append(rollouts.play_steps(explorer, stream, max(1, steps), length))

    def propose(self, patches: Patches) -> list[Fix]:
        played = Batch.joined(self._rounds)
        played = played._replace(
            reward=played.reward - failure_cost(played.returns()) * played.failed
        )
        latest = self._rounds[-1]
        with threadpool_limits(1):
            gains = self._gains(played)[-len(latest.last) :]
        scored: dict[Patch, float] = {}
        for own, better, rows, gain, is_tried in self._pairs(latest, gains):
            sample = self._rng.permutation(rows)[:MAX_ROWS]
            values = latest.inputs[:, : self._n_features]
            for rule in _boxes(values[sample].astype(float), gain[sample]):
                inside = rows[rule.holds_in(values[rows])]
                if is_tried[inside].sum() >= MIN_TRIES and (total := gain[inside].sum()) > 0:
                    scored[self._within(rule, Patch("", own, better))] = total
        new = (
            p
            for p in sorted(scored, key=scored.__getitem__, reverse=True)
            if p not in patches.patches
        )
        return [(patch,) for patch in islice(new, MAX_CANDIDATES)]

    def _alternatives(self) -> list[int | None]:
        return (
            [None] if self._has_reference else [*range(self._space.low[0], self._space.high[0] + 1)]
        )

    def _gains(self, played: Batch) -> Array:
        """[steps, alternatives] The advantage of each over the patched policy's action."""
        width = played.inputs.shape[1]
        alternatives = self._alternatives()
        self._models = self._models or (
            Scaling(played.inputs),
            ValueModel(width, 0, self._rng),
            Trainer([width, *HIDDEN, 1 + len(alternatives)], self._rng),
        )
        scaling, values, effects = self._models
        inputs = scaling(played.inputs)
        updates = 2 * updates_for(len(self._rounds[-1].last))
        advantage = values.advantages(played, inputs, updates)[0]
        if self._has_reference:
            changes = (played.propensity - played.followed)[:, None]
        else:
            taken, current = (
                a[:, None] == alternatives for a in (played.action, played.policy_action)
            )
            changes = taken * 1.0 - current
        regressors = np.column_stack([np.ones(len(inputs)), changes])
        slopes = effects.fit_slopes(
            inputs, regressors, advantage / (advantage.std() or 1), updates
        )[:, 1:]
        if self._has_reference:
            return slopes * (played.propensity > 0)[:, None]
        return slopes - slopes[current][:, None]

    def _pairs(
        self, played: Batch, gains: Array
    ) -> Iterator[tuple[int | None, int | None, Array, Array, Array]]:
        """Per own action and alternative: the rows, each step's gain, and where it was tried."""
        for own in np.unique(played.own_action).tolist() if self._space.is_discrete else [None]:
            rows = (
                np.flatnonzero(played.own_action == own)
                if own is not None
                else np.arange(len(gains))
            )
            for better, gain in zip(self._alternatives(), gains.T, strict=True):
                if better is None:
                    yield own, better, rows, gain, ~played.followed
                elif better != own:
                    yield own, better, rows, gain, played.action == better


def _boxes(values: Array, gain: Array) -> Iterator[Rule]:
    """Boxes with a large sum of gains, found by moving one feature's range at a time."""
    cuts = np.quantile(values, np.arange(1, BINS) / BINS, axis=0, method="lower").T
    bins = np.array([own.searchsorted(column) for own, column in zip(cuts, values.T, strict=True)])
    ranges: dict[int, tuple[int, int]] = {}

    def within(skipped: int) -> Array:
        sides = [(bins[f] >= a) & (bins[f] < b) for f, (a, b) in ranges.items() if f != skipped]
        return np.all([np.ones(len(gain), bool), *sides], axis=0)

    for weight in LOSS_WEIGHTS if len(bins) else ():
        weighted = np.where(gain > 0, gain, weight * gain)
        for _ in range(3 * MAX_FEATURES):
            inside = within(-1)
            moves = []
            for feature in ranges if len(ranges) == MAX_FEATURES else range(len(bins)):
                rows = within(feature) if feature in ranges else inside
                total, span = _best_span(np.bincount(bins[feature][rows], weighted[rows], BINS))
                # One more condition must earn its place in the rule.
                moves.append((total / (1 if feature in ranges else MIN_IMPROVEMENT), feature, span))
            total, feature, span = max(moves)
            if total <= max(weighted[inside].sum(), 0) * (1 + 1e-6):
                break
            ranges[feature] = span
        if weight > LOSS_WEIGHTS[0]:
            found = (_bound(f, values[within(f), f], cuts[f], *ranges[f]) for f in sorted(ranges))
            yield Rule(tuple(bound for bound in found if np.isfinite(bound[1:]).any()))


def _best_span(sums: Array) -> tuple[float, tuple[int, int]]:
    """The run of bins with the largest sum. It stays open at an end where closing gains little."""
    totals = np.r_[0, np.cumsum(sums)]
    spans = np.triu(totals[None] - totals[:, None])
    closed_ends = (np.arange(BINS + 1) > 0)[:, None] * 1 + (np.arange(BINS + 1) < BINS)
    first, end = np.unravel_index((spans / 1.02**closed_ends).argmax(), spans.shape)
    return float(spans[first, end]), (int(first), int(end))


def _bound(feature: int, values: Array, cuts: Array, first: int, end: int) -> Condition:
    """In round numbers. A side that excludes none of the `values` is left open."""
    low, high = np.r_[-math.inf, cuts, math.inf][[first, end]].tolist()
    low = round_threshold(values[values <= high], low) if (values <= low).any() else -math.inf
    high = round_threshold(values[values > low], high) if (values > high).any() else math.inf
    return Condition(feature, low, high)
