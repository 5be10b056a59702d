"""From two simulators' runs to the differences between them, each with the edit that mends it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from causaltraj.core.text import counted, listed, number, percent
from causaltraj.core.types import Array
from causaltraj.edits.edits import Edit
from causaltraj.edits.wiring import HOLD, REORDER, SCALE, SHIFT
from causaltraj.models.rule_finder import roundest
from causaltraj.rollout.numbers import Numbers
from causaltraj.verbs.debug.mismatch.experiment import half_ranges
from causaltraj.verbs.debug.mismatch.factors import ratio_words, snapped
from causaltraj.verbs.debug.mismatch.matching import PRICE, Match, Matcher
from causaltraj.verbs.debug.mismatch.responses import LAGS, Runs

CLEAR = 5  # standard errors, for one of a few hundred tests
LEAST_CHANGE = 0.1  # of a logarithm, or in spreads: less is no wiring
AGREEMENT = 0.25  # the share by which estimates of one difference may part
MAX_DOUBTFUL_SIGNS, MAX_PHYSICS = 12, 3


class Difference(NamedTuple):
    edit: Edit
    is_sure: bool = False  # The runs show it by themselves. Else only the policy can tell.


class Estimate(NamedTuple):
    """For each input."""

    value: Array
    error: Array

    @property
    def is_clear(self) -> Array:
        return np.abs(self.value) > CLEAR * self.error

    def agrees(self, other: "Estimate") -> Array:
        margin = CLEAR * np.hypot(self.error, other.error) + AGREEMENT * np.abs(self.value)
        return ~(np.abs(self.value - other.value) > margin)

    def or_else(self, other: "Estimate", where: Array) -> "Estimate":
        return Estimate(*np.where(where, other, self))


@dataclass(eq=False)
class Comparison:
    """`usual` is [steps, inputs] of the policy's episodes where it was trained.

    A trace's actions were not random, so then all runs hold only their first observations.
    """

    trained: Runs
    here: Runs
    usual: Array
    inputs: Numbers
    actions: Numbers
    is_trace: bool
    notes: list[str] = field(default_factory=list)  # on differences that no edit mends

    def differences(self) -> list[Difference]:
        """In the order of applying them."""
        with np.errstate(all="ignore"):
            of_actions = [*self._action_scales(), *self._action_shifts()]
            found = [
                *self._orders(self.inputs, self._match.inputs),
                *self._signs(self.inputs, 0),
                *self._scales_and_shifts(is_confounded=bool(of_actions or self.lags.any())),
                *([] if self.is_trace else self._dead()),
                *of_actions,
                *self._signs(self.actions, 1),
                *self._orders(self.actions, self._match.actions),
            ]
            self.notes += [] if self.is_trace else self._physics()
        return found

    @cached_property
    def _matcher(self) -> Matcher:
        arrays = self.inputs.arrays
        has_signs = self.inputs.system.default.space.is_continuous
        return Matcher(self.trained, self.here, arrays[:, None] == arrays, has_signs, self.is_trace)

    @cached_property
    def _best(self) -> tuple[Match, list[Array]]:
        """The match, and for its inputs and actions whether the runs leave the sign open."""
        match = self._matcher.best()
        is_open = [own < 2 * PRICE for own in self._matcher.sign_evidence(match)]
        matrices = (np.where(o[:, None], np.abs(m), m) for m, o in zip(match, is_open, strict=True))
        return Match(*matrices), is_open

    @property
    def _match(self) -> Match:
        return self._best[0]

    @cached_property
    def _aligned(self) -> Runs:
        """Here, in the order and with the signs of the other."""
        sources, signs = np.abs(self._match.inputs).argmax(axis=1), self._match.inputs.sum(axis=1)
        return Runs(
            self.here.inputs[..., sources] * signs, self.here.actions @ self._match.actions.T
        )

    def _orders(self, numbers: Numbers, matrix: Array) -> Iterator[Difference]:
        sources = np.abs(matrix).argmax(axis=1)
        if len(moved := np.flatnonzero(sources != np.arange(len(sources)))):
            reads = sources.argsort() if numbers.is_action else sources
            yield Difference(
                numbers.edit(REORDER, moved, reads[moved], numbers.order_words(sources)), True
            )

    def _signs(self, numbers: Numbers, side: int) -> Iterator[Difference]:
        finding = "{name} reversed here"
        pieces = numbers.pieces(self._match[side].sum(axis=1) < 0)
        for columns in pieces if len(pieces) <= MAX_PHYSICS else [np.concatenate(pieces)]:
            yield Difference(numbers.edit(SCALE, np.sort(columns), np.array(-1), finding), True)
        may_turn = (
            np.ptp(self.usual, axis=0) > 0
            if not side
            else numbers.system.default.space.is_continuous
        )
        is_open = self._best[1][side] & may_turn
        sets = [own for own in numbers.pieces(is_open) if len(own) > 1]
        for columns in [*sets, *np.flatnonzero(is_open)[:, None]][:MAX_DOUBTFUL_SIGNS]:
            yield Difference(numbers.edit(SCALE, columns, np.array(-1), finding))

    @cached_property
    def _is_responsive(self) -> Array:
        """[inputs, actions] In both simulators."""
        rows = len(self.trained) * self.trained.actions.shape[1]
        sizes = (np.linalg.norm(own.responses, axis=2) for own in (self.trained, self._aligned))
        scores = np.minimum(*sizes) * self.trained.actions.std() * math.sqrt(rows)
        return (scores > 2 * CLEAR) & (not self.is_trace)

    @cached_property
    def lags(self) -> Array:
        """By input, how many steps later it responds here. One that shows none goes with most."""
        ours, theirs = (
            own.responses * self._is_responsive[..., None] for own in (self.trained, self._aligned)
        )
        misfits = [
            ((np.pad(ours, ((0, 0), (0, 0), (lag, 0)))[..., :LAGS] - theirs) ** 2).sum(axis=(1, 2))
            for lag in range(LAGS)
        ]
        # A lag must explain the response, and not only push the other out of sight.
        allowed = np.minimum(misfits[0], (theirs**2).sum(axis=(1, 2))) / 2
        lags = np.where(np.min(misfits, axis=0) < allowed, np.argmin(misfits, axis=0), 0)
        if not (shows := self._is_responsive.any(axis=1)).any():
            return lags
        common = np.bincount(lags[shows]).argmax()
        return np.where(shows, lags, common * ((lags[shows] == common).mean() > 2 / 3))

    @cached_property
    def _raw_slopes(self) -> tuple[Array, Array]:
        """In each simulator's own units, at the lags that both show."""
        here = self._aligned
        late = np.arange(LAGS) + self.lags[:, None, None]
        theirs = np.take_along_axis(here.slopes, np.minimum(late, LAGS - 1), 2) * (late < LAGS)
        ours = self.trained.slopes * (late < LAGS)
        return ours * self.trained.spread[:, None, None], theirs * here.spread[:, None, None]

    def _spread_ratio(self, steps: slice) -> Estimate:
        """Its logarithm. NaN where either does not vary."""
        logs, variances = [], []
        for runs in (self.trained, self._aligned):
            values = runs.inputs[:, steps]
            squares = np.nanmean((values - np.nanmean(values, axis=(0, 1))) ** 2, axis=1)
            varies = np.nanmax(values, axis=(0, 1)) > np.nanmin(values, axis=(0, 1))
            logs.append(np.where(varies, np.log(squares.mean(axis=0)) / 2, np.nan))
            variances.append(squares.var(axis=0) / squares.mean(axis=0) ** 2 / 4 / len(runs))
        return Estimate(logs[1] - logs[0], np.sqrt(sum(variances)) + 1e-9)

    def _means(self, steps: slice) -> list[Estimate]:
        means = (
            np.nanmean(runs.inputs[:, steps], axis=1) for runs in (self.trained, self._aligned)
        )
        return [Estimate(own.mean(axis=0), own.std(axis=0) / math.sqrt(len(own))) for own in means]

    def _scales_and_shifts(self, is_confounded: bool) -> Iterator[Difference]:
        """Wiring shows alike in the first observation, which no action has touched, and in all."""
        first, whole = self._spread_ratio(slice(1)), self._spread_ratio(slice(None))
        has_first = np.isfinite(first.value)
        is_sure = np.where(has_first, first.agrees(whole), not is_confounded)
        is_other = np.abs(first.value - whole.value) > 3 * np.hypot(first.error, whole.error)
        ratio = whole.or_else(first, is_other | (has_first & is_confounded))
        ours, theirs = self._means(slice(1))
        # A mean that lies far from 0 tells the scale best, unless there is an offset too.
        by_means = Estimate(
            np.log(theirs.value / ours.value),
            np.hypot(ours.error / ours.value, theirs.error / theirs.value) + 1e-6,
        )
        is_precise = (by_means.error < ratio.error) & (
            np.abs(by_means.value - ratio.value) < 3 * ratio.error
        )
        is_scaled = ratio.is_clear & (np.abs(ratio.value) > LEAST_CHANGE)
        ratio = ratio.or_else(by_means, is_precise)
        factors, errors = np.ones(len(is_sure)), np.zeros(len(is_sure))
        for columns in _alike(is_scaled, ratio, is_sure):
            weights = ratio.error[columns] ** -2.0
            pooled = math.exp(np.average(ratio.value[columns], weights=weights))
            # Inputs that move together do not make each other's estimates better.
            error = float(ratio.error[columns].min())
            factors[columns] = factor = snapped(pooled, 2.5 * error)
            errors[columns] = error
            finding = f"{{name}} {ratio_words(factor)}"
            edit = self.inputs.edit(SCALE, columns, np.array(float(f"{1 / factor:.6g}")), finding)
            yield Difference(edit, bool(is_sure[columns[0]]))
        yield from self._shifts(factors, errors, is_confounded)

    def _shifts(self, factors: Array, errors: Array, is_confounded: bool) -> Iterator[Difference]:
        first, whole = (
            Estimate(
                ours.value - theirs.value / factors,
                np.hypot(np.hypot(ours.error, theirs.error / factors), errors * ours.value) + 1e-12,
            )
            for ours, theirs in map(self._means, (slice(1), slice(None)))
        )
        is_sure = first.agrees(whole) | is_confounded
        is_better = is_sure & (whole.error < first.error) & (not is_confounded)
        gap = first.or_else(whole, is_better)
        is_live = (self.trained.varies & self._aligned.varies) | self.is_trace
        spread = np.minimum(self.trained.spread, self.usual.std(axis=0))
        is_shifted = is_live & gap.is_clear & (np.abs(gap.value) > LEAST_CHANGE * spread)
        for sure in (True, False):
            pieces = self.inputs.pieces(is_shifted & (is_sure == sure))
            for columns in (
                pieces if len(pieces) <= MAX_PHYSICS else [np.sort(np.concatenate(pieces))]
            ):
                margins = np.maximum(2 * gap.error[columns], 1e-5 * np.abs(gap.value[columns]))
                amounts = roundest(gap.value[columns] - margins, gap.value[columns] + margins)
                sizes = listed(list(map(number, -amounts[: 1 if np.ptp(amounts) == 0 else None])))
                finding = f"{{name}} off by {sizes} here"
                yield Difference(self.inputs.edit(SHIFT, columns, amounts, finding), sure)

    def _dead(self) -> Iterator[Difference]:
        was_live = self.trained.varies | (np.ptp(self.usual, axis=0) > 0)
        is_live = self._aligned.varies
        is_other = ~np.isclose(self._aligned.centre, self.trained.centre, 1e-5, 1e-9)
        # Its dead neighbours may come alive later than these runs last.
        for columns in self.inputs.pieces(~was_live):
            if (is_live | is_other)[columns].any():
                finding = "{name} constant where the policy was trained, and not so here"
                yield Difference(
                    self.inputs.edit(HOLD, columns, self.usual[0, columns], finding), True
                )
        # Such as a touch, an input may vary in only a few runs, and so in none by chance.
        is_common = (np.nan_to_num(self.trained.inputs - self.trained.inputs[0, 0]) != 0).any(
            axis=1
        ).sum(axis=0) > 2 * CLEAR
        for columns in self.inputs.pieces(is_common & ~is_live):
            finding = "{name} dead here"
            typical = np.array([float(f"{own:.3g}") for own in self.usual[:, columns].mean(axis=0)])
            edit = self.inputs.edit(HOLD, columns, typical, finding)
            self.notes.append(
                f"No edit can bring back a dead input: {edit.wiring and edit.wiring.finding}."
            )
            yield Difference(edit)

    @cached_property
    def _input_ratios(self) -> Array:
        """From the first observation alone, so that the actions have no part in them."""
        first = self._spread_ratio(slice(1))
        return np.where(first.is_clear, np.exp(first.value), 1)

    @cached_property
    def _gains(self) -> Array:
        """By action, the median over its inputs. 1 unless they agree on another."""
        ours, theirs = self._raw_slopes
        ratios = (ours * theirs).sum(axis=2) / (ours**2).sum(axis=2) / self._input_ratios[:, None]
        gains = np.ones(ours.shape[1])
        for action, is_its in enumerate((self._is_responsive & (ratios > 0)).T):
            logs = np.log(ratios[is_its, action])
            if len(logs) and abs(middle := np.median(logs)) > 1.5 * LEAST_CHANGE:
                gains[action] = math.exp(middle) if (logs * middle > 0).mean() > 0.8 else 1
        return gains if self.lags.any() else np.where(self._opening_refutes(gains), 1, gains)

    def _opening_refutes(self, gains: Array) -> Array:
        """Most physics change the later responses, and leave the very first as it is."""
        (ours, error), (theirs, other_error) = (
            np.array(runs.openings)[..., len(self.inputs) :] / np.reshape(scale, (-1, 1))
            for runs, scale in ((self.trained, 1), (self._aligned, self._input_ratios))
        )
        weights = (np.abs(ours) > CLEAR * error) / (error**2 + other_error**2)
        precision = (weights * ours**2).sum(axis=0)
        first = (weights * ours * theirs).sum(axis=0) / precision
        gaps = np.abs(first - gains)
        return np.asarray((gaps * np.sqrt(precision) > 2) & (gaps > np.abs(first - 1)))

    def _opening_shares(self, ratios: Array) -> Array:
        """By input, the share of its first change that clearly follows otherwise from the start."""
        (ours, error), (theirs, other_error) = (
            np.array(runs.openings)[..., : len(self.inputs)] / np.reshape(scale, (-1, 1))
            for runs, scale in ((self.trained, 1), (self._aligned, ratios))
        )
        gaps = (ours - theirs) * (np.abs(ours - theirs) > CLEAR * np.hypot(error, other_error))
        sides = (self.trained, 1), (self._aligned, ratios)
        sizes = np.maximum(
            *(runs.changes[:, 0].std(axis=0) * runs.spread / own for runs, own in sides)
        )
        return np.nan_to_num(np.abs(gaps).max(axis=1) / sizes)

    def _action_scales(self) -> Iterator[Difference]:
        if self.actions.system.default.space.is_continuous:
            logs = np.log(self._gains)
            estimate = Estimate(logs, np.full(len(logs), LEAST_CHANGE / 2))
            for columns in _alike(logs != 0, estimate, logs != 0):
                gain = snapped(math.exp(logs[columns].mean()), LEAST_CHANGE)
                finding = f"{{name}} about {number(gain, 2)} times as strong here"
                yield Difference(
                    self.actions.edit(SCALE, columns, np.array(float(f"{1 / gain:.3g}")), finding)
                )

    def _action_shifts(self) -> Iterator[Difference]:
        """An offset drives the inputs' means as a constant action would."""
        space = self.actions.system.default.space
        if self.is_trace or not space.is_continuous or self.lags.any():
            return
        trained, here = self.trained, self._aligned
        units = trained.changes.std(axis=(0, 1))
        is_used = self._is_responsive.any(axis=1)
        drift = (here.drift / self._input_ratios - trained.drift) / trained.spread
        drift = (drift / units)[:, is_used].ravel()
        design = (trained.slopes.cumsum(axis=2) / units[:, None, None])[is_used].transpose(2, 0, 1)
        design = design.reshape(len(drift), len(space.low))
        offsets = np.linalg.lstsq(design, drift)[0]
        is_explained = ((drift - design @ offsets) ** 2).sum() < (drift**2).sum() / 2
        if is_explained and len(columns := np.flatnonzero(np.abs(offsets) > LEAST_CHANGE / 2)):
            amounts = np.array(
                [float(f"{own:.2g}") for own in (offsets * half_ranges(space))[columns]]
            )
            finding = f"{{name}} off by about {listed(list(map(number, amounts)))} here"
            yield Difference(self.actions.edit(SHIFT, columns, -amounts, finding))

    def _physics(self) -> list[str]:
        """The responses' remaining differences, beside those between two halves of the runs."""
        whole = self._spread_ratio(slice(None))
        first = self._spread_ratio(slice(1))
        ratios = np.exp(
            np.where(first.agrees(whole) & whole.is_clear, whole.value, np.log(self._input_ratios))
        )

        def courses(runs: Runs, scale: Array | float) -> Array:
            """[inputs, figures] How each moves by itself, and under each action."""
            slopes = (
                runs.slopes.reshape(len(runs.spread), -1)
                * runs.spread[:, None]
                * runs.actions.std()
            )
            return np.hstack([slopes, runs.drift.T / 3]) / np.reshape(scale, (-1, 1))

        def luck(runs: Runs, scale: Array | float) -> Array:
            halves = (courses(Runs(runs.inputs[n::2], runs.actions[n::2]), scale) for n in (0, 1))
            return np.asarray((np.subtract(*halves) ** 2).sum(axis=1) / 4)

        ours, theirs = courses(self.trained, 1), courses(self._aligned, ratios)
        noise = luck(self.trained, 1) + luck(self._aligned, ratios)
        squares = ((ours - theirs) ** 2).sum(axis=1)
        shares = np.sqrt((squares - noise) / np.maximum(ours**2, theirs**2).sum(axis=1))
        is_other = (
            (squares > CLEAR * noise) & (shares > LEAST_CHANGE) & self._is_responsive.any(axis=1)
        )
        shares = np.maximum(np.where(is_other, shares, 0), self._opening_shares(ratios))
        order = [
            n for n in np.argsort(-shares).tolist() if shares[n] > LEAST_CHANGE and not self.lags[n]
        ]
        if not order:
            return [
                "No other physics showed in the first steps after a reset. Any that are weak or "
                "act later, such as at a contact, would have been missed."
            ]
        named = [f"{self.inputs.words([n])} ({percent(shares[n])})" for n in order[:MAX_PHYSICS]]
        cause = (
            "weaker or stronger actions, or at the physics"
            if (self._gains != 1).any()
            else "the physics"
        )
        return [
            f"What no rewiring of the inputs explains: {counted(len(order), 'input')} "
            f"{'responds' if len(order) == 1 else 'respond'} otherwise in the first steps, most of "
            f"all {listed(named)}. That points at {cause}."
        ]


def _alike(flags: Array, estimate: Estimate, kinds: Array) -> Iterator[Array]:
    """The flagged columns, in sets that share their kind and, within its error, their value."""
    left = flags.copy()
    while left.any():
        anchor = np.where(left, estimate.error, np.inf).argmin()
        margin = 4 * np.hypot(estimate.error, estimate.error[anchor])
        same = (
            left
            & (np.abs(estimate.value - estimate.value[anchor]) <= margin)
            & (kinds == kinds[anchor])
        )
        left &= ~same
        yield np.flatnonzero(same)
