"""Watching the patched policy play, to learn what there is to edit and where it fails."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.types import Array
from causaltraj.edits.patches import Patches
from causaltraj.logs.observations import flatten
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.models.rules import Rule
from causaltraj.models.signs import early_steps, find_signs, thinned
from causaltraj.rollout.engine import Episode
from causaltraj.rollout.fixed_steps import checked_rows
from causaltraj.rollout.outcomes import Outcome, Outcomes
from causaltraj.rollout.requests import OutcomeReader, Request
from causaltraj.rollout.service import Rollouts
from causaltraj.verbs.debug.patch_trials import PatchController

MAX_EPISODES = 300


class Watched(NamedTuple):
    outcome: Outcome
    values: Array  # [steps, features], without the last steps
    inputs: Array  # [steps, the observation's numbers]


class Survey(NamedTuple):
    episodes: Sequence[Watched]

    @property
    def outcomes(self) -> Outcomes:
        return Outcomes.of([episode.outcome for episode in self.episodes])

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


class _WatchingReader(OutcomeReader):
    def __init__(self, n_features: int, keeps_inputs: bool, request: Request, env: Any) -> None:
        super().__init__(request, env)
        self._n_features = n_features
        self._keeps_inputs = keeps_inputs
        self._inputs: list[Any] = []

    def observe(self, state: Any, observation: Any, info: Any, draws: Any) -> None:
        self._inputs.append(flatten(observation) if self._keeps_inputs else ())

    def result(self, episode: Episode) -> Watched:
        values = checked_rows([step.state.inputs for step in episode.steps])[:, : self._n_features]
        inputs = thinned(np.array(self._inputs))
        return Watched(super().result(episode), thinned(early_steps(values)), inputs)


def survey(
    rollouts: Rollouts,
    patches: Patches,
    seeds: Iterator[EpisodeSeed],
    n_features: int,
    keeps_inputs: bool,
    allowance: float,
) -> Survey:
    controller = PatchController(patches)
    requests = (Request(seed, controller) for seed in islice(seeds, MAX_EPISODES))
    read = partial(_WatchingReader, n_features, keeps_inputs)
    return Survey(rollouts.play_each(requests, read, allowance))
