"""What only an episode's first step can tell of a system."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from causaltraj.core.batches import objects
from causaltraj.core.moments import Moment
from causaltraj.logs.observations import Place, feature_layout, feature_names, places_of
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.rollout.requests import Reader, Request
from causaltraj.rollout.service import Rollouts
from causaltraj.states.features import Features


@dataclass(frozen=True)
class _FirstStepReader(Reader):
    read: Callable[[Any, Any, Any], Any]

    def columns(self, moment: Moment) -> dict[str, Any]:
        scores = None if moment.scores is None else moment.scores[0]
        found = self.read(copy.deepcopy(moment.seen[0]), moment.envs[0], scores)
        return {"found": objects([found])}


def at_first_step(
    rollouts: Rollouts, seed: EpisodeSeed, read: Callable[[Any, Any, Any], Any]
) -> Any:
    """`read` takes the observation, the environment and the policy's scores."""
    (episode,) = rollouts.here().play([Request(seed, horizon=1)], _FirstStepReader(read))
    return episode.steps["found"][0]


def names_of_features(rollouts: Rollouts, seed: EpisodeSeed, features: Features) -> list[str]:
    """The user's names, the environment's, or those that the features' own layout gives."""
    system = rollouts.system
    if features.digits:
        return system.named([digit.name for digit in features.digits])
    layout = feature_layout(at_first_step(rollouts, seed, features.values))
    names = feature_names(layout)
    if features.source == "observation":
        names = list(system.observation_names or names)
    elif [part["name"] for part in layout] == ["observation"]:
        names = [name.replace("observation", "feature") for name in names]
    return system.named(names)


def places_of_features(rollouts: Rollouts, seed: EpisodeSeed, features: Features) -> list[Place]:
    """Where exported code finds them, or the numbers that they decode. Pixels have none."""
    if not features.is_readable:
        return []
    source = Features("observation") if features.digits else features
    return places_of(at_first_step(rollouts, seed, source.values))
