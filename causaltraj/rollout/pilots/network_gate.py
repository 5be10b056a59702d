"""Learning a gate over features, by policy iteration on the coins of randomized play.

Each round fits the value of a step, regresses the steps' advantages on their coins to get the
effect of following the policy, and adds that effect to the gate's log odds. The effect counts
the policy steps that acting now saves later, as well as the reward.
"""

import math
from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special
from threadpoolctl import threadpool_limits

from causaltraj.core.types import Array
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.models.advantages import Batch, Scaling, ValueModel
from causaltraj.models.boosting import boosted_fit, import_lightgbm
from causaltraj.models.mlp import HIDDEN, MLP, RATE, Trainer, updates_for
from causaltraj.rollout.controllers import DEFAULT_ALONE, POLICY_ALONE
from causaltraj.rollout.first_step import names_of_features
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import System
from causaltraj.states.abstractions import StateAbstraction
from causaltraj.states.gate_models import (
    ActionCode,
    FeatureReader,
    GateController,
    GateModel,
    NetworkGate,
    offset_for,
)

ROUNDS = 12
ROUNDS_KEPT = 3
MIN_ROUND_STEPS = 500
# Every step keeps some chance of either arm, so that its effect can be learned.
PROPENSITY_BOUNDS = (0.05, 0.98)
FIRST_SHARE = 0.8
TARGET_RECOVERED = 0.75
FLOOR_QUANTILE = 0.15
STEP_BOUNDS = (-2, 4)
# Log odds that grew without bound would spend the network on steps that are long settled.
MAX_SCORE = 8.0
COST_SCALE = 0.2  # keeps the cost's values near the reward's, as they share a network
REFERENCE_SHARE = 0.03  # of the budget, for the policy alone, and half that for the default alone


class References(NamedTuple):
    """Mean returns and episode lengths of the policy alone and of the default action alone."""

    policy_return: float
    default_return: float
    policy_length: float
    default_length: float

    def recovered(self, mean_return: float) -> float:
        gain = self.policy_return - self.default_return
        return (mean_return - self.default_return) / gain if gain > 0 else math.nan


class LearnedGate(NamedTuple):
    model: GateModel
    reader: StateAbstraction  # gives the model's inputs
    names: list[str]  # of the features
    steps: Batch  # the last that it learned from


def feature_reader(system: System) -> FeatureReader:
    features = system.features or system.default_features
    code = ActionCode(system.settings.action_space)
    return FeatureReader("", features, code, system.default.rule == "repeat")


