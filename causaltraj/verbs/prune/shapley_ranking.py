"""The ranking method `shapley`, which needs the system."""

import numpy as np
import pandas as pd

from causaltraj.effects.interactions.candidates import top_states
from causaltraj.effects.interactions.factorial import factorial_of
from causaltraj.logs.log import Log
from causaltraj.ranking.catalogue import SHAPLEY
from causaltraj.ranking.result import Ranking
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.shapley import affordable_episodes_of, shapley_gains

TOP_STATES = 20


def shapley_ranking(
    log: Log, rollouts: Rollouts, others: Ranking, seed: int, progress: bool
) -> Ranking:
    """The top states by their Shapley values. The rest follow as `others` has them."""
    design = factorial_of(log, TOP_STATES)
    keys = list(design.keys[top_states(design, TOP_STATES, seed)[0]])
    episodes = affordable_episodes_of(log, rollouts.system.default_budget / 2, len(keys) + 1)
    values = shapley_gains(keys, log, rollouts, episodes, seed, progress).mean(axis=0)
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
