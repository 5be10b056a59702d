"""The searches for wirings: from another simulator, or from what is known of this one."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.text import number
from causaltraj.core.types import Array
from causaltraj.edits.disturbances import DELAY
from causaltraj.edits.edits import Edit
from causaltraj.edits.patches import Fix, Patch
from causaltraj.edits.wiring import Wiring, coded_actions
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.models.rules import ONLY_RULE, Rule
from causaltraj.rollout.far_inputs import Training, far_sentences
from causaltraj.rollout.numbers import Numbers
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.rollout.requests import Request
from causaltraj.rollout.service import Rollouts
from causaltraj.stats.paired import Gain
from causaltraj.trials.result import TrialResult
from causaltraj.verbs.debug.mismatch import latency
from causaltraj.verbs.debug.mismatch.differences import Comparison, Difference
from causaltraj.verbs.debug.mismatch.experiment import (
    STEPS,
    InputReader,
    play_runs,
    random_actions,
    starts_of,
)
from causaltraj.verbs.debug.mismatch.responses import Runs
from causaltraj.verbs.debug.mismatch.suspects import suspects
from causaltraj.verbs.debug.race import Move, Races, joined

RUNS, MORE_RUNS, MIN_RUNS, MIN_TRACED = 1024, 3072, 64, 8
# Shares of the budget.
FOR_RUNS, FOR_WATCHING, FOR_CHOOSING, FOR_PREDICTING, FOR_TESTING = 0.08, 0.04, 0.12, 0.4, 0.3
# A candidate gets these episodes, or a multiple if they are short enough for its steps.
EPISODES, MAX_MULTIPLE, STEPS_TO_CHOOSE, CANDIDATE_SHARE = 16, 8, 16_000, 0.015
MAX_ADDITIONS = 4
RESTORED, SPARED = 0.95, 0.04  # shares of what the mismatch costs
LARGE_GAIN = 2  # standard deviations of the returns before
TOO_SMALL = f"The budget does not allow {MIN_RUNS} short runs in each simulator. Raise --budget."
OF_A_TRACE = (
    "A trace's actions were not random, so only its first observations and its spreads were "
    "compared. It cannot tell an order, a strength or a delay of the actions, a late input, or the "
    "physics. Nor can it tell apart inputs that start alike, as joints often do."
)
FEW_STARTS = f"With fewer than {MIN_TRACED} episodes, even its first observations say too little."


def fix_of(edit: Edit) -> Fix:
    return (Patch(ONLY_RULE, None, None, Rule(), edit),)


def _wiring(fix: Fix) -> Wiring:
    (patch,) = fix
    assert patch.edit and patch.edit.wiring
    return patch.edit.wiring


class Rewiring:
    """It only chooses. The races hold what it has accepted."""

    def __init__(self, races: Races, first: EpisodeSeed) -> None:
        self.notes: list[str] = []
        self.trained_return = math.nan
        self.longest = 0  # of the episodes that judged a choice
        self._races = races
        self._rollouts = races.rollouts
        self._budget = races.rollouts.budget
        self._space = races.rollouts.system.default.space
        self._inputs = Numbers.of_inputs(races.rollouts.system)
        self._seed = first.seed
        self._seeds = first.stream(Purpose.WIRING).replayables()
        self._rng = np.random.default_rng(first.seed)

    def settles(self, trained: Any) -> bool:
        """Does this leave nothing for the search over other edits?"""
        if isinstance(trained, Rollouts):
            self._from_simulator(trained)
        elif trained is not None:
            self._from_trace(trained)
        return trained is not None or self._from_within()

    def _from_within(self) -> bool:
        """By the policy's statistics and the delays that were given. Did that gain much?"""
        system = self._rollouts.system
        if not len(self._inputs):
            return False
        if (training := Training.of(self._inputs)) is not None:
            seen = self._watched()
            self.notes += far_sentences(self._inputs, training, seen)
            moves = [Move((fix_of(edit),)) for edit in suspects(self._inputs, training, seen)]
            self._races.run(moves, 2 * FOR_CHOOSING * self._budget.limit)
        if (lags := latency.given_lags(system, self._inputs)).any():
            timely = [own for own in system.disturbances if own.kind != DELAY]
            self._predict(lags, self._rollouts.of(replace(system, disturbances=tuple(timely))))
        accepted = self._races.accepted
        leads = filter(None, map(self._races.leads.get, [joined(accepted), *accepted]))
        return any(own.gains.mean() > LARGE_GAIN * own.before.returns.std() for own in leads)

    def _watched(self) -> list[Array]:
        steps = FOR_WATCHING * self._budget.limit / 2
        found = latency.episodes_of(self._rollouts, self._inputs, (), self._seeds, steps, False)
        return [seen for seen, *_ in found]

    def _from_simulator(self, trained: Rollouts) -> None:
        limit = self._budget.limit
        count = min(RUNS, int(FOR_RUNS * limit / 2 / (STEPS + 1)))
        if count < MIN_RUNS:
            raise InputError(TOO_SMALL)
        watched = latency.episodes_of(
            trained, self._inputs, (), self._seeds, FOR_WATCHING * limit / 2, False
        )
        usual = np.concatenate([seen for seen, *_ in watched])
        requests = trained.requests(self._seeds, max(EPISODES, trained.round_size))
        played = Outcomes.joined(trained.play_each(requests, allowance=FOR_WATCHING * limit))
        self.trained_return = float(played.returns.mean()) if len(played) else math.nan
        self.longest = int(played.steps.max(initial=0))
        sides: list[Runs] = []
        for more in (count, MORE_RUNS):
            new = [
                play_runs(
                    own,
                    self._inputs.layout,
                    random_actions(self._space, more, self._rng),
                    self._seeds,
                )
                for own in (trained, self._rollouts)
            ]
            sides = [a.joined(b) for a, b in zip(sides, new, strict=True)] if sides else new
            comparison = self._comparison(sides[0], sides[1], usual, is_trace=False)
            differences = comparison.differences()
            result = self._choose(differences, is_last=bool(comparison.lags.any()))
            has_room = self._spare() > 2 * MORE_RUNS * (STEPS + 1) + FOR_CHOOSING * limit
            if self._is_restored(result) or comparison.lags.any() or not has_room:
                break
        if comparison.lags.any():
            self.notes.append(
                f"A delay was found: {latency.delay_words(comparison.lags, self._inputs)}."
            )
            self._predict(comparison.lags, trained)
        self.notes += [*self._left_out(differences), *comparison.notes]

    def _from_trace(self, episodes: Sequence[tuple[Array, Array]]) -> None:
        """Only first observations are the same experiment in both: no action precedes them."""
        usual = np.concatenate([seen for seen, _ in episodes])
        differences: list[Difference] = []
        if len(episodes) >= MIN_TRACED:
            count = min(RUNS, int(FOR_RUNS * self._budget.limit))
            requests = [Request(seed, horizon=1) for seed in islice(self._seeds, count)]
            played = self._rollouts.play(requests, InputReader(self._inputs.layout))
            trained, here = (
                starts_of([own[0] for own in side], self._space) for side in (episodes, played)
            )
            differences = self._comparison(trained, here, usual, is_trace=True).differences()
        training = Training(usual.mean(axis=0), usual.std(axis=0))
        differences += map(Difference, suspects(self._inputs, training, self._watched()))
        self._choose(differences)
        self.notes += [
            *self._left_out(differences),
            " ".join([OF_A_TRACE, *[FEW_STARTS] * (len(episodes) < MIN_TRACED)]),
        ]

    def _comparison(self, trained: Runs, here: Runs, usual: Array, is_trace: bool) -> Comparison:
        actions = Numbers.of_actions(self._rollouts.system)
        return Comparison(trained, here, usual, self._inputs, actions, is_trace)

    def _spare(self) -> float:
        return self._budget.left - FOR_TESTING * self._budget.limit

    def _tried(self, base: Sequence[Fix], others: Sequence[Sequence[Fix]]) -> list[TrialResult]:
        """Against the base, on new episodes."""
        moves = [Move(tuple(own)) for own in (base, *others)]
        self._races.tried.update(moves[1:])
        trial, _ = self._races.trial(moves)
        players = [tuple(own) for own in others]
        allowance = min(self._spare(), FOR_CHOOSING * self._budget.limit * 2)
        length = self.longest or self._rollouts.system.step_limit
        steps = min(STEPS_TO_CHOOSE, CANDIDATE_SHARE * self._budget.limit)
        count = EPISODES * int(np.clip(steps / length / EPISODES, 1, MAX_MULTIPLE))
        found = trial.compare(tuple(base), players, count, allowance)
        self.longest = int(max([self.longest, *(own.after.steps.max(initial=0) for own in found)]))
        return found

    def _is_restored(self, result: TrialResult) -> bool:
        """Of a trial whose `after` is the mended policy."""
        mended = Gain.by_student(result.after.returns)
        return mended.mean + mended.std_error >= self.trained_return - (1 - RESTORED) * abs(
            self.trained_return
        )

    def _choose(self, differences: Sequence[Difference], is_last: bool = False) -> TrialResult:
        """All that are sure, and any other that clearly adds, less those that add little."""
        order = list(dict.fromkeys(fix_of(own.edit) for own in differences))
        chosen = {fix_of(own.edit) for own in differences if own.is_sure}

        def ordered(fixes: set[Fix]) -> tuple[Fix, ...]:
            return tuple(fix for fix in order if fix in fixes)

        (whole,) = self._tried((), [ordered(chosen)])
        for _ in range(MAX_ADDITIONS):
            doubtful = [fix for fix in order if fix not in chosen]
            if not (doubtful and len(whole)) or self._is_restored(whole):
                break
            measured = {fix for fix in doubtful if _wiring(fix).amount != -1}
            options = [{fix} for fix in doubtful] + [measured] * (len(measured) > 1)
            found = self._tried(ordered(chosen), [ordered(chosen | own) for own in options])
            gains = [Gain.by_student(own.gains) for own in found]
            best = max(
                range(len(found)),
                key=lambda n: gains[n].mean * gains[n].is_positive(0.05 / len(found)),
            )
            if not gains[best].is_positive(0.05 / len(found)):
                break
            chosen |= options[best]
            (whole,) = self._tried((), [ordered(chosen)])
        for _ in range(MAX_ADDITIONS if len(chosen) > 1 and len(whole) > 1 else 0):
            found = self._tried(
                ordered(chosen), [ordered(chosen - {fix}) for fix in ordered(chosen)]
            )
            changes = [Gain.by_student(own.gains) for own in found]
            losses = np.array([own.std_error - own.mean for own in changes])
            by_loss = losses.argsort()
            is_spared = np.maximum(losses[by_loss], 0).cumsum() <= SPARED * max(
                whole.gains.mean(), 0
            )
            spared = [ordered(chosen)[n] for n in by_loss[is_spared]][: len(chosen) - 1]
            if not spared:
                break
            (rest,) = self._tried((), [ordered(chosen - set(spared))])
            # Two that each seem idle may back each other up.
            is_kept = len(rest) and rest.gains.mean() > (1 - 3 * SPARED) * whole.gains.mean()
            chosen -= set(spared if is_kept else spared[:1])
            whole = rest if is_kept else whole
            if (is_kept and losses.min() > 0) or len(chosen) == 1:
                break
        is_gain = len(whole) > 1 and Gain.by_student(whole.gains).is_positive(0.2)
        self._races.accepted = ordered(chosen) if is_gain or is_last else ()
        if chosen:
            self._races.leads[joined(ordered(chosen))] = whole
        return whole

    def _predict(self, lags: Array, timely: Rollouts) -> None:
        """First from episodes without the delay, and then also from the mended policy's own."""
        races = self._races
        steps = min(FOR_PREDICTING * self._budget.limit, 0.7 * self._spare()) / (latency.REFITS + 1)
        predictor = latency.Predictor(self._inputs, lags, self._seed)
        predictor.add_timely(latency.timely_episodes(timely, self._inputs, self._seeds, steps))
        wirings = [_wiring(fix) for fix in races.accepted]
        fits: list[Fix] = []
        for refit in range(latency.REFITS + 1):
            if refit:
                patches = joined([*races.accepted, *fits[-1:]])
                found = latency.episodes_of(
                    self._rollouts, self._inputs, patches, self._seeds, steps, False
                )
                predictor.add_late([self._as_meant(seen, own, wirings) for seen, own, _ in found])
            if edit := predictor.edit(latency.delay_words(lags, self._inputs)):
                fits.append(fix_of(edit))
        base = races.accepted
        options = [(*base, fix) for fix in dict.fromkeys([*fits[:1], *fits[-1:]])]
        results = self._tried((), [*options, base])
        if len(results[0]) > 1:
            returns = [own.after.returns.mean() for own in results]
            races.accepted = [*options, base][best := int(np.argmax(returns))]
            races.leads[joined(races.accepted)] = results[best]
            races.leads.pop((), None)
            self.notes += [
                f"In the search, the prediction returned {number(first)} when fitted without the "
                f"delay, and {number(last)} when refitted on its own episodes."
                for first, last, _ in [returns] * (len(options) == 2)
            ]

    def _as_meant(self, seen: Array, actions: Array, wirings: Sequence[Wiring]) -> latency.Episode:
        """The inputs as the other wirings leave them, and the policy's own actions."""
        for wiring in (own for own in wirings if own.layout is not None):
            seen = wiring.applied(seen)
        return seen, coded_actions(actions, self._space)

    def _left_out(self, differences: Sequence[Difference]) -> list[str]:
        fixes = [fix_of(own.edit) for own in differences if own.is_sure]
        idle = [_wiring(fix).finding for fix in fixes if fix not in self._races.accepted]
        return [
            f"These differences were seen too, but mending them gained little: {'; '.join(idle)}."
        ] * bool(idle)
