"""Ranking a large log from one pass over its parts."""

from concurrent.futures import Executor

import numpy as np
import pandas as pd

from causaltraj.effects.fit import Options
from causaltraj.effects.markov_model import transitions_of
from causaltraj.effects.missed_effects import missed_effects
from causaltraj.effects.sums.passes import Outcome, sum_log, summed_fit
from causaltraj.effects.sums.state_sums import model_from_sums
from causaltraj.logs.designs import FORKING, SAMPLED
from causaltraj.logs.large import LargeLog
from causaltraj.logs.log import Log
from causaltraj.ranking.causal import effect_scores
from causaltraj.ranking.elimination import (
    DROPPED_PER_ROUND,
    MISSED_EFFECT_LEVEL,
    CoinEvidence,
    elimination_scores,
    impact_scores,
)
from causaltraj.ranking.scores import RankOptions, Scores
from causaltraj.states.catalogue import logged_abstraction
from causaltraj.states.rules import Rules

# A model with more transitions than this drops more states a round, up to the second share.
USUAL_TRANSITIONS, MAX_DROPPED = 500_000, 0.4
BY_EFFECTS = tuple(f"{kind}:{name}" for kind in ("effect", "impact") for name in ("ipw", "aipw"))


def streamed_method(log: Log, method: str) -> str | None:
    """The method in full, if a pass can compute it for this log. The others take a sample."""
    if not log.is_large or log.design in FORKING:
        return None
    if method == "auto" and not isinstance(logged_abstraction(log), Rules):
        method = "impact" if log.design == SAMPLED else "elimination"
    defaults = {
        "effect": "effect:ipw",
        "impact": "impact:ipw" if log.design == SAMPLED else "impact:markov",
    }
    method = defaults.get(method, method)
    return method if method in ("elimination", "impact:markov", "frequency", *BY_EFFECTS) else None


def streamed_scores(
    log: LargeLog, method: str, options: RankOptions, executor: Executor | None
) -> tuple[pd.Index, Scores]:
    if method in BY_EFFECTS:
        asked = Options(options.discount, progress=options.progress)
        keys, fit = summed_fit(log, asked, method.endswith("aipw"), executor)
        weight = fit.visits if method.startswith("impact") else 1
        return keys, effect_scores(fit, fit.effect * weight, method)
    transitions = transitions_of(log.pilot, options.discount)
    outcome = Outcome(transitions.discount, 0.0)
    found = sum_log(log, outcome, outcome, method != "frequency", executor, options.progress)
    if method == "frequency":
        return found.keys, Scores(1.0 * found.sums["met"], method)
    model = model_from_sums(found, transitions.discount)
    missed = missed_effects(log.pilot, transitions)
    clear = pd.Series(missed.effect * missed.significant(MISSED_EFFECT_LEVEL), log.pilot.rows.keys)
    policy, default = found.means().T
    evidence = CoinEvidence(policy < default, clear.reindex(found.keys, fill_value=0).to_numpy())
    notes = (
        *transitions.notes,
        f"The model is fitted to the whole log, and checked on its first "
        f"{log.pilot.n_episodes:,} episodes.",
    )
    if method == "impact:markov":
        return found.keys, impact_scores(model, evidence, notes)
    size = sum(moves.nnz for moves in model.moves) / USUAL_TRANSITIONS
    dropped = float(np.clip(DROPPED_PER_ROUND * size, DROPPED_PER_ROUND, MAX_DROPPED))
    return found.keys, elimination_scores(model, evidence, notes, options, dropped)
