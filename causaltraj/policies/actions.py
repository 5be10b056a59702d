"""Action spaces as plain data."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from causaltraj.core.batches import as_array
from causaltraj.core.errors import InputError


@dataclass(frozen=True)
class ActionSpace:
    """Flat bounds, both included. An action is an int if the kind is Discrete, else an array."""

    kind: str
    low: list[Any]
    high: list[Any]
    shape: list[int]
    dtype: str

    @classmethod
    def of(cls, space: Any) -> "ActionSpace":
        from gymnasium import spaces

        if hasattr(space, "unflattened"):
            bounds = space.low.tolist(), space.high.tolist()
            return FlatActions("Box", *bounds, [*space.shape], str(space.dtype), space.unflattened)
        low: Any
        if isinstance(space, spaces.Discrete):
            kind = "Discrete"
            low = space.start
            high = space.start + space.n - 1
        elif isinstance(space, spaces.MultiDiscrete):
            kind = "MultiDiscrete"
            low = space.start
            high = space.start + space.nvec - 1
        elif isinstance(space, spaces.MultiBinary):
            kind = "MultiBinary"
            low = np.zeros(space.shape, int)
            high = np.ones(space.shape, int)
        elif isinstance(space, spaces.Box) and space.is_bounded():
            kind = "Box"
            low = space.low
            high = space.high
        elif isinstance(space, spaces.Box):
            raise InputError(
                f"The action space {space} is unbounded, so no action is uniformly random in it. "
                "Wrap the environment to give its actions bounds."
            )
        else:
            raise InputError(
                f"The action space {space} is not supported. "
                "Wrap it as Discrete, Box, MultiDiscrete or MultiBinary."
            )
        bounds = np.ravel(low).tolist(), np.ravel(high).tolist()
        return ActionSpace(kind, *bounds, list(space.shape or ()), str(space.dtype))

    def to_settings(self) -> dict[str, Any]:
        return {field.name: copy.copy(getattr(self, field.name)) for field in fields(ActionSpace)}

    @property
    def is_discrete(self) -> bool:
        return self.kind == "Discrete"

    @property
    def takes_mask(self) -> bool:
        return self.is_discrete or (self.kind == "MultiDiscrete" and len(self.shape) == 1)

    @property
    def is_continuous(self) -> bool:
        return self.dtype.startswith("float")

    def __str__(self) -> str:
        if self.is_discrete:
            return f"Discrete({self.low[0]} to {self.high[0]})"
        return f"{self.kind}(shape {tuple(self.shape)}, {min(self.low):g} to {max(self.high):g})"

    def coerce(self, action: Any, source: str = "The policy's action") -> Any:
        """The action in the form that is logged and handed to the environment."""
        if type(action) is int and self.low[0] <= action <= self.high[0] and self.is_discrete:
            return action
        try:
            values = as_array(action, float).reshape(self.shape)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            values = np.array(np.nan)
        flat = values.ravel().tolist()
        # Continuous actions may overshoot: environments clip them, and agents rely on that.
        if all(map(math.isfinite, flat)) and (self.is_continuous or self._holds(flat)):
            return int(values) if self.is_discrete else values.astype(self.dtype)
        raise InputError(
            f"{source} {str(action)[:80]} does not fit the action space {self}. "
            "It must be one action of this environment."
        )

    def unflatten(self, action: Any) -> Any:
        """As the simulator's own space has it."""
        return action

    def _holds(self, flat: Sequence[float]) -> bool:
        bounded = zip(self.low, flat, self.high, strict=True)
        return all(low <= value <= high and value % 1 == 0 for low, value, high in bounded)

    def uniform(self, draws: Sequence[float]) -> Any:
        span = np.subtract(self.high, self.low)
        offset = span * draws if self.is_continuous else np.floor((span + 1) * draws)
        return (self.low + offset).astype(self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class FlatActions(ActionSpace):
    """Stands for a Gymnasium space that is unbounded or composite."""

    unflattened: Any

    def coerce(self, action: Any, source: str = "The policy's action") -> Any:
        from gymnasium import spaces

        is_flat = type(action) is np.ndarray and action.shape == tuple(self.shape)
        if not is_flat:
            try:
                action = spaces.flatten(self.unflattened, action)
            except (TypeError, ValueError, KeyError, IndexError) as error:
                raise InputError(
                    f"{source} {str(action)[:80]} does not fit the action space {self.unflattened}."
                ) from error
        return super().coerce(action, source)

    def unflatten(self, action: Any) -> Any:
        from gymnasium import spaces

        return spaces.unflatten(self.unflattened, action)

    def uniform(self, draws: Sequence[float]) -> Any:
        """No draw is uniform here, so this is the space's own sample."""
        space = copy.deepcopy(self.unflattened)
        space.seed(int(draws[0] * 2**31))
        return self.coerce(space.sample())
