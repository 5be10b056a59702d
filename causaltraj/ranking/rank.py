"""The verb `rank`."""

import warnings
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from causaltraj.core.stops import verb
from causaltraj.effects.diagnostics.markov_check import markov_check
from causaltraj.effects.fit import Diagnostic
from causaltraj.effects.markov_model import transitions_of
from causaltraj.effects.state_sums import pass_executor
from causaltraj.logs.log import Log, log_caveats, resample
from causaltraj.logs.tables.read import LogSource, read_log
from causaltraj.ranking.catalogue import (
    check_method,
    checked_rank_options,
    is_streamed,
    method_named,
    refuse_unused_rank_options,
)
from causaltraj.ranking.causal import NEED, need_reads_log
from causaltraj.ranking.result import Ranking
from causaltraj.ranking.scores import RankOptions, Scores

STABILITY = "Ranking stability"
TOP_STATES = 20
MAX_ROWS = 500_000
MIN_RESAMPLES, MAX_RESAMPLES = 4, 20
MIN_OVERLAP = 0.6


@verb
def rank(
    log: LogSource,
    *,
    method: str = "auto",
    discount: float | None = None,
    pass_threshold: float | None = None,
    seed: int = 0,
    workers: int = 1,
    scheduler: str | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> Ranking:
    """Order the log's states by how much the policy's decision there matters.

    Args:
        log: A `Log`, or anything that `read_log` opens.
        method: `auto`, `elimination`, `need`, `shrunk`, `effect[:ESTIMATOR]`,
            `impact[:ESTIMATOR]`, `frequency`, `random`, or `ochiai`, `tarantula`, `zoltar` or
            `wong2`, each `[:mutated|:kept]`.
        discount: The return's discount per step. The default is 1; the Markov model picks its own.
        pass_threshold: The least return with which SBFL counts an episode as passed. The default
            splits the episodes most evenly.
        seed: Breaks ties.
        workers: The number of local processes for the pass over a large log.
        scheduler: The address of a Dask cluster to run that on instead.
        executor: Any `concurrent.futures.Executor` to run that on instead.
        progress: Show progress on standard error, if the work takes long.
    """
    checked_rank_options(method, discount, pass_threshold, seed)
    refuse_unused_rank_options([method], discount, pass_threshold)
    log = read_log(log)
    with pass_executor(is_streamed(log, method), workers, scheduler, executor) as pool:
        return ranking_of(
            log,
            method=method,
            discount=discount,
            pass_threshold=pass_threshold,
            seed=seed,
            progress=progress,
            executor=pool,
        )


def ranking_of(
    log: Log,
    *,
    method: str = "auto",
    discount: float | None,
    pass_threshold: float | None,
    seed: int,
    progress: bool,
    executor: Executor | None = None,
) -> Ranking:
    """For a verb that hands the same options to several methods."""
    options = checked_rank_options(method, discount, pass_threshold, seed)
    check_method(method, log.design)
    log = log if is_streamed(log, method) else log.sample
    scores = method_named(method).score(log, replace(options, progress=progress, executor=executor))
    checks = []
    if scores.is_markov:
        checks.append(markov_check(log.pilot, transitions_of(log.pilot, discount), seed))
    table = _table(scores, seed)
    notes = (*scores.notes, *(check.verdict for check in checks if check.passed is False))
    notes += tuple(log_caveats(log.pilot))
    asked = {"method": method, "discount": discount, "pass_threshold": pass_threshold, "seed": seed}
    again = NEED if scores.method == NEED else method
    stability = partial(_stability_check, log, again, options, list(table["state"]))
    return Ranking(table, log.provenance.of_result(asked, notes), stability, tuple(checks))


def _stability_check(log: Log, method: str, options: RankOptions, order: list[str]) -> Diagnostic:
    """How much of the ranking's top would survive another sample of episodes?"""
    if log.is_large or log.whole is not None:
        return Diagnostic(STABILITY, None, "The log is too large to rank again and again.")
    if method == NEED and not need_reads_log(log):
        verdict = "The order was learned along with the rules, so resampling cannot move it."
        return Diagnostic(STABILITY, None, verdict)

    def order_of(other: Log, seed: int) -> list[str]:
        scores = method_named(method).score(other, replace(options, seed=seed))
        return list(_table(scores, seed)["state"])

    top = int(np.clip(len(order) // 3, 1, TOP_STATES))
    affordable = min(MAX_ROWS // len(log.steps), 5000 // len(order))
    count = int(np.clip(affordable, MIN_RESAMPLES, MAX_RESAMPLES))
    rng = np.random.default_rng(options.seed)
    with warnings.catch_warnings(action="ignore"):
        tops = [
            order_of(resample(log, rng, MAX_ROWS), int(rng.integers(2**31)))[:top]
            for _ in range(count)
        ]
    overlap = float(np.mean([len(set(other) & set(order[:top])) / top for other in tops]))
    verdict = f"Over {count} resamples of the episodes, {overlap:.0%} of the top {top} stay there."
    if top == 1:
        verdict = (
            f"The top state stays there in {overlap:.0%} of {count} resamples of the episodes."
        )
    if overlap < MIN_OVERLAP:
        return Diagnostic(
            STABILITY, False, f"{verdict} Read the top as one of many plausible ones."
        )
    return Diagnostic(STABILITY, True, verdict)


def _table(scores: Scores, seed: int) -> pd.DataFrame:
    tie_break = np.random.default_rng(seed).permutation(len(scores.values))
    # Scores that differ by rounding alone are ties.
    size = np.abs(scores.values).max() or 1
    values = np.round(scores.values / size, 12)
    order = np.lexsort((tie_break, -values))
    return pd.DataFrame(
        {
            "rank": np.arange(1, len(order) + 1),
            "state": scores.keys[order],
            "score": np.minimum.accumulate(scores.values[order]),
            "method": scores.method,
        }
    )
