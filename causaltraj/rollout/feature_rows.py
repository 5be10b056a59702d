"""Reading an episode's features along with its outcome."""

from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.types import Array
from causaltraj.rollout.engine import Episode
from causaltraj.rollout.outcomes import Outcome
from causaltraj.rollout.requests import OutcomeReader, Request
from causaltraj.states.features import Features


class Observed(NamedTuple):
    outcome: Outcome
    values: Array  # [steps, features]; no features where their number varies


class FeatureRowsReader(OutcomeReader):
    def __init__(self, features: Features, request: Request, env: Any) -> None:
        super().__init__(request, env)
        self._features = features
        self._rows: list[Array] = []

    def observe(self, state: Any, observation: Any, info: Any, draws: Any) -> None:
        self._rows.append(self._features.row(observation, self.env, info))

    def result(self, episode: Episode) -> Any:
        is_even = len(set(map(len, self._rows))) == 1
        values = np.array(self._rows) if is_even else np.empty((len(self._rows), 0))
        return Observed(super().result(episode), values)
