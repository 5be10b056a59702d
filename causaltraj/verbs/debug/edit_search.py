"""The search over features: broad edits first, then narrow ones, and then the fewest that do."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from causaltraj.core.errors import EpisodeError, InputError
from causaltraj.edits.patches import Fix, Patch
from causaltraj.logs.observations import Place, feature_layout, feature_names, places_of
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.budgets import HORIZON_GROWTH
from causaltraj.rollout.first_step import at_first_step, names_of_features, places_of_features
from causaltraj.states.features import Features
from causaltraj.states.vocabulary import Vocabulary
from causaltraj.stats.paired import Gain
from causaltraj.verbs.debug.edit_space import EditSpace, merged
from causaltraj.verbs.debug.faults import FaultSearch
from causaltraj.verbs.debug.race import Move, Races, patches_for
from causaltraj.verbs.debug.rule_patches import MAX_ACTIONS, RuleProposer
from causaltraj.verbs.debug.search import round_allowances, stepwise_moves
from causaltraj.verbs.debug.shifts import Shifts
from causaltraj.verbs.debug.survey import Survey, survey

# Shares of the budget. Shifts get more where no single steps are explored.
FIRST_SURVEY, THINNING, FOR_TESTING = 0.02, 0.08, 0.24
SHIFTS, SHIFTS_ALONE, SHIFTS_RACE = 0.2, 0.34, 0.06
# Shares of a round.
SURVEYING, EXPLORING = 0.08, 0.3
EPISODES_PER_DRAWN_EDIT = 30
ENOUGH_EPISODES = 10_000  # Tests go by episodes, so short ones need fewer steps.
MAX_DRAWN_EDITS = 200
MAX_INPUTS = 400
SPARED_SHARE = 0.1  # of the gain, which simpler edits may give up
MIN_EPISODES_TO_SIMPLIFY = 64
THINNING_EPISODES = 400
INPUTS_REFUSED = "The policy raised an error on edited inputs, so only its actions were edited."


class EditSearch:
    def __init__(self, races: Races, features: Features, first: EpisodeSeed) -> None:
        self.notes: list[str] = []
        self.found = FaultSearch(source=features.source)
        self._races = races
        self._rollouts = races.rollouts
        self._features = features
        self._first = first
        self._seeds = first.stream(Purpose.TUNING).replayables()
        self._names = names_of_features(self._rollouts, first, features)
        self._inputs = self._editable_inputs()

    def describe(self) -> None:
        """For a result whose edits were found without this search."""
        self.found = replace(self.found, vocabulary=Vocabulary(self._names).to_data())

    def finalists(self, is_budget_open: bool) -> list[Fix]:
        races = self._races
        default = self._rollouts.system.default
        budget = self._rollouts.budget
        seen = self._survey(FIRST_SURVEY * budget.limit, keeps_inputs=bool(self._inputs))
        if not seen.episodes:
            return []
        # A race reserves the horizon for each of its candidates.
        budget.horizon = min(budget.horizon, HORIZON_GROWTH * int(seen.outcomes.steps.max()))
        if is_budget_open:
            enough = max(self._rollouts.system.default_budget, ENOUGH_EPISODES * seen.length)
            budget.lower_to(enough * self._rollouts.width)
        total = budget.limit
        space = self._edit_space(seen)
        is_few = (
            default.space.is_discrete
            and np.ptp([default.space.low, default.space.high]) < MAX_ACTIONS
        )
        proposer = None
        if is_few or default.policy is not None:
            proposer = RuleProposer(default, len(self._names), space.within, self._first.seed)
        moves = self._broad_moves(space, (SHIFTS if proposer else SHIFTS_ALONE) * total, seen)
        # In a crowd of untuned edits, a few unlucky episodes would drop these.
        races.run(moves, SHIFTS_RACE * total)
        for number, steps in enumerate(round_allowances(races, THINNING + FOR_TESTING)):
            stop = self._rollouts.budget.spent + steps
            if number and (again := self._survey(SURVEYING * steps, False)).episodes:
                seen = again
            space.see(seen)
            if proposer is not None:
                moves += stepwise_moves(races, proposer, self._first, EXPLORING * steps)
            left = stop - self._rollouts.budget.spent
            episodes = max(EPISODES_PER_DRAWN_EDIT, self._rollouts.round_size)
            count = min(MAX_DRAWN_EDITS, int(left / seen.length / episodes))
            patches = [*space.for_signs(seen), *space.drawn(count)]
            # Those that came first could not show what they add to the winner.
            patches += _sample(space, space.broad(), max(count, 4)) if number < 2 else []
            moves += map(_adding, patches)
            moves += _sample(space, [m for f in races.accepted for m in space.variants(f)], count)
            races.run(moves, left, seen.length, space.variants)
            moves = []
        return self._fewest(space, THINNING * total, seen.length)

    def _survey(self, steps: float, keeps_inputs: bool) -> Survey:
        patches = patches_for(self._rollouts.system, self._races.accepted)
        return survey(self._rollouts, patches, self._seeds, len(self._names), keeps_inputs, steps)

    def _editable_inputs(self) -> dict[str, Place]:
        """By name, all numbers of an observation that is no image. A reference is tried alone."""
        system = self._rollouts.system
        if system.default.policy is not None or not system.default_features.is_readable:
            return {}
        places = at_first_step(self._rollouts, self._first, lambda seen, *_: places_of(seen))
        if len(places) > MAX_INPUTS:
            return {}
        names = self._names
        if self._features.source != "observation":
            layout = at_first_step(
                self._rollouts, self._first, lambda seen, *_: feature_layout(seen)
            )
            names = list(system.observation_names or feature_names(layout))
        return dict(zip(names, places, strict=True))

    def _edit_space(self, seen: Survey) -> EditSpace:
        system = self._rollouts.system
        features = self._features
        vocabulary = system.vocabulary(features, self._names, seen.values)
        samples = zip(self._inputs.items(), seen.inputs.T, strict=True)
        inputs = {
            n: (place, own) for (n, place), own in samples if place.is_float and own.std() > 0
        }
        self.found = replace(
            self.found,
            vocabulary=vocabulary.to_data(),
            places=places_of_features(self._rollouts, self._first, features),
            inputs={name: place for name, (place, _) in inputs.items()},
        )
        has_reference = system.default.policy is not None
        space = system.default.space
        return EditSpace(
            space, vocabulary, inputs, features.is_readable, has_reference, self._first.seed
        )

    def _broad_moves(self, space: EditSpace, steps: float, seen: Survey) -> list[Move]:
        if self._rollouts.system.default.policy is not None:
            return []
        shifts = partial(Shifts, self._races, space, self._seeds, seen.outcomes)
        if space.inputs:
            # A policy that looks its input up in a table knows no shifted one.
            with suppress(EpisodeError, InputError):
                return shifts().proposals(steps, seen.length)
            space.inputs = {}
            self.notes.append(INPUTS_REFUSED)
            steps /= 2
        return shifts().proposals(steps, seen.length)

    def _fewest(self, space: EditSpace, steps: float, length: float) -> list[Fix]:
        """Take simpler edits for as long as new episodes show that they keep most of the gain."""
        races = self._races
        budget = self._rollouts.budget
        stop = budget.spent + steps
        spared = SPARED_SHARE
        while accepted := races.accepted:
            allowance = 0.6 * (stop - budget.spent)
            moves = [Move((), (fix,)) for fix in accepted if len(accepted) > 1]
            further = [*merged(space, accepted), *_without_a_condition(space, accepted)]
            least = max(MIN_EPISODES_TO_SIMPLIFY, self._rollouts.round_size)
            room = int(allowance / length / least) - len(moves) - 2
            if not (moves := moves + further[: max(room, 0)]):
                break
            others = [(), *(move.applied_to(accepted) for move in moves)]
            none, *found = races.trial(moves)[0].compare(
                accepted, others, THINNING_EPISODES, allowance
            )
            gain = -float(none.scores.sum()) / max(len(none), 1)
            changes = [Gain.by_student(paired.scores) for paired in found]
            losses = [change.std_error - change.mean for change in changes]
            if len(none) < MIN_EPISODES_TO_SIMPLIFY / 4 or min(losses) > spared * gain:
                break
            best = int(np.argmin(losses))
            spared -= max(0, -changes[best].mean / gain) if gain > 0 else 0
            races.accepted = moves[best].applied_to(accepted)
        return list(races.accepted)


def _adding(patch: Patch) -> Move:
    return Move(((patch,),))


def _sample(space: EditSpace, items: Sequence[Any], count: int) -> list[Any]:
    return [items[index] for index in space.rng.permutation(len(items))[:count]]


def _without_a_condition(space: EditSpace, accepted: Sequence[Fix]) -> list[Move]:
    return [
        Move(((space.within(patch.rule.without(condition.feature), patch),),), ((patch,),))
        for patch, *_ in accepted
        if patch.rule is not None
        for condition in patch.rule.conditions
    ]
