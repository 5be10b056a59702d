"""The verb `interact`."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

from causaltraj.core.checks import check_choice, check_count, check_seed, check_share, refuse_unused
from causaltraj.core.errors import InputError, warn
from causaltraj.core.limits import MAX_EVAL_EPISODES
from causaltraj.core.stops import verb
from causaltraj.core.text import number
from causaltraj.core.types import Array
from causaltraj.effects.diagnostics.coin_check import coin_check
from causaltraj.effects.interactions import graphs
from causaltraj.effects.interactions.factorial import MIN_EPISODES, factorial_of, top_states
from causaltraj.effects.interactions.pairs import pair_rows
from causaltraj.logs.log import Log, log_caveats
from causaltraj.logs.settings import changed_options, given_options, system_options
from causaltraj.logs.tables.read import LogSource, read_log
from causaltraj.pages.results import table_of
from causaltraj.stats.intervals import difference_interval
from causaltraj.verbs.interact.interactions import SHAPLEY_COLUMNS, Interactions

MAX_TOP = 100


@verb
def interact(
    log: LogSource,
    env: Any = None,
    policy: Any = None,
    *,
    top: int = 20,
    graph: str | None = None,
    level: float = 0.95,
    eval_episodes: int | None = None,
    allow_mismatch: bool = False,
    seed: int = 0,
    workers: int = 1,
    scheduler: str | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    **system: Any,
) -> Interactions:
    """Find pairs of decisions that back each other up, or that need each other.

    Args:
        log: A log of the `state` design, or anything that `read_log` opens.
        env: The log's environment. With `policy`, the strongest pairs are tested again on fresh
            episodes, and each top state gets its Shapley value.
        policy: The log's policy.
        top: How many states to pair with each other.
        graph: `pc`, `fci` or `ges`, to search for a graph of coins, visits and the outcome.
        level: The confidence level of the intervals.
        eval_episodes: The fresh episodes. By default from 30 to 1,000, as their length allows.
        allow_mismatch: Go on, with a warning, if this is not the system that made the log.
        seed: The seed of every random draw.
        workers: The number of local processes.
        scheduler: The address of a Dask cluster to run on instead.
        executor: Any `concurrent.futures.Executor` to run on instead.
        progress: Show progress on standard error.
        system: The system's options, as in `prune`.
    """
    system_options("interact", system)
    if (env is None) != (policy is None):
        raise InputError("Fresh episodes need both the environment and the policy. Name both.")
    check_count("top", top, 2, MAX_TOP)
    if graph is not None:
        check_choice("graph method", graph, graphs.METHODS)
    if eval_episodes is not None:
        check_count("eval_episodes", eval_episodes, 2, MAX_EVAL_EPISODES)
    check_share("level", level)
    check_seed(seed)
    if env is None:
        unused = {"eval_episodes": eval_episodes, "allow_mismatch": allow_mismatch}
        given = [*changed_options(system), *(name for name, value in unused.items() if value)]
        refuse_unused(given, "without an environment and a policy, no episode is played")
    log = read_log(log).sample
    design = factorial_of(log, top)
    states, episodes = top_states(design, top, seed)
    rows = pair_rows(design.select(episodes, states), level)
    notes = [*_notes(log, len(states), len(episodes), len(rows)), *log_caveats(log)]
    further = {}
    if (coins := coin_check(log)).passed is False:
        warn(coins.verdict)
        rows = [row | {"kind": ""} for row in rows]
        notes = [*notes, coins.verdict]
    if env is not None:  # Only this needs Gymnasium.
        from causaltraj.core.executors import open_executor
        from causaltraj.rollout.logged_system import logged_rollouts
        from causaltraj.rollout.shapley import affordable_episodes_of, shapley_gains
        from causaltraj.verbs.interact import fresh_pairs

        keys = list(design.keys[states])
        with (
            open_executor(workers, scheduler, executor) as pool,
            logged_rollouts(
                log, env, policy, given_options(system), allow_mismatch, pool
            ) as rollouts,
        ):
            plays = len(keys) + 1 + 4 * fresh_pairs.MAX_PAIRS
            budget = rollouts.system.default_budget
            count = eval_episodes or affordable_episodes_of(log, budget, plays)
            rows = fresh_pairs.confirm_pairs(rows, log, rollouts, count, level, seed, progress)
            gains = shapley_gains(keys, log, rollouts, count, seed, progress)
            notes += rollouts.caveats()
        further["shapley"] = _shapley_rows(keys, gains, level)
        notes.append(
            f"On {count:,} fresh episodes the {len(keys)} top states together earn "
            f"{number(gains.sum(axis=1).mean())}, against the default action in all of them. Their "
            "Shapley values add up to that."
        )
    if graph is not None:
        further["graph"] = graphs.graph_rows(design, graph, seed, progress) if len(states) else []
        notes.append(_graph_note(graph))
    table = table_of([{"confirmed": False} | row for row in rows], Interactions._COLUMNS)
    asked = {
        "top": top,
        "graph": graph,
        "level": level,
        "eval_episodes": eval_episodes,
        "seed": seed,
    }
    return Interactions(table, log.provenance.of_result(asked, notes), further)


def _shapley_rows(keys: Sequence[str], gains: Array, level: float) -> list[dict[str, Any]]:
    rows = [
        dict(zip(SHAPLEY_COLUMNS, (key, own.mean(), *difference_interval(own, level)), strict=True))
        for key, own in zip(keys, gains.T, strict=True)
    ]
    return sorted(rows, key=lambda row: -row["shapley"])


def _notes(log: Log, n_states: int, n_tested: int, n_pairs: int) -> list[str]:
    notes = []
    if log.design != "state":
        notes.append(
            "No state gets two coins in an episode of this step log, so its numbers mean the same "
            "as a state log's."
        )
    if n_choosing := log.rows.n_episodes - n_tested:
        notes.append(
            f"{n_choosing:,} episodes chose the {n_states} top states, by their effects alone and "
            f"in pairs. The other {n_tested:,} test them."
        )
    if n_left := math.comb(n_states, 2) - n_pairs:
        notes.append(
            f"{n_left:,} pairs are left out: fewer than {MIN_EPISODES} episodes met both states, "
            "or hardly any mutated both."
        )
    elif not n_pairs:
        notes.append(f"There is no pair: fewer than two states have {MIN_EPISODES} episodes.")
    return notes


def _graph_note(method: str) -> str:
    known = (
        "GES takes no background knowledge, so an arrow may point at a coin or from the outcome."
        if method == "ges"
        else "It was told that nothing causes a coin and that the outcome causes nothing."
    )
    return (
        f"The graph is a suggestion by {method.upper()}, over at most {graphs.MAX_STATES} states, "
        f"and sees only linear relations. {known} An edge's stability is the share of "
        f"{graphs.RESAMPLES} resampled logs that have it."
    )
