"""Where two policies' returns part: an experiment with the baseline as the default action."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from causaltraj.core.batches import objects
from causaltraj.core.moments import Moment
from causaltraj.core.text import number
from causaltraj.core.types import Array
from causaltraj.effects.episode_effects import effects_in
from causaltraj.logs.designs import StateDesign, StepDesign
from causaltraj.logs.settings import POLICY_PREFIX
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.models.regression_tree import fit_tree
from causaltraj.models.rules import ONLY_RULE
from causaltraj.models.trees import tree_to_data
from causaltraj.rollout.first_step import names_of_features
from causaltraj.rollout.pilots.bins import with_fitted_bins
from causaltraj.rollout.requests import EPISODES, Episodes, Reader, Request
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import System
from causaltraj.states.abstractions import Exact, MiniGridView, StateAbstraction, StateReader
from causaltraj.states.features import Features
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

    def reader(self) -> StateReader:
        return lambda moment: objects([f"it chooses action {own}" for own in moment.own.tolist()])


@dataclass(frozen=True)
class _FeaturesReader(Reader):
    features: Features
    width: int

    def columns(self, moment: Moment) -> dict[str, Any]:
        return {"values": self.features.rows(moment, self.width)}


def find_losses(
    rollouts: Rollouts, baseline: Any, first: EpisodeSeed, counts_failures: bool, is_gain: bool
) -> list[Loss]:
    """The costliest first, in return or else in failures. A gain stands as the baseline's cost."""
    system = rollouts.system
    default = replace(system.default, rule=POLICY_PREFIX + "baseline", policy=baseline)
    rollouts = rollouts.of(replace(system, default=default))
    if (situations := _situations(rollouts, first)) is None:
        return []
    design = StateDesign(RATE)
    requests = (Request(s, design) for s in first.stream(Purpose.LOG).episodes(MAX_EPISODES))
    episodes = Episodes.joined(rollouts.of(situations).play_each(requests, EPISODES))
    if len(episodes.outcomes) < MIN_EPISODES:
        return []
    if counts_failures:
        has_failed = episodes.is_last & (episodes.outcomes.failed == 1)[episodes.episode]
        episodes = episodes._replace(steps={**episodes.steps, "reward": -1.0 * has_failed})
    effects = effects_in(episodes, design, first.seed)
    changes = _disagreements(episodes)
    effects = effects[effects["state"].isin(changes) & effects["ci_low"].notna()]
    effects = effects.assign(q_value=q_values(effects["p_value"].to_numpy()))
    if is_gain:
        effects = effects.assign(
            effect=-effects["effect"], ci_low=-effects["ci_high"], ci_high=-effects["ci_low"]
        )
    losses = [
        Loss(
            state=row.state,
            words=_words(situations, row.state),
            change=_change_words(system, *changes[row.state]),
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
    read = _FeaturesReader(features, len(names))
    steps = Episodes.joined(
        rollouts.play_each(requests, read, PILOT_SHARE * rollouts.budget.left)
    ).steps
    if not steps or steps["followed"].all() or np.isnan(steps["values"]).all(axis=1).any():
        return None
    # Only there are both policies' actions known.
    values, own, other = (
        steps[n][~steps["followed"]] for n in ("values", "policy_action", "action")
    )
    values = np.nan_to_num(values)
    space = rollouts.system.default.space
    if np.isfinite([*space.low, *space.high]).all():
        code: Any = ActionCode(space.to_settings())
    else:
        code = np.asarray
    gaps = code(own) - code(other)
    vocabulary = rollouts.system.vocabulary(features, names, values)
    tree = tree_to_data(vocabulary.named_leaves(fit_tree(values, gaps, SITUATIONS)))
    return Rules("rules", {"tree": tree, "names": names, "source": features.source}, features)


def _disagreements(episodes: Episodes) -> dict[str, tuple[Array, Array]]:
    """By state, both policies' actions where the baseline took another than the policy would."""
    own, other, states = (episodes.steps[name] for name in ("policy_action", "action", "state"))
    rows = np.flatnonzero((own != other).reshape(len(own), -1).any(axis=1))
    by_state = pd.Series(rows).groupby(states[rows])
    return {str(state): (own[found], other[found]) for state, found in by_state}


def _words(system: System, key: str) -> str:
    abstraction = system.abstraction
    if isinstance(abstraction, Rules | _OwnAction):
        return key if key == ONLY_RULE else f"When {key}"
    words = key_words(system.task, key) if isinstance(abstraction, Exact) else ""
    words = words or abstraction.describe(key)
    return f"{words} (state {key})" if words else f"State {key}"


def _change_words(system: System, ours: Array, theirs: Array) -> str:
    if system.default.space.is_discrete:
        pairs = Counter(zip(ours.tolist(), theirs.tolist(), strict=True))
        own, other = map(system.action_words, pairs.most_common(1)[0][0])
        return f"it {'mostly ' * (len(pairs) > 1)}takes {own}, where the baseline takes {other}"
    gaps = (ours - 1.0 * theirs).mean(axis=0).ravel()
    part = int(np.abs(gaps).argmax())
    direction = "higher" if gaps[part] > 0 else "lower"
    size = number(abs(gaps[part]))
    return f"its action[{part}] is {size} {direction} than the baseline's on average"
