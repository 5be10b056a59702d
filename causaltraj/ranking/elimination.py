"""Rankings from the Markov model: `impact:markov` and `elimination`."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from causaltraj.core.progress import late_progress_bar
from causaltraj.core.types import Array
from causaltraj.effects.inference.contrast import arm_means, arm_sums
from causaltraj.effects.inference.testing import row_coins
from causaltraj.effects.markov_model import (
    Transitions,
    TwoArmModel,
    fit_model,
    move_sums,
    row_weights,
    summed_model,
    transitions_of,
    weighted_model,
)
from causaltraj.effects.missed_effects import missed_effects
from causaltraj.effects.state_sums import sum_log
from causaltraj.effects.weights import arm_weights
from causaltraj.logs.log import Log, column
from causaltraj.logs.rows import Rows
from causaltraj.models.markov import Solver
from causaltraj.ranking.scores import RankOptions, Scores
from causaltraj.stats.randomization import uniformity_p_value

MAX_ACTIONS = 32
SIGNIFICANCE = 1e-4
DROPPED_PER_ROUND = 0.06
# A large log's model with more transitions than this drops more a round, up to the second share.
USUAL_TRANSITIONS, MAX_DROPPED = 500_000, 0.4
# A state with this many rows in its smaller arm is trusted halfway. Without shrinking, a state
# whose default was never drawn would look harmless to prune.
HALF_TRUST_ROWS = 5
# Rounds drop at least one state in this many, which bounds their number in a large log.
STATES_PER_MIN_DROPPED = 2500
MISSED_EFFECT_LEVEL = 0.05


class Solution(NamedTuple):
    values: Array
    visits: Array  # expected and discounted
    method: int  # the solver's, for the next round to start from


class CoinEvidence(NamedTuple):
    """What the experiment says of each state with no model, where the model may be wrong."""

    may_harm: Array
    missed: Array  # the part of the effect that the model clearly misses


def markov_impact(log: Log, options: RankOptions) -> Scores:
    keys, model, evidence, notes = _fitted(log, options)
    everything = np.ones(len(keys), bool)
    scores = impacts(model, solve(model, everything), everything, evidence)
    return Scores(keys, scores, "impact:markov", notes, is_markov=True)


def elimination(log: Log, options: RankOptions) -> Scores:
    """Prune the least important states, solve the model again, and repeat.

    A decision that only matters together with another loses its impact when that one goes. A
    state's score is the share of all states that went before it.
    """
    keys, model, evidence, notes = _fitted(log, options)
    size = sum(moves.nnz for moves in model.moves) / USUAL_TRANSITIONS if log.is_large else 1
    dropped_per_round = np.clip(DROPPED_PER_ROUND * size, DROPPED_PER_ROUND, MAX_DROPPED)
    n_states = len(keys)
    kept = np.ones(n_states, bool)
    scores = np.zeros(n_states)
    tie_break = np.random.default_rng(options.seed).permutation(n_states)
    least = max(1, n_states // STATES_PER_MIN_DROPPED)
    solution = None
    with late_progress_bar("Ranking states", n_states, show=options.progress) as advance:
        while (left := np.flatnonzero(kept)).size:
            solution = solve(model, kept, solution)
            impact = impacts(model, solution, kept, evidence)[left]
            impact = np.round(impact / (np.abs(impact).max() or 1), 9)
            count = min(len(left), max(least, int(dropped_per_round * len(left))))
            dropped = left[np.lexsort((tie_break[left], impact))[:count]]
            scores[dropped] = (n_states - len(left) + np.arange(count)) / n_states
            kept[dropped] = False
            advance(count)
    return Scores(keys, scores, "elimination", notes, is_markov=True)


def impacts(model: TwoArmModel, solution: Solution, kept: Array, evidence: CoinEvidence) -> Array:
    """Shrunken effect times expected visits, when the policy acts only in the `kept` states."""
    return solution.visits * shrunken_effects(model, solution, kept, evidence)


def shrunken_effects(
    model: TwoArmModel, solution: Solution, kept: Array, evidence: CoinEvidence
) -> Array:
    effects = model.effects(solution.values) + evidence.missed
    effects = np.where(evidence.may_harm, effects, np.maximum(effects, 0))
    trust = 1 - HALF_TRUST_ROWS / (HALF_TRUST_ROWS + model.sizes.min(axis=0))
    return trust * effects + (1 - trust) * typical_effect(model, solution, kept, evidence)


def typical_effect(
    model: TwoArmModel, solution: Solution, kept: Array, evidence: CoinEvidence
) -> float:
    effects = model.effects(solution.values) + evidence.missed
    visits = solution.visits
    return float((visits * np.abs(effects))[kept].sum() / (visits[kept].sum() or 1))


def solve(
    model: TwoArmModel, kept: Array, last: Solution | None = None, cost: float = 0
) -> Solution:
    """`cost` is charged for each policy step. The `last` round's solution is the first guess."""
    system, rewards = model.system(kept)
    solver = Solver(system) if last is None else Solver(system, last.method)
    values = solver.solve(rewards - cost * kept, last and last.values)
    visits = solver.solve(model.start, last and last.visits, transposed=True)
    return Solution(values, visits, solver.method)


