"""Action spaces as plain data."""

import copy
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any

import numpy as np

from causaltraj.core.batches import as_array, stacked
from causaltraj.core.errors import InputError
from causaltraj.core.moments import by_lane
from causaltraj.core.types import Array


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

    @cached_property
    def _bounds(self) -> tuple[Array, Array]:
        return np.array(self.low), np.array(self.high)

    def coerce(self, action: Any, source: str = "The policy's action") -> Any:
        """The action in the form that is logged and handed to the environment."""
        if type(action) is int and self.low[0] <= action <= self.high[0] and self.is_discrete:
            return action
        with suppress(TypeError, ValueError, RuntimeError, OverflowError):
            return self.rows(self.checked(as_array(action, float), 1))[0]
        raise InputError(
            f"{source} {str(action)[:80]} does not fit the action space {self}. "
            "It must be one action of this environment."
        )

    def coerce_all(self, actions: Any, lanes: Array, source: str) -> Array:
        """With a row for each of these lanes."""
        are_whole = type(actions) is list and self.is_discrete and set(map(type, actions)) == {int}
        if are_whole and self.low[0] <= min(actions) and max(actions) <= self.high[0]:
            return np.array(actions)
        try:
            return self.checked(np.asarray(actions), len(lanes))
        except (TypeError, ValueError, RuntimeError, OverflowError):
            return np.array(by_lane(lanes, partial(self.coerce, source=source), actions))

    def checked(self, values: Array, count: int) -> Array:
        """As so many actions. A `ValueError` if they are none of this space."""
        flat = values.reshape(count, len(self.low))
        kind = flat.dtype.kind
        if kind not in "biuf" or (kind == "f" and not np.isfinite(flat).all()):
            raise ValueError
        if self.is_discrete:
            fits: Any = not np.count_nonzero((flat < self.low[0]) | (flat > self.high[0]))
        else:  # Continuous actions may overshoot: environments clip them, and agents rely on that.
            low, high = self._bounds
            fits = self.is_continuous or ((low <= flat) & (flat <= high)).all()
        if not fits or (kind == "f" and not self.is_continuous and (flat % 1).any()):
            raise ValueError
        return self.shaped(flat)

    def shaped(self, flat: Array) -> Array:
        """[lanes, numbers] as a new array of actions."""
        return flat.reshape(len(flat), *self.shape).astype(int if self.is_discrete else self.dtype)

    def rows(self, actions: Array) -> list[Any]:
        """Copies, since an environment may clip its action in place."""
        return actions.tolist() if self.is_discrete else list(map(np.array, actions))

    def unflattened_rows(self, actions: Array) -> Any:
        """As a vector simulator's own space has them."""
        return actions

    def lowest(self, count: int) -> Array:
        return self._lowest.repeat(count, 0)

    @cached_property
    def _lowest(self) -> Array:
        return self.shaped(self._bounds[0][None])

    def uniform(self, draws: Array) -> Array:
        """From [lanes, numbers] uniform draws."""
        low, high = self._bounds
        span = high - low
        offsets = span * draws if self.is_continuous else np.floor((span + 1) * draws)
        return self.shaped(low + offsets)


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

    def unflattened_rows(self, actions: Array) -> Any:
        from gymnasium import spaces

        own = self.unflattened
        if isinstance(own, spaces.Box):
            return actions.reshape(len(actions), *own.shape)
        return stacked([spaces.unflatten(own, action) for action in actions])

    @cached_property
    def _lowest(self) -> Array:
        return self.shaped(np.zeros((1, len(self.low))).clip(*self._bounds))

    def uniform(self, draws: Array) -> Array:
        """No draw is uniform here, so these are the space's own samples."""
        space = copy.deepcopy(self.unflattened)

        def sample(draw: float) -> Any:
            space.seed(int(draw * 2**31))
            return self.coerce(space.sample())

        return np.array(list(map(sample, draws[:, 0])))
