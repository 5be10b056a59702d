"""One pass over a log's chunks, in this process or on workers."""

from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import cast

import numpy as np
import pandas as pd

from causaltraj.core.checks import check_count
from causaltraj.core.executors import MAX_WORKERS, in_order, open_executor
from causaltraj.core.progress import late_progress_bar
from causaltraj.core.types import Array
from causaltraj.effects.control_variates import Adjustment
from causaltraj.effects.fit import Fit, Options
from causaltraj.effects.inference.bootstrap import tail_weight
from causaltraj.effects.markov_model import transitions_of
from causaltraj.effects.sums.inference import fit_from_sums
from causaltraj.effects.sums.state_sums import StateSums
from causaltraj.effects.sums.weights import row_arm_weights
from causaltraj.logs.large import LargeLog, Span
from causaltraj.logs.log import Log, Tables
from causaltraj.logs.settings import Setup

STREAMED_ESTIMATORS = ("ipw", "aipw")
STREAMED = "The log was read part by part, and its intervals and tests come from sums per state."


@dataclass(frozen=True)
class Outcome:
    """How a row's outcome is computed. The shift keeps sums of squares from cancelling."""

    discount: float
    shift: float
    adjustment: Adjustment | None = None

    def of(self, log: Log) -> Array:
        returns = log.rows.returns_onward(self.discount) - self.shift
        return (
            returns
            if self.adjustment is None
            else returns - self.adjustment.luck(log, self.discount)
        )


def pass_executor(
    is_streamed: bool, workers: int, scheduler: str | None, executor: Executor | None
) -> AbstractContextManager[Executor | None]:
    check_count("workers", workers, 1, MAX_WORKERS)
    return open_executor(workers, scheduler, executor) if is_streamed else nullcontext()


def summed_fit(
    log: Log, options: Options, is_adjusted: bool = False, executor: Executor | None = None
) -> tuple[pd.Index, Fit]:
    pilot = log.pilot if isinstance(log, LargeLog) else log
    discount = options.return_discount
    shift = float(pilot.rows.returns_onward(discount).mean())
    first = later = Outcome(discount, shift)
    if isinstance(log, LargeLog):
        if is_adjusted:
            # No chunk may be adjusted by a model that has seen it.
            later = Outcome(discount, shift, Adjustment.fit(pilot, discount))
            first = Outcome(discount, shift, _second_adjustment(log, discount))
        found = sum_log(log, first, later, False, executor, options.progress)
    else:
        found = StateSums.of(log, first.of(log))
    tails = _tails(pilot, first.of(pilot), found)
    return found.keys, fit_from_sums(log, found, options, shift, tails)


def sum_log(
    log: LargeLog,
    first: Outcome,
    later: Outcome,
    has_moves: bool,
    executor: Executor | None,
    progress: bool,
) -> StateSums:
    """`first` is for the log's first chunk. Spans are added in order, whoever summed them."""
    tasks = (
        partial(_sum_span, span, log.setup, later if number else first, later, has_moves)
        for number, span in enumerate(log.spans)
    )
    total = None
    with late_progress_bar("Reading the log", log.n_steps, show=progress) as advance:
        for found in in_order(tasks, executor):
            total = found if total is None else total + found
            advance(int(found.sums["steps"].sum()))
    return cast(StateSums, total)


def _sum_span(
    span: Span, setup: Setup, first: Outcome, later: Outcome, has_moves: bool
) -> StateSums:
    def summed(number: int, tables: Tables) -> StateSums:
        log = _chunk_log(setup, tables)
        outcome = later if number else first
        transitions = transitions_of(log, outcome.discount) if has_moves else None
        return StateSums.of(log, outcome.of(log), transitions)

    return reduce(add, (summed(*numbered) for numbered in enumerate(span(False))))


def _chunk_log(setup: Setup, tables: Tables) -> Log:
    return Log(setup, len(tables.episodes), lambda: tables, is_chunk=True)


def _second_adjustment(log: LargeLog, discount: float) -> Adjustment | None:
    chunks = (chunk for span in log.spans for chunk in span(False))
    next(chunks)
    second = next(chunks, None)
    return second and Adjustment.fit(_chunk_log(log.setup, second), discount)


def _tails(pilot: Log, outcome: Array, found: StateSums) -> tuple[float, Array]:
    """How heavy the tails are in the pilot, and the most extreme residuals of the whole log."""
    count, total, _ = found.sums["moments"].T
    centre = total / np.maximum(count, 1)
    extremes = np.array([(found.ranges[:, 0] - centre).min(), (found.ranges[:, 1] - centre).max()])
    rows = pilot.rows
    policy, default = row_arm_weights(pilot)
    means = np.nan_to_num(found.means())[found.keys.get_indexer(rows.keys)]
    residual = outcome - means[rows.state, 1 * (policy == 0)]
    return tail_weight(residual[policy + default > 0]), extremes
