"""Playing one policy, and the conditions that precede its failures."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.types import Array
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.models.rules import Rule
from causaltraj.models.signs import early_steps, find_signs, thinned
from causaltraj.rollout.engine import Episode
from causaltraj.rollout.feature_rows import FeatureRowsReader, Observed
from causaltraj.rollout.first_step import names_of_features
from causaltraj.rollout.outcomes import Outcome, Outcomes
from causaltraj.rollout.requests import Request
from causaltraj.rollout.service import Rollouts, Unfinished
from causaltraj.states.vocabulary import Vocabulary
from causaltraj.verbs.evaluate.evaluation import WarningSign

MAX_FINDING_EPISODES = 500
ERROR_RATE = 0.05


class Played(NamedTuple):
    episodes: list[Outcome]
    unfinished: Unfinished | None
    signs: Sequence[WarningSign] = ()
    are_alike: bool = False  # all whose features were read had the same ones


class _FindingReader(FeatureRowsReader):
    def result(self, episode: Episode) -> Observed:
        outcome, values = super().result(episode)
        return Observed(outcome, thinned(early_steps(values)))


class _CountingReader(FeatureRowsReader):
    def __init__(self, rules: Sequence[Rule], width: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._rules = rules
        self._width = width

    def result(self, episode: Episode) -> tuple[Outcome, list[int]]:
        """Per rule, the steps from its first holding to the end, or 0 if it never held."""
        outcome, values = super().result(episode)
        if values.shape[1] != self._width:
            return outcome, [0] * len(self._rules)
        held = (rule.holds_in(early_steps(values)) for rule in self._rules)
        return outcome, [len(values) - int(h.argmax()) if h.any() else 0 for h in held]


def play_with_signs(rollouts: Rollouts, first: EpisodeSeed, episodes: int) -> Played:
    """Signs are found on the first episodes, and counted on the others."""

    def requests(start: int, stop: int) -> Iterator[Request]:
        return map(Request, islice(first.replayables(start), stop - start))

    features = rollouts.system.readable_features
    if features is None:
        return Played(*rollouts.play_in_order(requests(0, episodes)))
    names = names_of_features(rollouts, first.replayable(0), features)
    wanted = requests(0, min(episodes // 2, MAX_FINDING_EPISODES))
    read = partial(_FindingReader, features)
    seen, unfinished = rollouts.play_in_order(wanted, read, rollouts.budget.left / 2)
    played = [one.outcome for one in seen]
    if unfinished is not None:
        return Played(played, unfinished)
    rest = requests(len(seen), episodes)
    is_even = {one.values.shape[1] for one in seen} == {len(names)}
    values = [one.values for one in seen]
    found = list(find_signs(values, Outcomes.of(played).failures)) if is_even and names else []
    if not found:
        later, unfinished = rollouts.play_in_order(rest)
        are_alike = len(values) > 1 and all(np.array_equal(own, values[0]) for own in values)
        return Played(played + later, unfinished, are_alike=are_alike)
    rules = [rule for _, rule in found]
    count = partial(_CountingReader, rules, len(names), features)
    counted, unfinished = rollouts.play_in_order(rest, count)
    played += [outcome for outcome, _ in counted]
    labels = Outcomes.of(played).labels[len(seen) :]
    vocabulary = rollouts.system.vocabulary(features, names, np.concatenate(values))
    return Played(played, unfinished, _borne_out(found, counted, labels, vocabulary))


def _borne_out(
    found: Sequence[tuple[str, Rule]],
    counted: Sequence[tuple[Outcome, list[int]]],
    labels: Array,
    vocabulary: Vocabulary,
) -> list[WarningSign]:
    """Those that pass Fisher's exact test, with Bonferroni's correction."""
    from scipy.stats import hypergeom

    signs: dict[Any, tuple[float, WarningSign]] = {}
    for index, (label, rule) in enumerate(found if counted else ()):
        failed = labels == label
        leads = np.array([own[index] for _, own in counted])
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
