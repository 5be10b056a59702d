"""What only an episode's first step can tell of a system."""

from collections.abc import Callable
from functools import partial
from typing import Any

from causaltraj.logs.observations import Place, feature_layout, feature_names, places_of
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.rollout.engine import Episode
from causaltraj.rollout.requests import Reader, Request
from causaltraj.rollout.service import Rollouts
from causaltraj.states.features import Features


class _FirstStepReader(Reader):
    def __init__(self, read: Callable[[Any, Any, Any], Any], request: Request, env: Any) -> None:
        self._read = read
        self._env = env

    def observe(self, state: Any, observation: Any, info: Any, draws: Any) -> None:
        self._found = self._read(observation, self._env, info)

    def result(self, episode: Episode) -> Any:
        return self._found


def at_first_step(
    rollouts: Rollouts, seed: EpisodeSeed, read: Callable[[Any, Any, Any], Any]
) -> Any:
    """`read` takes the observation, the environment and the info."""
    return rollouts.here().play([Request(seed, horizon=1)], partial(_FirstStepReader, read))[0]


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
