"""Shapley values: what each top state adds, on average over the orders of handing them back."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from causaltraj.core.errors import InputError
from causaltraj.core.progress import progress_bar
from causaltraj.core.types import Array
from causaltraj.effects.inference.gains import Gain
from causaltraj.effects.interactions.candidates import top_states
from causaltraj.effects.interactions.factorial import factorial_of
from causaltraj.evaluation.interacting.interactions import SHAPLEY_COLUMNS
from causaltraj.evaluation.pruning import UNSEEN, KeptStates
from causaltraj.evaluation.trials import EPISODES_PER_TASK
from causaltraj.logs.log import Log
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.policies.actors import BATCH_SIZE
from causaltraj.ranking.catalogue import SHAPLEY
from causaltraj.ranking.result import Ranking
from causaltraj.rollout.engine import Playing, Simulator
from causaltraj.rollout.workers import Runner

TOP_STATES = 20
LEAST_EPISODES, MOST_EPISODES = 20, 1000
# Past the episodes of `prune`, which may go on to judge this ranking, and of `debug`.
FIRST_EPISODE = 2_000_000


def fresh_episodes(log: Log, steps: float, plays: int) -> int:
    """As many as take about `steps`, if each is played `plays` times."""
    length = len(log.rows.step) / log.rows.n_episodes
    return int(np.clip(steps // (plays * length), LEAST_EPISODES, MOST_EPISODES))


def shapley_gains(
    keys: Sequence[str], log: Log, runner: Runner, episodes: int, seed: int, progress: bool
) -> Array:
    """[episodes, states] What each state added in that episode's own random order.

    The policy acts in all other states. So a row adds up to the policy's return, less its return
    with the default action in all of these.
    """
    repeatable = runner.simulator.is_pure and log.setup.reproducible.policy
    task = partial(_gains, keys, log.setup.evaluation_seed(seed), repeatable)
    numbers, blocks = range(FIRST_EPISODE, FIRST_EPISODE + episodes), []
    size = EPISODES_PER_TASK if runner.executor else BATCH_SIZE
    with progress_bar("Measuring Shapley values", episodes, show=progress) as advance:
        for block in runner.map(
            partial(task, numbers[n : n + size]) for n in range(0, episodes, size)
        ):
            blocks += block
            advance(len(block))
    if not np.isfinite(blocks).all():
        raise InputError("The environment gave a reward that is not finite during evaluation.")
    return np.array(blocks)


def _gains(
    keys: Sequence[str], first: EpisodeSeed, repeatable: bool, numbers: range, simulator: Simulator
) -> list[Array]:
    position = {key: bit for bit, key in enumerate(keys, 1)}

    def play(seed: EpisodeSeed, env: Any) -> Playing:
        order = np.random.default_rng([seed.seed, seed.episode]).permutation(len(keys))
        bits, returns, met = 1 << UNSEEN, list[float](), set[str]()
        for added in (None, *order.tolist()):
            bits |= 0 if added is None else 2 << added
            if added is None or keys[added] in met or not repeatable:
                toss = KeptStates(position, bits).start_episode()
                steps = (yield from simulator.play(env, seed, toss, lazy=True)).steps
                met = {step.state for step in steps}
            returns.append(sum(step.reward for step in steps))
        return np.diff(returns)[np.argsort(order)]

    return simulator.run(partial(play, first.numbered(number)) for number in numbers)


def shapley_rows(keys: Sequence[str], gains: Array, level: float) -> list[dict[str, Any]]:
    rows = [
        dict(zip(SHAPLEY_COLUMNS, (key, gain.mean, *gain.interval(level)), strict=True))
        for key, gain in zip(keys, map(Gain.of, gains.T), strict=True)
    ]
    return sorted(rows, key=lambda row: -row["shapley"])


def shapley_ranking(
    log: Log, runner: Runner, others: Ranking, seed: int, progress: bool
) -> Ranking:
    """The top states by their Shapley values. The rest follow as `others` has them."""
    design = factorial_of(log, TOP_STATES)
    keys = list(design.keys[top_states(design, TOP_STATES, seed)[0]])
    episodes = fresh_episodes(log, runner.simulator.system.default_budget / 2, len(keys) + 1)
    values = shapley_gains(keys, log, runner, episodes, seed, progress).mean(axis=0)
    scores = pd.Series(values, keys).sort_values(ascending=False, kind="stable")
    scores = scores.reindex([*scores.index, *(key for key in others.states if key not in scores)])
    table = pd.DataFrame({"state": scores.index, "score": scores.to_numpy(), "method": SHAPLEY})
    table.insert(0, "rank", np.arange(1, len(table) + 1))
    note = (
        f"The first {len(keys)} states are in the order of their Shapley values on {episodes:,} "
        f"fresh episodes, and any others in that of {others.method}."
    )
    asked = {**others.provenance.options, "method": SHAPLEY}
    return Ranking(table, log.provenance.of_result(asked, [note]))
