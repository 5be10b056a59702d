"""The verb `prune`."""

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from hashlib import sha256
from typing import Any

import numpy as np
import pandas as pd

from causaltraj.core.checks import as_list, check_count, check_share, names
from causaltraj.core.errors import InputError, warn
from causaltraj.core.executors import open_executor
from causaltraj.core.limits import MAX_EVAL_EPISODES
from causaltraj.core.progress import progress_bar
from causaltraj.core.stops import verb
from causaltraj.core.text import told_apart
from causaltraj.core.types import AnyPath, Array
from causaltraj.logs.log import Log
from causaltraj.logs.settings import given_options, system_options
from causaltraj.logs.tables.read import LogSource, read_log
from causaltraj.policies.protocols import PolicyLike
from causaltraj.ranking.catalogue import (
    SBFL_METHODS,
    default_methods,
    refuse_unused_rank_options,
)
from causaltraj.ranking.result import Ranking
from causaltraj.rollout.controllers import EVERYWHERE, NOWHERE
from causaltraj.rollout.logged_system import logged_rollouts
from causaltraj.stats.recovery import NO_BETTER
from causaltraj.verbs.prune.curves import Curves
from causaltraj.verbs.prune.pruning import Pruning, kept_bits
from causaltraj.verbs.prune.rankings import RankingPlan
from causaltraj.verbs.prune.summaries import TARGETS, steps_area_shifts

FIRST_GRID = (0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.55, 0.7, 0.85, 1)
FEW_STATES = 24  # up to here, every count of states is measured
REFINEMENTS = 3
STEEP_RISE = 0.12


@verb
def prune(
    log: LogSource,
    env: Any,
    policy: PolicyLike | AnyPath,
    *,
    methods: Sequence[str] = (),
    rankings: Sequence[Ranking | AnyPath | pd.DataFrame] = (),
    eval_episodes: int = 200,
    level: float = 0.95,
    discount: float | None = None,
    pass_threshold: float | None = None,
    allow_mismatch: bool = False,
    seed: int = 0,
    workers: int = 1,
    scheduler: str | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    **system: Any,
) -> Curves:
    """Measure the reward that the policy recovers when it acts only in a ranking's top states.

    Options of the system that are plain data come from the log; code must be named again.

    Args:
        log: A `Log`, or anything that `read_log` opens.
        env: The log's environment, as in `collect`.
        policy: The log's policy, as in `collect`.
        methods: Ranking methods to measure, as in `rank`, or `shapley`. With no `rankings` either:
            `auto` and every baseline.
        rankings: Rankings to measure: results, their files, or tables with `rank` and `state`.
        eval_episodes: New episodes for each pruned policy.
        level: The confidence level of the intervals.
        discount: For `methods`, as in `rank`.
        pass_threshold: For `methods`, as in `rank`.
        allow_mismatch: Go on, with a warning, if this is not the system that made the log.
        seed: The seed of the new episodes, and of ties.
        workers: The number of local processes.
        scheduler: The address of a Dask cluster to run on instead.
        executor: Any `concurrent.futures.Executor` to run on instead.
        progress: Show progress on standard error.
        system: The options of `collect` that make the system, and `ending` and `failures` as in
            `evaluate`. Name again what was code: `wrappers`, `vec_normalize`, your own
            `abstraction` or `features`, and a `default_action` that was a policy. Plain options,
            such as `max_steps`, are only for a log that does not record them.
    """
    system_options("prune", system)
    check_count("eval_episodes", eval_episodes, 2, MAX_EVAL_EPISODES)
    check_share("level", level)
    log = read_log(log).sample
    given = [Ranking.load(ranking) for ranking in as_list(rankings)]
    made = names(methods) or (() if given else default_methods(log.design))
    plan = RankingPlan(given, made, discount, pass_threshold)
    plan.check(log.design, seed)
    notes = plan.notes_on_origin(log)
    refuse_unused_rank_options(made, discount, pass_threshold)
    with (
        open_executor(workers, scheduler, executor) as pool,
        logged_rollouts(log, env, policy, given_options(system), allow_mismatch, pool) as rollouts,
    ):
        ranked = [*given, *plan.make(log, rollouts, seed, progress)]
        pruning = Pruning(log, rollouts, eval_episodes, seed)
        return measure_curves(log, pruning, plan, ranked, level, seed, progress)._noting(
            first=notes
        )


def measure_curves(
    log: Log,
    pruning: Pruning,
    plan: RankingPlan,
    rankings: Sequence[Ranking],
    level: float,
    seed: int,
    progress: bool,
) -> Curves:
    grids = _measure(pruning, _orders(log, rankings, seed), level, seed, progress)
    # An SBFL curve cannot be read without the threshold that its ranking used.
    notes = sorted({note for r in rankings if r.method in SBFL_METHODS for note in r.notes})
    table = _curves(log, pruning, grids, level, seed, notes)
    options = {name: getattr(plan, name) for name in ("methods", "discount", "pass_threshold")}
    options |= {"eval_episodes": pruning.episodes, "level": level, "seed": seed}
    options |= {**pruning.rollouts.system.ending_options(), "rankings": plan.recipes(log)}
    return Curves(table, log.provenance.of_result(options, [*notes, *pruning.rollouts.caveats()]))


