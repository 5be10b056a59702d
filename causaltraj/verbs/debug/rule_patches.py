"""Proposing patches over features: the boxes in which another action is predicted to gain most."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
from threadpoolctl import threadpool_limits

from causaltraj.core.types import Array
from causaltraj.edits.patches import Fix, Patch, Patches
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.models.advantages import Batch, Scaling, ValueModel
from causaltraj.models.mlp import HIDDEN, Trainer, updates_for
from causaltraj.models.rule_finder import gainful_rules
from causaltraj.models.rules import Rule
from causaltraj.rollout.defaults import DefaultAction
from causaltraj.rollout.service import Rollouts
from causaltraj.stats.performance import failure_cost
from causaltraj.verbs.debug.exploration import Explorer

RATE = 0.15
REFERENCE_RATE = 0.3
ROUNDS_KEPT = 2
MAX_CANDIDATES = 8
MAX_ACTIONS = 64
MAX_ROWS = 8000
MIN_TRIES = 8
MAX_FEATURES = 3
# A rule is kept at each, since one step's gain says little of how far a patch should reach.
STAGES = (0.25, 0), (1, 0), (5, 0)


class RuleProposer:
    def __init__(
        self,
        default: DefaultAction,
        n_features: int,
        within: Callable[[Rule, Patch], Patch],
        seed: int,
    ) -> None:
        self._space = default.space
        self._has_reference = default.policy is not None
        self._n_features = n_features
        self._within = within
        self._rng = np.random.default_rng(seed)
        self._rounds: deque[Batch] = deque(maxlen=ROUNDS_KEPT)
        self._models: tuple[Scaling, ValueModel, Trainer] | None = None

    def explore(
        self, rollouts: Rollouts, stream: EpisodeSeed, patches: Patches, steps: int
    ) -> None:
        explorer = Explorer(patches, REFERENCE_RATE if self._has_reference else RATE)
        length = self._rounds[-1].episode_length if self._rounds else 300
        self._rounds.append(rollouts.play_steps(explorer, stream, max(1, steps), length))

    def propose(self, patches: Patches) -> list[Fix]:
        played = Batch.joined(self._rounds)
        played = played._replace(
            reward=played.reward - failure_cost(played.returns()) * played.failed
        )
        latest = self._rounds[-1]
        with threadpool_limits(1):
            gains = self._gains(played)[-len(latest.last) :]
        scored: dict[Patch, float] = {}
        for own, better, rows, gain, is_tried in self._pairs(latest, gains):
            sample = self._rng.permutation(rows)[:MAX_ROWS]
            values = latest.inputs[:, : self._n_features]
            for rule in gainful_rules(values[sample], gain[sample], MAX_FEATURES, STAGES):
                inside = rows[rule.holds_in(values[rows])]
                if is_tried[inside].sum() >= MIN_TRIES and (total := gain[inside].sum()) > 0:
                    scored[self._within(rule, Patch("", own, better))] = total
        new = (
            p
            for p in sorted(scored, key=scored.__getitem__, reverse=True)
            if p not in patches.patches
        )
        return [(patch,) for patch in islice(new, MAX_CANDIDATES)]

    def _alternatives(self) -> list[int | None]:
        return (
            [None] if self._has_reference else [*range(self._space.low[0], self._space.high[0] + 1)]
        )

    def _gains(self, played: Batch) -> Array:
        """[steps, alternatives] The advantage of each over the patched policy's action."""
        width = played.inputs.shape[1]
        alternatives = self._alternatives()
        self._models = self._models or (
            Scaling(played.inputs),
            ValueModel(width, 0, self._rng),
            Trainer([width, *HIDDEN, 1 + len(alternatives)], self._rng),
        )
        scaling, values, effects = self._models
        inputs = scaling(played.inputs)
        updates = 2 * updates_for(len(self._rounds[-1].last))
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
        self, played: Batch, gains: Array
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
