"""An exported program that takes the features' values, as a policy of the observation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from causaltraj.core.moments import Observations
from causaltraj.logs.observations import flatten
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.actors import Actor, Context, Network, bare_actor, infos_with_masks
from causaltraj.states.features import Features


def on_features(policy: Any, features: Features | None) -> Any:
    """Any other policy stays as it is."""
    takes_values = getattr(policy, "takes_features", None)
    return _OnFeatures(policy, features) if features and takes_values else policy


@dataclass(frozen=True)
class _OnFeatures:
    policy: Any
    features: Features

    def _actor(self, space: ActionSpace | None, stochastic: bool) -> Actor:
        actor = bare_actor(self.policy, space, stochastic)

        def outputs(seen: Observations, contexts: Sequence[Context]) -> Any:
            for context, info in zip(contexts, infos_with_masks(seen, contexts), strict=True):
                context.info = info  # The mask may be in the observation.
            values = seen.each(self.features.values)
            values = list(map(flatten, values)) if isinstance(self.policy, Network) else values
            return actor.outputs(Observations(seen.lanes, values), contexts)

        return Actor(outputs, actor.pure)
