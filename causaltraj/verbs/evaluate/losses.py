"""Where a loss comes from: a randomized experiment with the baseline as the default action."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from causaltraj.core.text import number
from causaltraj.effects.episode_effects import effects_in
from causaltraj.logs.designs import StateDesign, StepDesign
from causaltraj.logs.settings import POLICY_PREFIX
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.models.regression_tree import fit_tree
from causaltraj.models.rules import ONLY_RULE
from causaltraj.models.trees import tree_to_data
from causaltraj.rollout.engine import Episode, Step
from causaltraj.rollout.feature_rows import FeatureRowsReader
from causaltraj.rollout.first_step import names_of_features
from causaltraj.rollout.pilots.bins import with_fitted_bins
from causaltraj.rollout.requests import Reader, Request
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import System
from causaltraj.states.abstractions import Exact, KeyFunction, MiniGridView, StateAbstraction
from causaltraj.states.features import POLICY_OUTPUT, Features
from causaltraj.states.gate_models import ActionCode
from causaltraj.states.rules import Rules
from causaltraj.stats.multiplicity import DISCOVERY_LEVEL, q_values
from causaltraj.tasks.words import key_words
from causaltraj.verbs.evaluate.evaluation import Loss

RATE = 0.5
MAX_EPISODES = 3000
MIN_EPISODES = 10
PILOT_EPISODES, PILOT_SHARE = 100, 0.05
SITUATIONS = 8
MAX_LOSSES = 8


@dataclass(frozen=True)
class _OwnAction(StateAbstraction):
    """On pixels, the policy's own choice is all that can be said of a step in words."""

    needs_policy = True

    def key_function(self) -> KeyFunction:
        return lambda observation, env, info: f"it chooses action {info[POLICY_OUTPUT].action}"


class _DisagreementReader(FeatureRowsReader):
    is_lazy = False

    def result(self, episode: Episode) -> tuple[Any, list[Step]]:
        """The features and the steps at which both policies' actions are known."""
        mutated = [index for index, step in enumerate(episode.steps) if not step.followed]
        return super().result(episode).values[mutated], [episode.steps[i] for i in mutated]


def find_losses(
    rollouts: Rollouts, baseline: Any, first: EpisodeSeed, counts_failures: bool
) -> list[Loss]:
    """The costliest first, in return or else in failures."""
    system = rollouts.system
    default = replace(system.default, rule=POLICY_PREFIX + "baseline", policy=baseline)
    rollouts = rollouts.of(replace(system, default=default))
    if (situations := _situations(rollouts, first)) is None:
        return []
    design = StateDesign(RATE)
    requests = (Request(s, design) for s in first.stream(Purpose.LOG).episodes(MAX_EPISODES))
    episodes = rollouts.of(situations).play_each(requests, Reader)
    if len(episodes) < MIN_EPISODES:
        return []
    if counts_failures:
        is_flagged = any(episode.ending.has_flag for episode in episodes)
        episodes = [_paid_by_failure(episode, is_flagged) for episode in episodes]
    effects = effects_in(episodes, design, first.seed)
    changes = _disagreements(episodes)
    effects = effects[effects["state"].isin(changes) & effects["ci_low"].notna()]
    effects = effects.assign(q_value=q_values(effects["p_value"].to_numpy()))
    losses = [
        Loss(
            state=row.state,
            words=_words(situations, row.state),
            change=_change_words(system, changes[row.state]),
            met=row.met,
            cost=-row.effect,
            ci_low=-row.ci_high,
            ci_high=-row.ci_low,
            clear=bool(row.q_value < DISCOVERY_LEVEL and row.ci_high < 0),
        )
        for row in effects[effects["effect"] < 0].itertuples()
    ]
    return sorted(losses, key=lambda loss: (not loss.clear, -loss.cost * loss.met))[:MAX_LOSSES]


def _situations(rollouts: Rollouts, first: EpisodeSeed) -> System | None:
    """States that recur serve as they are. Elsewhere, rules sort the ways of disagreeing."""
    system = rollouts.system
    features = system.readable_features
    is_view = isinstance(system.abstraction, MiniGridView) and system.task_features is not None
    if not (isinstance(system.abstraction, Rules) or is_view or system.features):
        return with_fitted_bins(rollouts, first.seed, RATE)
    if features is not None:
        rules = _disagreement_rules(rollouts.of(system.without_states()), first, features)
        return None if rules is None else system.with_abstraction(rules)
    if system.default.space.is_discrete:
        return system.with_abstraction(_OwnAction("own action"))
    return None


def _disagreement_rules(rollouts: Rollouts, first: EpisodeSeed, features: Features) -> Rules | None:
    seeds = first.stream(Purpose.LEARNING).episodes(PILOT_EPISODES)
    names = names_of_features(rollouts, seeds[0], features)
    requests = (Request(seed, StepDesign(RATE)) for seed in seeds)
    read = partial(_DisagreementReader, features)
    seen = rollouts.play_each(requests, read, PILOT_SHARE * rollouts.budget.left)
    steps = [step for _, own in seen for step in own]
    if not steps or {values.shape[1] for values, _ in seen} != {len(names)}:
        return None
    values = np.nan_to_num(np.concatenate([values for values, _ in seen]))
    space = rollouts.system.default.space
    if np.isfinite([*space.low, *space.high]).all():
        code: Any = ActionCode(space.to_settings())
    else:
        code = np.ravel
    gaps = np.array([code(step.policy_action) - code(step.action) for step in steps])
    vocabulary = rollouts.system.vocabulary(features, names, values)
    tree = tree_to_data(vocabulary.named_leaves(fit_tree(values, gaps, SITUATIONS)))
    return Rules("rules", {"tree": tree, "names": names, "source": features.source}, features)


def _paid_by_failure(episode: Episode, is_flagged: bool) -> Episode:
    *earlier, last = (step._replace(reward=0.0) for step in episode.steps)
    ending = episode.ending.without_success() if is_flagged else episode.ending
    cost = float(bool(ending.failed))
    return episode._replace(steps=[*earlier, last._replace(reward=-cost)])


def _disagreements(episodes: Sequence[Episode]) -> dict[str, list[Step]]:
    """By state, the steps at which the baseline took another action than the policy would have."""
    found: dict[str, list[Step]] = {}
    for step in (step for episode in episodes for step in episode.steps if not step.followed):
        if not np.array_equal(step.action, step.policy_action):
            found.setdefault(step.state, []).append(step)
    return found


def _words(system: System, key: str) -> str:
    abstraction = system.abstraction
    if isinstance(abstraction, Rules | _OwnAction):
        return key if key == ONLY_RULE else f"When {key}"
    words = key_words(system.task, key) if isinstance(abstraction, Exact) else ""
    words = words or abstraction.describe(key)
    return f"{words} (state {key})" if words else f"State {key}"


def _change_words(system: System, steps: Sequence[Step]) -> str:
    if system.default.space.is_discrete:
        pairs = Counter((step.policy_action, step.action) for step in steps)
        own, other = map(system.action_words, pairs.most_common(1)[0][0])
        return f"it {'mostly ' * (len(pairs) > 1)}takes {own}, where the baseline takes {other}"
    gaps = np.mean([np.ravel(s.policy_action) - 1.0 * np.ravel(s.action) for s in steps], axis=0)
    part = int(np.abs(gaps).argmax())
    direction = "higher" if gaps[part] > 0 else "lower"
    size = number(abs(gaps[part]))
    return f"its action[{part}] is {size} {direction} than the baseline's on average"