def _orders(log: Log, rankings: Sequence[Ranking], seed: int) -> dict[str, Array]:
    """By label, all the log's states as positions from 1, so every method has one denominator."""
    keys = pd.Index(log.rows.keys)
    orders: dict[str, Array] = {}
    for ranking in rankings:
        found = keys.get_indexer(ranking.states)
        listed = found[found >= 0]
        if not listed.size:
            raise InputError(f"The ranking {ranking.method!r} has none of this log's states.")
        if len(listed) < max(len(keys), len(found)):
            warn(
                f"The ranking {ranking.method!r} has {len(found) - len(listed):,} states that "
                f"the log lacks, which stay pruned. It lacks {len(keys) - len(listed):,} of the "
                "log's, which go last."
            )
        rest = np.random.default_rng(seed).permutation(np.setdiff1d(np.arange(len(keys)), listed))
        order = np.r_[listed, rest] + 1
        label = ranking.method
        copies = 1
        while label in orders and not np.array_equal(orders[label], order):
            copies += 1
            label = f"{ranking.method} ({copies})"
        orders[label] = order
    return orders


def _measure(
    pruning: Pruning, orders: Mapping[str, Array], level: float, seed: int, progress: bool
) -> dict[str, dict[int, int]]:
    """Per method, the pruned policy at each measured count of states."""
    n_states = pruning.n_states
    first = np.linspace(0, 1, n_states + 1) if n_states <= FEW_STATES else FIRST_GRID
    counts = sorted({round(share * n_states) for share in first})
    grids: dict[str, dict[int, int]] = {method: {} for method in orders}
    wanted = dict.fromkeys(orders, counts)
    total = pruning.episodes * (1 + REFINEMENTS)
    with progress_bar("Evaluating pruned policies", total, show=progress) as advance:
        for _ in range(1 + REFINEMENTS):
            for method, order in orders.items():
                grids[method] |= {k: kept_bits(order[:k], n_states) for k in wanted[method]}
            pruning.measure([EVERYWHERE, *(k for g in grids.values() for k in g.values())], advance)
            recovery = pruning.recovery(level, seed)
            for method, grid in grids.items():
                returns = {k: pruning.outcomes[grid[k]].returns for k in sorted(grid)}
                wanted[method] = _midpoints({k: recovery.share(own) for k, own in returns.items()})
    return {method: dict(sorted(grid.items())) for method, grid in grids.items()}


def _midpoints(recovered: Mapping[int, float]) -> list[int]:
    """Counts to add: inside the steep stretches, and where a target is first reached."""
    counts = np.array(list(recovered))
    shares = np.array(list(recovered.values()))
    best = np.maximum.accumulate(shares)
    split = np.diff(best) > STEEP_RISE
    for target in TARGETS:
        split |= np.diff(best >= target / 100)
    return list(((counts[1:] + counts[:-1]) // 2)[split & (np.diff(counts) > 1)].tolist())


def _curves(
    log: Log,
    pruning: Pruning,
    grids: Mapping[str, Mapping[int, int]],
    level: float,
    seed: int,
    notes: list[str],
) -> pd.DataFrame:
    """Adds to `notes` whatever keeps the curves from being read as usual."""
    recovery = pruning.recovery(level, seed)
    original = pruning.outcomes[EVERYWHERE].performance(level).bounds_and_failures()
    rows = []
    if not any(outcomes.policy_steps.any() for k, outcomes in pruning.outcomes.items() if k > 0):
        notes.append(
            "The evaluation episodes met none of the log's states, so every pruned policy is the "
            "default. Use the abstraction that gave the log's keys, or a coarser one."
        )
        warn(notes[-1])
    if not recovery.is_defined:
        means = told_apart(recovery.original.mean(), recovery.default.mean())
        notes.append(NO_BETTER.format(*means))
        warn(notes[-1])
    for method, grid in grids.items():
        pulls = []
        for count, kept in grid.items():
            played = pruning.outcomes[kept]
            returns, steps, policy_steps = played.returns, played.steps, played.policy_steps
            low, high = recovery.interval(returns)
            rows.append(
                {
                    "method": method,
                    "states_fraction": count / pruning.n_states,
                    "steps_fraction": policy_steps.sum() / steps.sum(),
                    "mean_return": returns.mean(),
                    "recovered": recovery.share(returns),
                    "ci_low": low,
                    "ci_high": high,
                    "original_return": recovery.original.mean(),
                    "default_return": recovery.default.mean(),
                    "level": float(level),
                    "states_kept": count,
                    "log_id": log.rows.digest,
                    "seed": str(seed),
                    "returns": returns,
                    # The same for a whole curve, so only its first row has them.
                    "original_returns": recovery.original[: None if kept == NOWHERE else 0],
                    "example": "",
                    "steps_area_shifts": np.empty(0),
                    **played.performance(level).bounds_and_failures(),
                    **{f"original_{name}": value for name, value in original.items()},
                    "policy_steps": policy_steps.mean(),
                    "original_steps": pruning.outcomes[EVERYWHERE].steps.mean(),
                }
            )
            pulls.append((policy_steps - rows[-1]["steps_fraction"] * steps) / steps.mean())
        own = pd.DataFrame(rows[-len(grid) :])
        shape = own["steps_fraction"].to_numpy(), own["recovered"].to_numpy()
        rows[-len(grid)]["steps_area_shifts"] = steps_area_shifts(*shape, np.array(pulls)).round(5)
    table = pd.DataFrame(rows)
    method, grid = next(iter(grids.items()))
    enough = np.flatnonzero(table["recovered"][: len(grid)] >= max(TARGETS) / 100)
    shown = enough[0] if len(enough) else len(grid) - 1
    kept = list(grid.values())[shown]
    if len(enough):
        subject = f"The smallest pruned policy that keeps 90% of the lead (ranked by {method})"
        notes += pruning.guard_notes(kept, subject)
    if example := pruning.example(kept):
        table.loc[shown, "example"] = json.dumps(example, separators=(",", ":"))
    digest = sha256(f"{log.rows.digest} {seed} {list(grids)}".encode())
    digest.update(np.stack(table["returns"]).tobytes())
    table.insert(0, "run", "run-" + digest.hexdigest()[:10])
    return table
