"""The verb `rank`, and the table of ranking methods."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from causaltraj.effects.estimate import check_estimator
from causaltraj.effects.fit import Diagnostic, Options
from causaltraj.effects.markov_check import markov_check
from causaltraj.effects.markov_model import transitions_of
from causaltraj.errors import InputError, check_choice, check_seed, check_share
from causaltraj.logs.convert import LogSource, read_log
from causaltraj.logs.log import Log
from causaltraj.ranking import baselines, causal
from causaltraj.ranking.elimination import elimination
from causaltraj.ranking.result import Ranking
from causaltraj.ranking.scores import Request, Scores
from causaltraj.ranking.stability import stability_check

FORMULAS = (baselines.ochiai, baselines.tarantula, baselines.zoltar, baselines.wong2)
METHODS: dict[str, Callable[[Log, Request], Scores]] = {
    "auto": causal.auto,
    "effect": causal.effect,
    "impact": causal.impact,
    "elimination": elimination,
    "frequency": baselines.frequency,
    "random": baselines.random,
    **{formula.__name__: partial(baselines.sbfl, formula) for formula in FORMULAS},
}
SBFL_METHODS = tuple(f"{f.__name__}:{side}" for f in FORMULAS for side in baselines.ORIENTATIONS)


def rank(
    log: LogSource,
    *,
    method: str = "auto",
    discount: float | None = None,
    pass_threshold: float | None = None,
    seed: int = 0,
) -> Ranking:
    """Order the log's states by how much the policy's decision there matters.

    `pass_threshold` is the least return with which SBFL counts an episode as passed. It
    defaults to the one that splits the episodes most evenly. Ties break by `seed`.
    """
    request = checked_request(method, discount, pass_threshold, seed)
    opened, function = read_log(log), METHODS[method.partition(":")[0]]
    scores = function(opened, request)
    table = _table(opened, scores, seed)
    uses_model = scores.method == "elimination" or scores.method.endswith(":markov")
    checks = []
    if uses_model:
        checks.append(markov_check(opened._rows, transitions_of(opened, discount).following, seed))

    def order_of(other: Log, other_seed: int) -> list[str]:
        other_scores = function(other, replace(request, seed=other_seed))
        return list(_table(other, other_scores, other_seed)["state"])

    def diagnose() -> tuple[Diagnostic, ...]:
        return (stability_check(opened, list(table["state"]), order_of, seed), *checks)

    notes = (*scores.notes, *(check.verdict for check in checks if check.passed is False))
    asked: dict[str, object] = {
        "method": method,
        "discount": discount,
        "pass_threshold": pass_threshold,
    }
    return Ranking(table, notes, opened.settings, diagnose, _options=asked | {"seed": int(seed)})


def checked_request(
    method: str, discount: float | None, pass_threshold: float | None, seed: int
) -> Request:
    name, _, variant = str(method).partition(":")
    check_choice("ranking method", name, METHODS)
    if variant and name in ("effect", "impact"):
        check_estimator(variant, Options())
    elif variant:
        check_choice("ranking method", method, [*METHODS, *SBFL_METHODS])
    if discount is not None:
        check_share("discount", discount, one=True)
    if pass_threshold is not None and not math.isfinite(pass_threshold):
        raise InputError(f"pass_threshold must be a finite number, not {pass_threshold}.")
    check_seed(seed)
    return Request(variant, discount, pass_threshold, seed)


def _table(log: Log, scores: Scores, seed: int) -> pd.DataFrame:
    lots = np.random.default_rng(seed).permutation(len(scores.values))
    # Scores that differ by rounding alone are ties.
    size = np.abs(scores.values).max() or 1
    values = np.round(scores.values / size, 12)
    order = np.lexsort((lots, -values))
    return pd.DataFrame(
        {
            "rank": np.arange(1, len(order) + 1),
            "state": log._rows.keys[order],
            "score": np.minimum.accumulate(scores.values[order]),
            "method": scores.method,
        }
    )