def learn_network_gate(
    rollouts: Rollouts, seed: int, references: References | None = None
) -> LearnedGate:
    """This spends what is left of the budget."""
    import_lightgbm()  # If it cannot load, say so before any step is played.
    default = rollouts.system.default
    reader = feature_reader(rollouts.system)
    rollouts = rollouts.reading(reader)
    stream = EpisodeSeed(seed, Purpose.LEARNING, 0)
    names = names_of_features(rollouts, stream, reader.features)
    references = references or _references(rollouts, stream)
    is_uniform = default.rule == "random" and not default.masked

    steps = rollouts.budget.left
    n_rounds = int(np.clip(steps // MIN_ROUND_STEPS, 1, ROUNDS))
    batches: deque[Batch] = deque(maxlen=ROUNDS_KEPT)
    controller = GateController(None, float(special.logit(FIRST_SHARE)), PROPENSITY_BOUNDS)
    learner = None
    length = references.policy_length
    for size in np.diff(np.arange(n_rounds + 1) * steps // n_rounds).tolist():
        played = rollouts.play_steps(controller, stream, size, length)
        batches.append(played)
        recent = Batch.joined(batches)
        length = played.episode_length
        # More threads would be slower on matrices this small, and would change the last bits.
        with threadpool_limits(1):
            learner = learner or _Learner(played, reader.code if is_uniform else None, seed)
            gate = NetworkGate(learner.improve(recent, updates_for(size)), reader.features.source)
            scores = gate.network(played.inputs)[:, 0].astype(float)
        recovered = references.recovered(played.returns().mean())
        share = _next_share(played.propensity.mean(), recovered)
        controller = GateController(gate, offset_for(scores, share), PROPENSITY_BOUNDS)
    gate = replace(
        gate, quantiles=quantiles_of(scores), spread_quantiles=quantiles_of(recent.spread)
    )
    return LearnedGate(gate, reader, names, recent)


def _references(rollouts: Rollouts, stream: EpisodeSeed) -> References:
    steps = max(2, int(REFERENCE_SHARE * rollouts.budget.limit))
    longest = rollouts.system.step_limit
    policy = rollouts.play_steps(POLICY_ALONE, stream, steps, longest)
    default = rollouts.play_steps(DEFAULT_ALONE, stream, steps // 2, longest)
    returns = policy.returns().mean(), default.returns().mean()
    return References(*returns, policy.episode_length, default.episode_length)


def quantiles_of(values: Array) -> list[float]:
    return (
        [] if np.isnan(values).any() else np.quantile(values, (np.arange(200) + 0.5) / 200).tolist()
    )


def _next_share(share: float, recovered: float) -> float:
    """Withdraw the policy while the reward holds, and bring it back where it does not."""
    change = (
        np.clip(3 * (TARGET_RECOVERED - recovered), -0.6, 0.6) if math.isfinite(recovered) else 0
    )
    return float(special.expit(special.logit(share) + change).clip(0.1, 0.95))


class _Learner:
    def __init__(self, first: Batch, code: ActionCode | None, seed: int) -> None:
        """`code` is given if default actions are uniform, so that their luck can be modelled."""
        rng = np.random.default_rng(seed)
        width = first.inputs.shape[1]
        self._scaling = Scaling(first.inputs)
        self._code = code
        n_draw_terms = 0 if code is None else code(first.action[:1]).shape[1]
        self._values = ValueModel(width, 1, rng)
        self._effects = Trainer([width, *HIDDEN, 2 + n_draw_terms], rng)
        self._scores = Trainer([width, *HIDDEN, 1], rng)

    def improve(self, played: Batch, updates: int) -> MLP:
        inputs = self._scaling(played.inputs)
        advantage = self._advantage(played, inputs, updates)
        if advantage.any():
            effect = self._effect(played, inputs, advantage / advantage.std(), updates)
            # The lowest estimates are mostly noise, and would become traps for an episode.
            effect = np.maximum(effect, np.quantile(effect, FLOOR_QUANTILE))
            step = (effect - np.median(effect)) / (np.abs(effect - effect.mean()).mean() or 1)
            target = self._scores.network(inputs)[:, 0] + step.clip(*STEP_BOUNDS)
            target = np.clip(target - np.median(target), -MAX_SCORE, MAX_SCORE)
            self._scores.fit_targets(inputs, target[:, None], updates, RATE)
        return self._scaling.folded_into(self._scores.network)

    def _advantage(self, played: Batch, inputs: Array, updates: int) -> Array:
        """Per step, how much better things went than expected, in reward and policy steps."""
        # Counting policy steps from their mean makes the cost that of their share, so that
        # ending an episode early saves nothing.
        cost = (played.propensity - played.propensity.mean()) * COST_SCALE
        reward, cost = self._values.advantages(played, inputs, updates, cost)
        cost = cost / COST_SCALE
        treatment_residual = played.followed - played.propensity
        # The price of a policy step is what the marginal one earns.
        now = treatment_residual @ treatment_residual
        price = max(treatment_residual @ reward, 0) / max(
            now + treatment_residual @ cost, 0.25 * now
        )
        return reward - price * cost

    def _effect(self, played: Batch, inputs: Array, advantage: Array, updates: int) -> Array:
        """Robinson's regression on the centred coin, by a network and by trees, averaged."""
        treatment_residual = played.followed - played.propensity
        terms = [treatment_residual, np.ones(len(inputs))]
        if self._code is not None:
            terms.append(self._code(played.action) * ~played.followed[:, None])
        smooth = self._effects.fit_slopes(inputs, np.column_stack(terms), advantage, updates)[:, 0]
        rough = boosted_fit(inputs, advantage / treatment_residual, treatment_residual**2)
        return (smooth + rough) / 2
