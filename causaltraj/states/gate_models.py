"""What a gate reads at a step, and the models that turn that into a score."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Annotated, Any

import msgspec
import numpy as np
from scipy import special

from causaltraj.core.errors import InputError
from causaltraj.core.moments import Control, Decision, Moment
from causaltraj.core.types import Array
from causaltraj.models.mlp import MLP
from causaltraj.states.abstractions import StateAbstraction, StateReader
from causaltraj.states.features import Features

MAX_ONE_HOT_ACTIONS = 32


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

    def __call__(self, actions: Array) -> Array:
        """[rows, numbers]"""
        if self._one_hot is not None:
            return self._one_hot.take(actions - self.space["low"][0], 0)
        centre, factor = self._scaling
        return (actions.reshape(len(actions), -1).astype(np.float32) - centre) * factor


@dataclass(frozen=True)
class FeatureReader(StateAbstraction):
    """In place of a state, the features and the policy's action, so that no pixel is kept."""

    features: Features
    code: ActionCode
    repeats: bool  # the default action is the last one, so the effect depends on that too

    needs_policy = True

    def reader(self) -> StateReader:
        def read(moment: Moment) -> Array:
            parts = [self.features.rows(moment), own := self.code(moment.own)]
            if self.repeats:
                changes = np.abs(own - self.code(moment.last))
                parts.append(np.where(moment.steps[:, None] > 0, changes, np.float32(1)))
            return np.concatenate(parts, axis=1)

        return read


@dataclass(frozen=True)
class KeyReader(StateAbstraction):
    """The states, with the policy's scores at hand."""

    abstraction: StateAbstraction

    needs_policy = True

    def reader(self) -> StateReader:
        return self.abstraction.reader()


def spreads(moment: Moment) -> Array:
    """Of the policy's logits or Q-values; NaN if it shows none."""
    if moment.scores is None:
        return np.full(len(moment.seen), np.nan)
    return np.ptp(moment.scores.astype(float), axis=1)


@dataclass(frozen=True, eq=False, kw_only=True)
class GateModel(ABC):
    """Scores are log odds of following the policy, up to an offset that sets how often it acts."""

    # Of the score, over the steps that it was learned on.
    quantiles: Annotated[Sequence[float], msgspec.Meta(min_length=1)] = (0.0,)
    spread_quantiles: Sequence[float] = ()  # of the policy's own spread there, for the baseline

    @abstractmethod
    def score(self, inputs: Array) -> Array: ...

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

    def score(self, inputs: Array) -> Array:
        if inputs.shape[1] != self.network.n_inputs:
            raise InputError(
                f"The gate takes {self.network.n_inputs} numbers a step, with the action's, not "
                f"{inputs.shape[1]}. Use the environment and features that it was learned on."
            )
        # Row by row, or the last bits would depend on how many lanes play.
        return self.network(inputs[:, None]).ravel().astype(float)

    def to_data(self) -> dict[str, Any]:
        return super().to_data() | {"network": self.network.to_data(), "source": self.source}


@dataclass(frozen=True, eq=False)
class TableGate(GateModel):
    scores: Mapping[str, float]
    unseen: float  # the score of a state that is not listed

    def score(self, inputs: Array) -> Array:
        return np.fromiter(map(self.scores.get, inputs, repeat(self.unseen)), float, len(inputs))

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


@dataclass(frozen=True, eq=False)
class GateController:
    """A coin at every step, whose propensity rises with the gate's score."""

    model: GateModel | None  # None scores all steps alike
    offset: float
    bounds: tuple[float, float] = (0.0, 1.0)

    @staticmethod
    def control(controllers: Sequence["GateController"]) -> Control:
        """Those that have a model have the same."""
        model = next((gate.model for gate in controllers if gate.model), None)
        offsets, lowest, highest = np.array([(g.offset, *g.bounds) for g in controllers]).T
        is_scored = np.isfinite(offsets) & [gate.model is not None for gate in controllers]

        def toss(moment: Moment, players: Array) -> Decision:
            log_odds = offsets[players]
            if model is not None and (scored := is_scored[players]).any():
                log_odds = log_odds + np.where(scored, model.score(moment.states), 0)
            # A step that cannot be scored is left to the policy.
            chances = np.fmin(0.5 + np.tanh(log_odds / 2) / 2, highest[players])
            chances = np.maximum(chances, lowest[players])
            return Decision(moment.coins < chances, chances)

        return toss
