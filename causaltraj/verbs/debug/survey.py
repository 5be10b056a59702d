"""Watching the patched policy play, to learn what there is to edit and where it fails."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.moments import Moment
from causaltraj.core.types import Array
from causaltraj.edits.patches import Patches
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.models.rules import Rule
from causaltraj.models.signs import early_steps, find_signs, thinned
from causaltraj.rollout.fixed_steps import check_finite
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.rollout.requests import Episodes, LazyReader, Request
from causaltraj.rollout.service import Rollouts
from causaltraj.states.features import Features

MAX_EPISODES = 300


class Watched(NamedTuple):
    outcome: Outcomes
    values: Array  # [steps, features], without the last steps
    inputs: Array  # [steps, the observation's numbers]


class Survey(NamedTuple):
    episodes: Sequence[Watched]

    @property
    def outcomes(self) -> Outcomes:
        return Outcomes.joined(episode.outcome for episode in self.episodes)

    @property
    def length(self) -> float:
        return float(self.outcomes.steps.mean())

    @property
    def values(self) -> Array:
        return np.concatenate([episode.values for episode in self.episodes])

    @property
    def inputs(self) -> Array:
        return np.concatenate([episode.inputs for episode in self.episodes])

    def worst_values(self) -> Array:
        """Of the failed episodes, or else of the worst quarter."""
        outcomes = self.outcomes
        returns, failed = outcomes.returns, outcomes.failed
        is_worst = failed == 1 if (failed == 1).any() else returns <= np.quantile(returns, 0.25)
        return Survey([self.episodes[index] for index in np.flatnonzero(is_worst).tolist()]).values

    def warning_signs(self) -> list[Rule]:
        values = [episode.values for episode in self.episodes]
        return [rule for _, rule in find_signs(values, self.outcomes.failures)]


@dataclass(frozen=True)
class _WatchingReader(LazyReader):
    n_features: int
    keeps_inputs: bool

    def columns(self, moment: Moment) -> dict[str, Any]:
        inputs = Features("observation").rows(moment) if self.keeps_inputs else moment.states[:, :0]
        return {"state": moment.states, "inputs": inputs}

    def result(self, request: Request, episodes: Episodes, env: Any) -> Watched:
        values = check_finite(episodes.steps["state"])[:, : self.n_features]
        inputs = thinned(episodes.steps["inputs"])
        return Watched(episodes.outcomes, thinned(early_steps(values)), inputs)


def survey(
    rollouts: Rollouts,
    patches: Patches,
    seeds: Iterator[EpisodeSeed],
    n_features: int,
    keeps_inputs: bool,
    allowance: float,
) -> Survey:
    requests = (Request(seed, patches) for seed in islice(seeds, MAX_EPISODES))
    read = _WatchingReader(n_features, keeps_inputs)
    return Survey(rollouts.play_each(requests, read, allowance))
