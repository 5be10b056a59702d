"""Playing one policy, and the conditions that precede its failures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.moments import Moment
from causaltraj.core.types import Array
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.models.rules import Rule
from causaltraj.models.signs import early_length, early_steps, find_signs, thinned
from causaltraj.rollout.first_step import names_of_features
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.rollout.requests import Episodes, LazyReader, OutcomeReader, Reader, Request
from causaltraj.rollout.service import Groups, Rollouts, Unfinished
from causaltraj.states.features import Features
from causaltraj.states.vocabulary import Vocabulary
from causaltraj.verbs.evaluate.evaluation import WarningSign
from causaltraj.verbs.evaluate.rare import LEAST_EPISODES, InverseSampling

MAX_FINDING_EPISODES = 500
ERROR_RATE = 0.05


class Played(NamedTuple):
    outcomes: Outcomes
    unfinished: Unfinished | None
    signs: Sequence[WarningSign] = ()
    are_alike: bool = False  # all whose features were read had the same ones
    values: Sequence[Array] = ()  # those features, of the first episodes


class _PlainReader(OutcomeReader):
    def result(self, request: Request, episodes: Episodes, env: Any) -> Any:
        return episodes.outcomes, []


@dataclass(frozen=True)
class _FindingReader(LazyReader):
    features: Features
    width: int

    def columns(self, moment: Moment) -> dict[str, Any]:
        return {"values": self.features.rows(moment, self.width)}

    def result(self, request: Request, episodes: Episodes, env: Any) -> Any:
        ends = episodes.outcomes.steps.astype(int).cumsum()
        values = np.split(episodes.steps["values"], ends[:-1])
        return episodes.outcomes, [thinned(early_steps(own)) for own in values]


@dataclass(frozen=True)
class _CountingReader(_FindingReader):
    rules: Sequence[Rule]

    def columns(self, moment: Moment) -> dict[str, Any]:
        values = self.features.rows(moment, self.width)
        return {str(number): rule.holds_in(values) for number, rule in enumerate(self.rules)}

    def result(self, request: Request, episodes: Episodes, env: Any) -> tuple[Outcomes, Array]:
        """[episodes, rules] The steps from its first holding to the end, or 0 if that was late."""
        lengths = episodes.outcomes.steps.astype(int)
        starts = lengths.cumsum() - lengths
        leads = []
        for number in range(len(self.rules)):
            held = np.append(episodes.steps[str(number)].nonzero()[0], lengths.sum())
            first = held[held.searchsorted(starts)] - starts
            leads.append(np.where(first < early_length(lengths), lengths - first, 0))
        return episodes.outcomes, np.transpose(leads)


def play_with_signs(
    rollouts: Rollouts, first: EpisodeSeed, episodes: int, sampling: InverseSampling | None
) -> Played:
    """Signs are found on the first episodes, and counted on the others."""

    def play(read: Reader, done: int, stop: int, allowance: float = math.inf) -> Groups:
        requests = rollouts.requests(first.replayables(done), stop - done)
        return rollouts.play_in_order(requests, read, allowance)

    features = rollouts.system.readable_features
    names = names_of_features(rollouts, first.replayable(0), features) if features else []
    count = min(episodes // 2, LEAST_EPISODES if sampling else MAX_FINDING_EPISODES)
    read: Reader = _FindingReader(features, len(names)) if features else _PlainReader()
    seen, unfinished = play(read, 0, count, rollouts.budget.left / 2)
    early = Outcomes.joined(outcomes for outcomes, _ in seen)
    if unfinished is not None:
        return Played(early, unfinished)
    if sampling is not None:
        sampling.foretell(early, rollouts.budget.left)
    values = [own for _, several in seen for own in several]
    is_even = bool(names) and not any(np.isnan(own).all(axis=1).any() for own in values)
    signs = list(find_signs(values, early.failures)) if is_even else []
    rules = [rule for _, rule in signs]
    read = _CountingReader(features, len(names), rules) if features and signs else _PlainReader()
    if sampling is None:
        later, unfinished = play(read, len(early), episodes)
    else:
        later, unfinished = sampling.play(early, episodes, rollouts.round_size, partial(play, read))
    outcomes = Outcomes.joined([early, *(own for own, _ in later)])
    if not (features and signs and later):
        are_alike = len(values) > 1 and all(np.array_equal(own, values[0]) for own in values)
        return Played(outcomes, unfinished, (), are_alike, values)
    vocabulary = rollouts.system.vocabulary(features, names, np.concatenate(values))
    leads = np.concatenate([own for _, own in later])
    return Played(
        outcomes,
        unfinished,
        _borne_out(signs, leads, outcomes.labels[len(early) :], vocabulary),
        False,
        values,
    )


def _borne_out(
    found: Sequence[tuple[str, Rule]],
    all_leads: Array,
    labels: Array,
    vocabulary: Vocabulary,
) -> list[WarningSign]:
    """Those that pass Fisher's exact test, with Bonferroni's correction."""
    from scipy.stats import hypergeom

    signs: dict[Any, tuple[float, WarningSign]] = {}
    for (label, rule), leads in zip(found, all_leads.T, strict=True):
        failed = labels == label
        flagged = leads > 0
        hits = int(failed[flagged].sum())
        p_value = hypergeom.sf(hits - 1, len(failed), failed.sum(), flagged.sum())
        # Two signs that differ only in their thresholds say the same.
        form = label, frozenset((c.feature, math.isinf(c.above)) for c in rule.conditions)
        if p_value < min(ERROR_RATE / len(found), signs.get(form, (1.0,))[0]):
            signs[form] = (
                p_value,
                WarningSign(
                    ending=label,
                    rule=vocabulary.words(rule),
                    flagged=int(flagged.sum()),
                    flagged_failures=hits,
                    others=int((~flagged).sum()),
                    other_failures=int(failed[~flagged].sum()),
                    lead=float(np.median(leads[flagged & failed])),
                ),
            )
    return [sign for _, sign in signs.values()]
