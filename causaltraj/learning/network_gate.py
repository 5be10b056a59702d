"""Learning a gate over features, by policy iteration on the coins of randomized play.

Each round fits the value of a step, regresses the steps' advantages on their coins to get the
effect of following the policy, and adds that effect to the gate's log odds. The effect counts
the policy steps that acting now saves later, as well as the reward.
"""

import math
from collections import deque
from dataclasses import replace

import numpy as np
from scipy import special
from threadpoolctl import threadpool_limits

from causaltraj.core.types import Array
from causaltraj.learning.play import Player, References, Round
from causaltraj.learning.training import HIDDEN, RATE, Trainer, updates_for
from causaltraj.learning.values import Scaling, ValueModel
from causaltraj.states.gate_models import (
    ActionCode,
    FeatureReader,
    GateController,
    NetworkGate,
    offset_for,
)
from causaltraj.states.network import Perceptron

ROUNDS, ROUNDS_KEPT = 12, 3
LEAST_ROUND_STEPS = 500
# Every step keeps some chance of either arm, so that its effect can be learned.
PROPENSITY_BOUNDS = (0.05, 0.98)
FIRST_SHARE, TARGET_RECOVERED = 0.8, 0.75
FLOOR_QUANTILE, STEP_BOUNDS, LARGEST_SCORE = 0.15, (-2, 4), 8.0
COST_SCALE = 0.2  # keeps the cost's values near the reward's, as they share a network
TREES = {
    **{"num_iterations": 40, "num_leaves": 15, "min_data_in_leaf": 200, "max_bin": 63},
    **{"num_threads": 1, "deterministic": True, "force_row_wise": True, "verbose": -1},
}


def learn_network_gate(
    player: Player,
    reader: FeatureReader,
    is_uniform: bool,
    references: References,
    steps: int,
    seed: int,
) -> tuple[NetworkGate, Round]:
    """The gate, and the rounds that it was last fitted on."""
    n_rounds = int(np.clip(steps // LEAST_ROUND_STEPS, 1, ROUNDS))
    sizes = np.diff(np.arange(n_rounds + 1) * steps // n_rounds).tolist()
    rounds: deque[Round] = deque(maxlen=ROUNDS_KEPT)
    controller = GateController(None, float(special.logit(FIRST_SHARE)), PROPENSITY_BOUNDS)
    learner, length = None, references.policy_length
    for size in sizes:
        rounds.append(played := player.play(controller, size, length))
        recent, length = Round.joined(rounds), played.episode_length
        # More threads would be slower on matrices this small, and would change the last bits.
        with threadpool_limits(1):
            learner = learner or _Learner(played, reader.code if is_uniform else None, seed)
            gate = NetworkGate(learner.improve(recent, updates_for(size)), reader.features.source)
            scores = gate.network(played.inputs)[:, 0].astype(float)
        recovered = references.recovered(played.returns().mean())
        share = _next_share(played.propensity.mean(), recovered)
        controller = GateController(gate, offset_for(scores, share), PROPENSITY_BOUNDS)
    return replace(
        gate, quantiles=quantiles_of(scores), spread_quantiles=quantiles_of(recent.spread)
    ), recent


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
    def __init__(self, first: Round, code: ActionCode | None, seed: int) -> None:
        """`code` is given if default actions are uniform, so that their luck can be modelled."""
        rng, width = np.random.default_rng(seed), first.inputs.shape[1]
        self._scaling, self._code = Scaling(first.inputs), code
        n_draw_terms = 0 if code is None else len(code(first.action[0]))
        self._values = ValueModel(width, 1, rng)
        self._effects = Trainer([width, *HIDDEN, 2 + n_draw_terms], rng)
        self._scores = Trainer([width, *HIDDEN, 1], rng)

    def improve(self, played: Round, updates: int) -> Perceptron:
        inputs = self._scaling(played.inputs)
        advantage = self._advantage(played, inputs, updates)
        if advantage.any():
            effect = self._effect(played, inputs, advantage / advantage.std(), updates)
            # The lowest estimates are mostly noise, and would become traps for an episode.
            effect = np.maximum(effect, np.quantile(effect, FLOOR_QUANTILE))
            step = (effect - np.median(effect)) / (np.abs(effect - effect.mean()).mean() or 1)
            target = self._scores.network(inputs)[:, 0] + step.clip(*STEP_BOUNDS)
            target = np.clip(target - np.median(target), -LARGEST_SCORE, LARGEST_SCORE)
            self._scores.fit_targets(inputs, target[:, None], updates, RATE)
        return self._scaling.folded_into(self._scores.network)

    def _advantage(self, played: Round, inputs: Array, updates: int) -> Array:
        """Per step, how much better things went than expected, in reward and policy steps."""
        # Counting policy steps from their mean makes the cost that of their share, so that
        # ending an episode early saves nothing.
        cost = (played.propensity - played.propensity.mean()) * COST_SCALE
        reward, cost = self._values.advantages(played, inputs, updates, cost)
        cost, surprise = cost / COST_SCALE, played.followed - played.propensity
        # The price of a policy step is what the marginal one earns.
        now = surprise @ surprise
        price = max(surprise @ reward, 0) / max(now + surprise @ cost, 0.25 * now)
        return reward - price * cost

    def _effect(self, played: Round, inputs: Array, advantage: Array, updates: int) -> Array:
        """Robinson's regression on the centred coin, by a network and by trees, averaged."""
        import lightgbm

        surprise = played.followed - played.propensity
        terms = [surprise, np.ones(len(inputs))]
        if self._code is not None:
            terms.append(self._code.of_all(played.action) * ~played.followed[:, None])
        smooth = self._effects.fit_slopes(inputs, np.column_stack(terms), advantage, updates)[:, 0]
        data = lightgbm.Dataset(inputs, advantage / surprise, weight=surprise**2)
        return (smooth + lightgbm.train(TREES, data).predict(inputs, num_threads=1)) / 2
