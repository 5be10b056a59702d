"""The verb `rank`."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from causaltraj.effects.diagnostics.markov_check import markov_check
from causaltraj.effects.fit import Diagnostic
from causaltraj.effects.markov_model import transitions_of
from causaltraj.effects.state_sums import pass_executor
from causaltraj.logs.log import Log, log_caveats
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
from causaltraj.ranking.stability import NAME as STABILITY
from causaltraj.ranking.stability import stability_check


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
    diagnose = partial(_diagnose, log, again, options, list(table["state"]), checks)
    return Ranking(table, log.provenance.of_result(asked, notes), diagnose)


def _diagnose(
    log: Log, method: str, options: RankOptions, order: list[str], checks: Sequence[Diagnostic]
) -> tuple[Diagnostic, ...]:
    def order_of(other: Log, seed: int) -> list[str]:
        scores = method_named(method).score(other, replace(options, seed=seed))
        return list(_table(scores, seed)["state"])

    if log.is_large or log.whole is not None:
        verdict = "The log is too large to rank again and again."
        return (Diagnostic(STABILITY, None, verdict), *checks)
    if method == NEED and not need_reads_log(log):
        verdict = "The order was learned along with the rules, so resampling cannot move it."
        return (Diagnostic(STABILITY, None, verdict),)
    return (stability_check(log, order, order_of, options.seed), *checks)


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
