"""Is the abstract state Markov? If so, the state before it says nothing about what follows."""

import numpy as np
import pandas as pd

from causaltraj.core.text import number
from causaltraj.core.types import Array
from causaltraj.effects.fit import Diagnostic
from causaltraj.effects.markov_model import Transitions
from causaltraj.effects.missed_effects import missed_effects
from causaltraj.logs.log import Log
from causaltraj.logs.rows import Rows
from causaltraj.models.markov import UNKNOWN
from causaltraj.stats.paired import t_quantile

NAME = "Markov assumption"
MAX_ROWS = 400_000
SHUFFLES = 20
SIGNIFICANCE = 0.001
CONSEQUENCE = (
    "Markov effects can be biased and their intervals too narrow. A ranking built on them can "
    "still be judged by its pruning curve."
)


def markov_check(log: Log, transitions: Transitions, seed: int) -> Diagnostic:
    check = _previous_state_check(log.rows, transitions.next_state, seed)
    if check.passed is False:
        return check
    missed = missed_effects(log, transitions)
    if not (found := missed.significant(SIGNIFICANCE)).any():
        return check
    worst = np.abs(missed.effect * found).argmax()
    return Diagnostic(
        NAME,
        False,
        f"The state is not Markov: the coins of {found.sum():,} of the states change the return in "
        f"a way that the next state does not show, by {number(missed.effect[worst])} in state "
        f"{log.rows.keys[worst]}. {CONSEQUENCE}",
    )


def _previous_state_check(rows: Rows, next_state: Array, seed: int) -> Diagnostic:
    """Learn next steps given the previous state on half the episodes, and score on the rest.

    The yardstick is the same score with previous states shuffled within each state and arm.
    """
    moved = rows.first | (rows.state != np.roll(rows.state, 1))
    arrival = np.maximum.accumulate(np.where(moved, np.arange(len(moved)), 0))
    previous = np.where(rows.first[arrival], rows.n_states, rows.state[arrival - 1])
    used = np.flatnonzero(next_state != UNKNOWN)[:MAX_ROWS]
    cell = (2 * rows.state + rows.followed)[used]
    reward_kind = np.sign(rows.reward[used]).astype(int) + 1
    result = pd.factorize((next_state[used] + 1) * 3 + reward_kind)[0]
    context = pd.factorize(cell * (rows.n_states + 1) + previous[used])[0]
    learn = rows.episode[used] % 2 == 0
    if learn.all() or not learn.any():
        return Diagnostic(NAME, None, "The log is too small to check that the state is Markov.")

    n_results = int(result.max()) + 1
    pairs = pd.Series((context * n_results + result)[learn]).value_counts()
    seen = np.bincount(context[learn], minlength=context.max() + 1)
    order = np.flatnonzero(~learn)[np.argsort(cell[~learn], kind="stable")]
    cell = cell[order]
    context = context[order]
    result = result[order]

    def score(contexts: Array) -> float:
        hits = pairs.reindex(contexts * n_results + result, fill_value=0).to_numpy()
        return float(np.mean(hits / (seen[contexts] + 1)))

    rng = np.random.default_rng(seed)
    shuffles = (np.argsort(cell + rng.random(len(cell)) / 2) for _ in range(SHUFFLES))
    null = np.array([score(context[shuffle]) for shuffle in shuffles])
    real = score(context)
    margin = (
        t_quantile(1 - 2 * SIGNIFICANCE, SHUFFLES - 1)
        * np.sqrt(1 + 1 / SHUFFLES)
        * null.std(ddof=1)
    )
    if real - null.mean() <= margin + 1e-12:
        return Diagnostic(
            NAME, True, "On held-out episodes the previous state does not help to predict the next."
        )
    return Diagnostic(
        NAME,
        False,
        "The state is not Markov: on held-out episodes, knowing the previous state raises the "
        f"probability given to the true next step from {null.mean():.1%} to {real:.1%}. "
        + CONSEQUENCE,
    )