def ranking_model(
    log: Log, discount: float | None
) -> tuple[TwoArmModel, CoinEvidence, tuple[str, ...]]:
    transitions = transitions_of(log, discount)
    may_harm = _default_did_better(log.rows, transitions.discount)
    evidence = CoinEvidence(may_harm, _clearly_missed(log, transitions))
    return pooled_model(log, transitions), evidence, transitions.notes


def _fitted(
    log: Log, options: RankOptions
) -> tuple[Array, TwoArmModel, CoinEvidence, tuple[str, ...]]:
    """The states' keys and `ranking_model`, which for a large log comes from one pass."""
    if not log.is_large:
        return log.rows.keys, *ranking_model(log, options.discount)
    pilot = log.pilot
    transitions = transitions_of(pilot, options.discount)
    found = sum_log(log, partial(_model_sums, transitions.discount), options)
    missed = pd.Series(_clearly_missed(pilot, transitions), pilot.rows.keys)
    policy, default = arm_means(found.sums).T
    evidence = CoinEvidence(policy < default, missed.reindex(found.keys, fill_value=0).to_numpy())
    model = summed_model(found.sums, transitions.discount)
    note = (
        "The model is fitted to the whole log, and checked on its first "
        f"{pilot.n_episodes:,} episodes."
    )
    return found.keys.to_numpy(), model, evidence, (*transitions.notes, note)


def _model_sums(discount: float, log: Log) -> dict[str, Any]:
    rows = log.rows
    returns = rows.returns_onward(discount)
    _, sums = arm_sums(rows.episode, rows.state, arm_weights(log), returns, rows.n_states)
    return sums | move_sums(log, discount)


def _clearly_missed(log: Log, transitions: Transitions) -> Array:
    missed = missed_effects(log, transitions)
    return missed.effect * missed.significant(MISSED_EFFECT_LEVEL)


def _default_did_better(rows: Rows, discount: float) -> Array:
    """[states] Does the model-free estimate favour the default?

    Where the state is not Markov, the model can call a vital decision harmful and prune it
    first. So its negative effects are clipped unless the model-free estimate agrees.
    """
    coins = row_coins(rows, rows.returns_onward(discount))
    return coins.sum(coins.score * (coins.heads - coins.chance)) < 0


def pooled_model(log: Log, transitions: Transitions) -> TwoArmModel:
    """The pooled model where the log allows it, and the plain one elsewhere."""
    rows = log.rows
    actions = _uniform_actions(log)
    if actions is None:
        return fit_model(log, transitions)
    taken, chosen, n_actions = actions
    agrees = taken == chosen
    cell = rows.state * n_actions + taken
    n_cells = rows.n_states * n_actions

    weight = row_weights(log)

    def per_row(counted: Array, index: Array, size: int, at: Array) -> Array:
        return np.bincount(index[counted], weight[counted], size)[at]

    everywhere = np.ones(len(taken), bool)
    visits = per_row(everywhere, rows.state, rows.n_states, rows.state)
    agreeing = per_row(agrees, rows.state, rows.n_states, rows.state)
    as_choice = per_row(everywhere, rows.state * n_actions + chosen, n_cells, cell)
    as_deviation = per_row(~agrees, cell, n_cells, cell)
    # The default agrees with the policy once in n_actions, and takes each other action as often.
    with np.errstate(invalid="ignore", divide="ignore"):
        default_weight = np.where(agrees, 1 / agreeing, (1 - as_choice / visits) / as_deviation)
    default_weight[weight == 0] = 0
    return weighted_model(rows, transitions, np.array([default_weight, agrees]), weight)


def _uniform_actions(log: Log) -> tuple[Array, Array, int] | None:
    """The actions taken and chosen, as codes, if the default ones are uniform on a few values."""
    if not all(
        pd.api.types.is_integer_dtype(log.steps.get(n)) for n in ("action", "policy_action")
    ):
        return None
    both = np.r_[column(log, "action"), column(log, "policy_action")]
    codes, values = pd.factorize(both, sort=True, use_na_sentinel=False)
    (taken, chosen) = np.split(codes, 2)
    n = len(values)
    mutated = ~log.rows.followed
    if not 1 < n <= MAX_ACTIONS or not mutated.any() or (taken != chosen)[~mutated].any():
        return None
    # A fixed, repeated or masked default shows as a pattern given the choice or the last action.
    for given in (chosen, np.roll(taken, 1)):
        table = np.bincount((given * n + taken)[mutated], minlength=n * n).reshape(n, n)
        if uniformity_p_value(table[table.any(axis=1)]) < SIGNIFICANCE:
            return None
    return taken, chosen, n
