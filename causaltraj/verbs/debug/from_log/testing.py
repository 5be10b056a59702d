"""Testing each lead on the episodes that played no part in finding it."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from causaltraj.core.types import Array
from causaltraj.edits.patches import Patch
from causaltraj.stats.multiplicity import bonferroni
from causaltraj.stats.paired import Gain
from causaltraj.trials.result import CEILING
from causaltraj.verbs.debug.from_log.evidence import Evidence
from causaltraj.verbs.debug.from_log.proposals import STAYING, changes_in
from causaltraj.verbs.debug.stages import CONFIRMATION, ERROR_RATE, TRADE_OFF, UNCLEARED, VETOED

MIN_TRIED_EPISODES = 10
MISSED_SHARE = 0.05  # of the steps, in a fault whose size is given
ERRORS_TO_FIND = 4  # It must stand out in both halves.


class Promise(NamedTuple):
    mean: float
    low: float
    high: float

    def within(self, room: float, span: float) -> "Promise":
        """No more is promised than the log's best episode shows, nor more feared than its span."""
        mean = float(np.clip(self.mean, -span, room if room > 0 else span))
        low = max(self.low - max(self.mean - mean, 0), -span)
        return Promise(mean, min(low, mean), max(min(self.high, span), mean))


class Tested(NamedTuple):
    patch: Patch
    gain: Promise  # on top of those that were confirmed before it
    q_value: float
    stage: str = CONFIRMATION
    total: Promise | None = None  # together with those
    rise: float = math.nan  # of the guarded ending that rose most
    ending: str = ""
    open_rise: float = math.nan  # the largest that is not ruled out
    repeats: bool = False  # it acts step after step

    @property
    def is_confirmed(self) -> bool:
        return self.q_value < ERROR_RATE and self.stage == CONFIRMATION

    @property
    def may_harm(self) -> bool:
        return self.stage == UNCLEARED and self.open_rise >= CEILING

    @property
    def is_trade_off(self) -> bool:
        return self.stage == TRADE_OFF


def tested_in_turn(
    leads: Sequence[Patch],
    evidence: Evidence,
    endings: Mapping[str, Array],
    own_return: float,
    level: float,
) -> list[Tested]:
    tests: list[Tested] = []
    steps = evidence.steps
    returns = evidence.whole.by_episode(evidence.whole.reward)
    limits = returns.max() - own_return, float(np.ptp(returns))
    before = np.zeros(len(steps.starts)), 0.0
    for patch in leads:
        passed = [test for test in tests if test.is_confirmed]
        patches = [*(test.patch for test in passed), patch]
        weighted, plain = (
            evidence.contrast(patches, own) - evidence.contrast(patches[:-1], own)
            for own in (True, False)
        )
        tried = int(np.count_nonzero(steps.by_episode(plain > 0)))
        by_model = Gain.by_student(steps.by_episode(weighted * evidence.advantages), max(tried, 2))
        by_returns = _contrast(evidence, plain, evidence.surplus, tried)
        # The test of whole returns holds whatever the model, but with the logger acting afterwards.
        # The model's must agree that the gain stays if the policy acts alone.
        q_value = max(bonferroni(_p_of_gain(by_returns), len(leads)), _p_of_gain(by_model))
        q_value = q_value if tried >= MIN_TRIED_EPISODES else 1.0
        first_order = Promise(by_model.mean, *by_model.interval(level))
        test = Tested(patch, first_order.within(*limits), q_value)
        if test.is_confirmed:
            test = _guarded(test, evidence, plain, endings, tried)
            test = test._replace(repeats=evidence.staying(patch) > STAYING)
        if test.is_confirmed and any(own.repeats for own in passed):
            test = test._replace(stage=UNCLEARED)  # The log no longer shows where the policy goes.
        elif test.is_confirmed:
            after = evidence.gains(patches)
            gain = _promise(after[0] - before[0], after[1] - before[1], level).within(*limits)
            total = _promise(*after, level).within(*limits)
            if test.repeats:  # No episode shows it acting for long, so nothing is assured.
                total = total._replace(low=min(total.low, total.low - gain.low))
                gain = gain._replace(low=min(gain.low, 0))
            test = test._replace(gain=gain, total=total)
            if after[1] <= before[1]:
                test = test._replace(stage=VETOED)
            before = after if test.is_confirmed else before
        tests.append(test)
    return tests


def _p_of_gain(gain: Gain) -> float:
    return gain.p_value / 2 if gain.mean > 0 else 1.0


def _contrast(evidence: Evidence, weights: Array, outcome: Array, tried: int) -> Gain:
    """The outcome's mean where the weights are is taken out, as Hájek's estimator does."""
    centre = outcome[weights != 0].mean() if weights.any() else 0
    return Gain.by_student(evidence.steps.by_episode(weights * (outcome - centre)), max(tried, 2))


def _guarded(
    test: Tested, evidence: Evidence, weights: Array, endings: Mapping[str, Array], tried: int
) -> Tested:
    episode = evidence.steps.episode
    rises = {
        name: _contrast(evidence, weights, 1.0 * own[episode], tried)
        for name, own in endings.items()
    }
    if not rises:
        return test
    risen = [name for name, rise in rises.items() if rise.is_positive(ERROR_RATE / len(rises))]
    rates = {name: own.mean() for name, own in endings.items()}
    most = {
        name: min(rise.interval(1 - 2 * ERROR_RATE)[1], 1 - rates[name])
        for name, rise in rises.items()
    }
    unsettled = [name for name in rises if most[name] >= CEILING]
    worst = max(risen or unsettled or rises, key=lambda name: rises[name].mean)
    rise = float(np.clip(rises[worst].mean, -rates[worst], 1 - rates[worst]))
    stage = TRADE_OFF if risen else UNCLEARED if unsettled else test.stage
    return test._replace(rise=rise, ending=worst, open_rise=most[worst], stage=stage)


def _promise(by_steps: Array, by_values: float, level: float) -> Promise:
    """The two estimates err in different ways, so the interval holds both.

    In a loop that the policy goes round, the first multiplies one error of the model by every
    visit. So it can lower a promise only by half.
    """
    gain = Gain.by_student(by_steps)
    low, high = gain.interval(level)
    mean = (max(gain.mean, 0) + by_values) / 2
    return Promise(mean, min(low, by_values - (gain.mean - low)), max(high, by_values))


def missable_gain(evidence: Evidence) -> float:
    """What mending a fault in a small share of the steps must gain, to be found as a rule."""
    steps = evidence.steps
    noise = max(evidence.advantages.var(), evidence.surplus.var())
    chances = [
        (change.ratios**2).mean() for change in changes_in(evidence.draws) if change.ratios.any()
    ]
    weight = float(np.median(chances)) if chances else math.inf
    visits = MISSED_SHARE * len(steps.last) / len(steps.starts)
    return ERRORS_TO_FIND * math.sqrt(noise * weight * visits / len(steps.starts))
