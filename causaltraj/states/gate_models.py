"""What a gate reads at a step, and the models that turn that into a score."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from scipy import special

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.logs.designs import Coin, Toss
from causaltraj.models.mlp import MLP
from causaltraj.states.abstractions import StateAbstraction
from causaltraj.states.features import POLICY_OUTPUT, Features

MAX_ONE_HOT_ACTIONS = 32


class Reading(NamedTuple):
    """Stands in for the state while a gate is learned or played, so that no pixel is kept."""

    inputs: Any  # the features and the policy's action as a row, or a state's key
    spread: float  # of the policy's logits or Q-values; NaN if it shows none
    action: Any = None  # the policy's own
    mask: Any = None  # of the legal actions, if the step's info has one


@dataclass(frozen=True)
class ActionCode:
    """Actions as numbers whose mean is 0 under the uniform default."""

    space: Mapping[str, Any]

    @cached_property
    def _one_hot(self) -> Array | None:
        size = self.space["high"][0] - self.space["low"][0] + 1
        if self.space["kind"] != "Discrete" or size > MAX_ONE_HOT_ACTIONS:
            return None
        return np.eye(size, dtype=np.float32) - np.float32(1 / size)

    @cached_property
    def _scaling(self) -> tuple[Array, Array]:
        low, high = (np.array(self.space[end], np.float32) for end in ("low", "high"))
        return (low + high) / 2, 2 / np.where(high > low, high - low, np.float32(1))

    def __call__(self, action: Any) -> Array:
        if self._one_hot is not None:
            return self._one_hot[action - self.space["low"][0]]
        centre, factor = self._scaling
        return (np.asarray(action, np.float32).ravel() - centre) * factor

    def of_all(self, actions: Array) -> Array:
        if self._one_hot is not None:
            return self(actions)
        return (actions.reshape(len(actions), -1) - self._scaling[0]) * self._scaling[1]


@dataclass(frozen=True)
class FeatureReader(StateAbstraction):
    features: Features
    code: ActionCode
    repeats: bool  # the default action is the last one, so the effect depends on that too

    needs_policy = True

    def key_function(self) -> Callable[[Any, Any, Any], Any]:
        row = self.features.row
        code = self.code
        repeats = self.repeats

        def read(observation: Any, env: Any, info: Any) -> Reading:
            action, scores, last = info[POLICY_OUTPUT]
            parts = [row(observation, env, info), code(action)]
            if repeats:
                parts.append(
                    np.ones_like(parts[1]) if last is None else np.abs(parts[1] - code(last))
                )
            return Reading(np.concatenate(parts), _spread(scores), action, info.get("action_mask"))

        return read


@dataclass(frozen=True)
class KeyReader(StateAbstraction):
    abstraction: StateAbstraction

    needs_policy = True

    def key_function(self) -> Callable[[Any, Any, Any], Any]:
        key = self.abstraction.key_function()

        def read(observation: Any, env: Any, info: Any) -> Reading:
            action, scores, _ = info[POLICY_OUTPUT]
            return Reading(
                key(observation, env, info), _spread(scores), action, info.get("action_mask")
            )

        return read


def _spread(scores: Array | None) -> float:
    return math.nan if scores is None else max(values := scores.tolist()) - min(values)


@dataclass(frozen=True, eq=False, kw_only=True)
class GateModel(ABC):
    """Scores are log odds of following the policy, up to an offset that sets how often it acts."""

    # Of the score, over the steps that it was learned on.
    quantiles: Annotated[Sequence[float], msgspec.Meta(min_length=1)] = (0.0,)
    spread_quantiles: Sequence[float] = ()  # of the policy's own spread there, for the baseline

    @abstractmethod
    def score(self, inputs: Any) -> float: ...

    @property
    def is_flat(self) -> bool:
        return max(self.quantiles) - min(self.quantiles) < 1e-6

    def offset(self, level: float) -> float:
        """The offset with which the policy would act in the share `level` of those steps."""
        return offset_for(np.array(self.quantiles), level)

    def to_data(self) -> dict[str, Any]:
        return {"quantiles": list(self.quantiles), "spread_quantiles": list(self.spread_quantiles)}


@dataclass(frozen=True, eq=False)
class NetworkGate(GateModel):
    network: MLP
    source: str  # of the features

    def score(self, inputs: Array) -> float:
        if len(inputs) != self.network.n_inputs:
            raise InputError(
                f"The gate takes {self.network.n_inputs} numbers a step, with the action's, not "
                f"{len(inputs)}. Use the environment and features that it was learned on."
            )
        return self.network(inputs).item()

    def to_data(self) -> dict[str, Any]:
        return super().to_data() | {"network": self.network.to_data(), "source": self.source}


@dataclass(frozen=True, eq=False)
class TableGate(GateModel):
    scores: Mapping[str, float]
    unseen: float  # the score of a state that is not listed

    def score(self, inputs: str) -> float:
        return self.scores.get(inputs, self.unseen)

    def to_data(self) -> dict[str, Any]:
        return super().to_data() | {"scores": dict(self.scores), "unseen": self.unseen}


def gate_from_data(data: Mapping[str, Any]) -> GateModel:
    if "network" not in data:
        return msgspec.convert(data, TableGate)
    shared = msgspec.convert({**data, "scores": {}, "unseen": 0}, TableGate)
    return NetworkGate(
        MLP.from_data(data["network"]),
        msgspec.convert(data["source"], str),
        quantiles=shared.quantiles,
        spread_quantiles=shared.spread_quantiles,
    )


def offset_for(scores: Array, share: float) -> float:
    """The offset at which the mean probability of following the policy is `share`."""
    if not 0 < share < 1:
        return math.copysign(math.inf, share - 0.5)
    from scipy import optimize

    middle = special.logit(share)
    bracket = middle - scores.max() - 1, middle - scores.min() + 1
    return float(optimize.brentq(lambda b: special.expit(scores + b).mean() - share, *bracket))


def follow_probability(log_odds: float) -> float:
    """A step that cannot be scored is left to the policy."""
    return 1.0 if math.isnan(log_odds) else 0.5 + math.tanh(log_odds / 2) / 2


@dataclass(frozen=True, eq=False)
class GateController:
    """A coin at every step, whose propensity rises with the gate's score."""

    model: GateModel | None  # None scores all steps alike
    offset: float
    bounds: tuple[float, float] = (0.0, 1.0)

    def propensity(self, reading: Reading) -> float:
        score = self.model.score(reading.inputs) if self.model and math.isfinite(self.offset) else 0
        return min(max(follow_probability(score + self.offset), self.bounds[0]), self.bounds[1])

    def start_episode(self) -> Toss:
        def toss(step: int, reading: Any, observation: Any, draw: float) -> Coin:
            propensity = self.propensity(reading)
            return Coin(draw < propensity, propensity)

        return toss
