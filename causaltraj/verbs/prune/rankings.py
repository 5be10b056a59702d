"""The rankings that `prune` measures. With the system at hand, `shapley` is a method too."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from causaltraj.core.errors import warn
from causaltraj.effects.interactions.factorial import factorial_of, top_states
from causaltraj.logs.log import Log
from causaltraj.ranking.catalogue import (
    SHAPLEY,
    check_method,
    checked_rank_options,
)
from causaltraj.ranking.rank import ranking_of
from causaltraj.ranking.result import Ranking
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.shapley import affordable_episodes_of, shapley_gains

TOP_STATES = 20


@dataclass(frozen=True)
class RankingPlan:
    given: Sequence[Ranking]
    methods: Sequence[str]  # of those to be made
    discount: float | None
    pass_threshold: float | None

    def check(self, design: str, seed: int) -> None:
        for method in self.methods or ["auto"]:
            checked_rank_options(method, self.discount, self.pass_threshold, seed)
        for method in self.methods:
            check_method(method, design)

    def make(self, log: Log, rollouts: Rollouts, seed: int, progress: bool) -> list[Ranking]:
        asked: dict[str, Any] = {"discount": self.discount, "pass_threshold": self.pass_threshold}
        rank = partial(ranking_of, log, seed=seed, progress=progress, **asked)
        return [
            _shapley_ranking(log, rollouts, rank(), seed, progress)
            if method == SHAPLEY
            else rank(method=method)
            for method in self.methods
        ]

    def recipes(self, log: Log) -> list[Any]:
        """For each given one, the options with which `rank` makes it from this log, if it can."""
        return [
            ranking.provenance.options
            if ranking.provenance.log_id == log.provenance.log_id and ranking.method != SHAPLEY
            else None
            for ranking in self.given
        ]

    def notes_on_origin(self, log: Log) -> list[str]:
        """Warn of given ones that may not be this log's, and refuse those that cannot fit."""
        notes = []
        for ranking in self.given:
            ranking._refuse_clashing_keys(log.provenance)
            if (log_id := ranking.provenance.log_id) != log.provenance.log_id:
                origin = "comes from another log" if log_id else "does not name its log"
                note = f"The ranking {ranking.method!r} {origin}. Its states are matched by key."
                notes.append(note)
                warn(note)
        return notes


def _shapley_ranking(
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
