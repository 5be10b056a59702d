"""Proposing patches over features: the boxes in which another action is predicted to gain most."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
from threadpoolctl import threadpool_limits

from causaltraj.core.types import Array
from causaltraj.learning.exploration import Explorer
from causaltraj.learning.play import Player, Round
from causaltraj.learning.rule_fitting import round_threshold
from causaltraj.learning.training import HIDDEN, Trainer, updates_for
from causaltraj.learning.values import Scaling, ValueModel
from causaltraj.rollout.defaults import DefaultAction
from causaltraj.states.patches import Fix, Patch, Patches
from causaltraj.states.rules import rule_text

RATE, REFERENCE_RATE = 0.15, 0.3
ROUNDS_KEPT, MOST_CANDIDATES, MOST_ROWS, LEAST_TRIES = 2, 8, 8000, 8
BINS, MOST_FEATURES = 32, 3
# Losses first count for little, or a small region of gains would never be found. A box is kept at
# each of the later weights, since one step's gain says little of how far a patch should reach.
LOSS_WEIGHTS = (0.05, 0.25, 1.0, 5.0)
LEAST_IMPROVEMENT = 1.04


class RuleProposer:
    def __init__(self, default: DefaultAction, names: Sequence[str], seed: int) -> None:
        self._space, self._has_reference = default.space, default.policy is not None
        self._names, self._rng = names, np.random.default_rng(seed)
        self._rounds: deque[Round] = deque(maxlen=ROUNDS_KEPT)
        self._models: tuple[Scaling, ValueModel, Trainer] | None = None

    def explore(self, player: Player, patches: Patches, steps: int) -> None:
        explorer = Explorer(patches, REFERENCE_RATE if self._has_reference else RATE)
        length = self._rounds[-1].episode_length if self._rounds else 300
        self._rounds.append(player.play(explorer, max(1, steps), length))

    def propose(self, patches: Patches) -> list[Fix]:
        played, latest = Round.joined(self._rounds), self._rounds[-1]
        with threadpool_limits(1):
            gains = self._gains(played)[-len(latest.last) :]
        scored: dict[Patch, float] = {}
        for own, better, rows, gain, is_tried in self._pairs(latest, gains):
            sample = self._rng.permutation(rows)[:MOST_ROWS]
            values = latest.inputs[:, : len(self._names)]
            for bounds in _boxes(values[sample].astype(float), gain[sample]):
                inside = rows[_inside(values[rows], bounds)]
                if is_tried[inside].sum() >= LEAST_TRIES and (total := gain[inside].sum()) > 0:
                    words = rule_text({self._names[f]: (low, high) for f, low, high in bounds})
                    scored[Patch(words, own, better, bounds)] = total
        new = (
            p
            for p in sorted(scored, key=scored.__getitem__, reverse=True)
            if p not in patches.patches
        )
        return [(patch,) for patch in islice(new, MOST_CANDIDATES)]

    def _alternatives(self) -> list[int | None]:
        return (
            [None] if self._has_reference else [*range(self._space.low[0], self._space.high[0] + 1)]
        )

    def _gains(self, played: Round) -> Array:
        """[steps, alternatives] The advantage of each over the patched policy's action."""
        width, alternatives = played.inputs.shape[1], self._alternatives()
        self._models = self._models or (
            Scaling(played.inputs),
            ValueModel(width, 0, self._rng),
            Trainer([width, *HIDDEN, 1 + len(alternatives)], self._rng),
        )
        scaling, values, effects = self._models
        inputs, updates = scaling(played.inputs), 2 * updates_for(len(self._rounds[-1].last))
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
        self, played: Round, gains: Array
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


def _inside(values: Array, bounds: Sequence[tuple[int, float, float]]) -> Array:
    inside = np.ones(len(values), bool)
    for feature, low, high in bounds:
        inside &= (values[:, feature].astype(float) > low) & (
            values[:, feature].astype(float) <= high
        )
    return inside


def _boxes(values: Array, gain: Array) -> Iterator[tuple[tuple[int, float, float], ...]]:
    """Boxes with a large sum of gains, found by moving one feature's range at a time."""
    cuts = np.quantile(values, np.arange(1, BINS) / BINS, axis=0, method="lower").T
    bins = np.array([own.searchsorted(column) for own, column in zip(cuts, values.T, strict=True)])
    ranges: dict[int, tuple[int, int]] = {}

    def within(skipped: int) -> Array:
        sides = [(bins[f] >= a) & (bins[f] < b) for f, (a, b) in ranges.items() if f != skipped]
        return np.all([np.ones(len(gain), bool), *sides], axis=0)

    for weight in LOSS_WEIGHTS if len(bins) else ():
        weighted = np.where(gain > 0, gain, weight * gain)
        for _ in range(3 * MOST_FEATURES):
            inside = within(-1)
            moves = []
            for feature in ranges if len(ranges) == MOST_FEATURES else range(len(bins)):
                rows = within(feature) if feature in ranges else inside
                total, span = _best_span(np.bincount(bins[feature][rows], weighted[rows], BINS))
                # One more condition must earn its place in the rule.
                moves.append(
                    (total / (1 if feature in ranges else LEAST_IMPROVEMENT), feature, span)
                )
            total, feature, span = max(moves)
            if total <= max(weighted[inside].sum(), 0) * (1 + 1e-6):
                break
            ranges[feature] = span
        if weight > LOSS_WEIGHTS[0]:
            found = (_bound(f, values[within(f), f], cuts[f], *ranges[f]) for f in sorted(ranges))
            yield tuple(bound for bound in found if np.isfinite(bound[1:]).any())


def _best_span(sums: Array) -> tuple[float, tuple[int, int]]:
    """The run of bins with the largest sum. It stays open at an end where closing gains little."""
    totals = np.r_[0, np.cumsum(sums)]
    spans = np.triu(totals[None] - totals[:, None])
    closed_ends = (np.arange(BINS + 1) > 0)[:, None] * 1 + (np.arange(BINS + 1) < BINS)
    first, end = np.unravel_index((spans / 1.02**closed_ends).argmax(), spans.shape)
    return float(spans[first, end]), (int(first), int(end))


def _bound(
    feature: int, values: Array, cuts: Array, first: int, end: int
) -> tuple[int, float, float]:
    """In round numbers. A side that excludes none of the `values` is left open."""
    low, high = np.r_[-math.inf, cuts, math.inf][[first, end]].tolist()
    low = round_threshold(values[values <= high], low) if (values <= low).any() else -math.inf
    high = round_threshold(values[values > low], high) if (values > high).any() else math.inf
    return feature, low, high
