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
from causaltraj.models.signs import find_sign
from causaltraj.rollout.engine import Episode
from causaltraj.rollout.feature_rows import FeatureRowsReader, Observed
from causaltraj.rollout.first_step import names_of_features
from causaltraj.rollout.requests import Outcome, Request
from causaltraj.rollout.service import Rollouts
from causaltraj.states.features import Features
from causaltraj.states.vocabulary import Vocabulary
from causaltraj.verbs.evaluate.evaluation import WarningSign

MAX_FINDING_EPISODES = 500
MAX_KEPT_NUMBERS = 8000  # of each episode that signs are found on
MIN_FAILURES = 3
MAX_ENDINGS = 3
SIGNS_PER_ENDING = 2
ERROR_RATE = 0.05
# An episode's last steps are the failure itself, and no warning of it.
LAST_STEPS, LAST_SHARE = 10, 0.1


class Played(NamedTuple):
    episodes: list[Outcome]
    signs: list[WarningSign]


def _early(values: Array) -> Array:
    return values[: len(values) - min(LAST_STEPS, int(LAST_SHARE * len(values)))]


class _FindingReader(FeatureRowsReader):
    def result(self, episode: Episode) -> Observed:
        outcome, values = super().result(episode)
        early = _early(values)
        stride = 1 + early.size // MAX_KEPT_NUMBERS
        return Observed(outcome, early[::-stride][::-1].copy())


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
        held = (rule.holds_in(_early(values)) for rule in self._rules)
        return outcome, [len(values) - int(h.argmax()) if h.any() else 0 for h in held]


def play_with_signs(rollouts: Rollouts, first: EpisodeSeed, episodes: int) -> Played:
    """Signs are found on the first episodes, and counted on the others."""

    def requests(start: int, stop: int) -> Iterator[Request]:
        return map(Request, islice(first.replayables(start), stop - start))

    features = rollouts.system.readable_features
    if features is None:
        return Played(rollouts.play_each(requests(0, episodes)), [])
    names = names_of_features(rollouts, first.replayable(0), features)
    wanted = requests(0, min(episodes // 2, MAX_FINDING_EPISODES))
    seen = rollouts.play_each(wanted, partial(_FindingReader, features), rollouts.budget.left / 2)
    played = [one.outcome for one in seen]
    rest = requests(len(seen), episodes)
    is_even = {one.values.shape[1] for one in seen} == {len(names)}
    found = list(_found_signs(seen)) if is_even and names else []
    if not found:
        return Played(played + rollouts.play_each(rest), [])
    rules = [rule for _, rule in found]
    counted = rollouts.play_each(rest, partial(_CountingReader, rules, len(names), features))
    played += [outcome for outcome, _ in counted]
    return Played(played, _borne_out(found, counted, _vocabulary(names, seen, features)))


def _vocabulary(names: Sequence[str], seen: Sequence[Observed], features: Features) -> Vocabulary:
    return Vocabulary.of(names, np.concatenate([one.values for one in seen]), features.digits)


def _found_signs(seen: Sequence[Observed]) -> Iterator[tuple[str, Rule]]:
    """An ending's second sign is sought among the episodes that the first does not flag."""
    endings = [one.outcome.ending for one in seen]
    failures = [ending.label for ending in endings if ending.failed]
    for label in sorted(dict.fromkeys(failures), key=failures.count, reverse=True)[:MAX_ENDINGS]:
        left = list(seen)
        for _ in range(SIGNS_PER_ENDING):
            failed = np.array([one.outcome.ending.label == label for one in left])
            if failed.sum() < MIN_FAILURES:
                break
            if (rule := find_sign([one.values for one in left], failed)) is None:
                break
            yield label, rule
            left = [one for one in left if not rule.holds_in(one.values).any()]


def _borne_out(
    found: Sequence[tuple[str, Rule]],
    counted: Sequence[tuple[Outcome, list[int]]],
    vocabulary: Vocabulary,
) -> list[WarningSign]:
    """Those that pass Fisher's exact test, with Bonferroni's correction."""
    from scipy.stats import hypergeom

    signs: dict[Any, tuple[float, WarningSign]] = {}
    for index, (label, rule) in enumerate(found if counted else ()):
        failed = np.array([outcome.ending.label == label for outcome, _ in counted])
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
