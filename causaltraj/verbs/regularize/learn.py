"""Learning a gate: a table from the Markov model where states recur, and else a network."""

import numpy as np
import pandas as pd
from scipy import special

from causaltraj.logs.designs import StepDesign
from causaltraj.logs.log import Log, log_of_steps
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.models.advantages import Batch
from causaltraj.ranking.elimination import ranking_model, shrunken_effects, solve, typical_effect
from causaltraj.rollout.pilots.network_gate import LearnedGate, learn_network_gate, quantiles_of
from causaltraj.rollout.service import Rollouts
from causaltraj.states.gate_models import GateController, KeyReader, TableGate
from causaltraj.states.rules import Rules

# The sweep starts far below a typical effect, and ends when no state is worth its cost.
FIRST_COST, COST_FACTOR, MAX_COSTS = 1e-3, 1.2, 120
ITERATIONS_PER_COST = 3
SCORE_PER_COST = 3.0
# Later rounds withdraw the policy by the gate so far, and so visit what a gated policy meets.
ROUNDS, FIRST_RATE, LATER_SHARE, LATER_BOUNDS = 3, 0.2, 0.5, (0.1, 0.75)


FIRST_CONTROLLER = GateController(None, float(special.logit(1 - FIRST_RATE)))
# States recur if, in the first tenth of the budget, fewer steps than this are a state's only one.
PROBE_SHARE, MAX_LONE_STEPS = 0.1, 0.3
LENGTH_GUESS = 300


def learn_gate(rollouts: Rollouts, seed: int) -> LearnedGate:
    """This spends what is left of the budget."""
    system = rollouts.system
    if system.features is None and not isinstance(system.abstraction, Rules):
        reader = KeyReader(system.abstraction.name, system.abstraction)
        keyed = rollouts.reading(reader)
        stream = EpisodeSeed(seed, Purpose.LEARNING, 0)
        steps = max(1, int(PROBE_SHARE * rollouts.budget.limit))
        probe = keyed.play_steps(FIRST_CONTROLLER, stream, steps, LENGTH_GUESS)
        if (pd.Series(probe.inputs).value_counts() == 1).sum() < MAX_LONE_STEPS * steps:
            table, played = learn_table_gate(keyed, stream, probe)
            return LearnedGate(table, reader, [], played)
    return learn_network_gate(rollouts, seed)


def learn_table_gate(
    rollouts: Rollouts, stream: EpisodeSeed, probe: Batch
) -> tuple[TableGate, Batch]:
    """`probe` was played by `FIRST_CONTROLLER`, and counts toward the budget."""
    budget = rollouts.budget
    played = probe
    controller = FIRST_CONTROLLER
    for number in range(1, ROUNDS + 1):
        steps = max(1, number * budget.limit // ROUNDS - budget.spent)
        more = rollouts.play_steps(controller, stream, steps, played.episode_length)
        played = Batch.joined([played, more])
        gate = _fitted(played)
        controller = GateController(gate, gate.offset(LATER_SHARE), LATER_BOUNDS)
    return gate, played


def _fitted(played: Batch) -> TableGate:
    """A state's score is the number of costs, in a rising sweep, at which it keeps the policy."""
    log = _as_log(played)
    model, evidence, _ = ranking_model(log, None)
    kept = np.ones(len(model.start), bool)
    solution = solve(model, kept)
    typical = typical_effect(model, solution, kept, evidence)
    counts = np.zeros(len(kept))
    unseen = 0
    for cost in (FIRST_COST * typical * COST_FACTOR**n for n in range(MAX_COSTS if typical else 0)):
        for _ in range(ITERATIONS_PER_COST):
            solution = solve(model, kept, solution, cost)
            before = kept
            kept = shrunken_effects(model, solution, kept, evidence) > cost
            if np.array_equal(before, kept):
                break
        counts = counts + kept
        unseen = unseen + (typical_effect(model, solution, kept, evidence) > cost)
        if not kept.any():
            break
    centre = np.median(counts[log.rows.state])
    scores = SCORE_PER_COST * (counts - centre)
    return TableGate(
        dict(zip(log.rows.keys.tolist(), scores.tolist(), strict=True)),
        float(SCORE_PER_COST * (unseen - centre)),
        quantiles=quantiles_of(scores[log.rows.state]),
        spread_quantiles=quantiles_of(played.spread),
    )


def _as_log(played: Batch) -> Log:
    episode = played.episode
    steps = pd.DataFrame(
        {
            "episode": episode,
            "step": np.arange(len(episode)) - np.searchsorted(episode, episode),
            "state": played.inputs,
            "followed_policy": played.followed,
            "propensity": played.propensity,
            "reward": played.reward,
            "terminated": played.terminated,
        }
    )
    if played.action.ndim == 1:
        steps = steps.assign(action=played.action, policy_action=played.policy_action)
    return log_of_steps(steps, StepDesign())
