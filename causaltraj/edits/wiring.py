"""Edits of many numbers at once, at every step: another order, scale or offset, or a prediction.

The policy's inputs are rewired before any other edit of them, and its actions after all others.
"""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache, reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.batches import with_part
from causaltraj.core.moments import Moment, Observations
from causaltraj.core.types import Array
from causaltraj.logs.observations import Keys
from causaltraj.models.mlp import MLP
from causaltraj.policies.actions import ActionSpace

REORDER, SCALE, SHIFT, HOLD, PREDICT = "reorder", "scale", "shift", "hold", "predict"
PENDING = "pending actions"


class Wiring(NamedTuple):
    verb: str
    layout: tuple[Keys, ...] | None  # the observation's arrays, end to end. None for the action
    columns: tuple[int, ...]  # that change. Of a Discrete action, its values from 0
    values: tuple[float, ...]  # for each: where it is read from, a factor, an amount, or its delay
    finding: str = ""  # the difference that this makes up for
    networks: tuple[str, ...] = ()  # as JSON. Their sum predicts from inputs and pending actions

    @property
    def kind(self) -> str:
        return f"{self.verb} {'actions' if self.layout is None else 'inputs'}"

    @property
    def amount(self) -> float:
        """NaN unless one number says it all."""
        is_one = self.verb in (SCALE, SHIFT, HOLD) and len(set(self.values)) == 1
        return self.values[0] if is_one else np.nan

    @property
    def depth(self) -> int:
        """How many of the policy's last actions it must remember."""
        return int(max(self.values)) if self.verb == PREDICT else 0

    def applied(self, values: Array, pending: Any = None) -> Array:
        """To [lanes, numbers]. `pending` is [lanes, steps, coded action], the latest last."""
        columns = list(self.columns)
        changed = values.astype(float)
        if self.verb == REORDER:
            changed[:, columns] = values[:, np.array(self.values, int)]
        elif self.verb == SCALE:
            changed[:, columns] *= self.values
        elif self.verb == SHIFT:
            changed[:, columns] += self.values
        elif self.verb == HOLD:
            changed[:, columns] = self.values
        else:
            known = np.hstack([values, pending[:, -self.depth :].reshape(len(values), -1)])
            changed[:, columns] = sum(network(text)(known) for text in self.networks)
        return changed


@lru_cache(maxsize=32)
def network(text: str) -> MLP:
    return MLP.from_data(json.loads(text))


def coded_actions(actions: Array, space: ActionSpace) -> Array:
    """[lanes, numbers] within their bounds, and one-hot if they are Discrete."""
    if space.is_discrete:
        return 1.0 * (np.reshape(actions, (-1, 1)) == np.arange(space.low[0], space.high[0] + 1))
    return np.reshape(actions, (-1, len(space.low))).clip(space.low, space.high).astype(float)


def idle_action(space: ActionSpace) -> Array:
    """Coded. It stands for what came before an episode."""
    return coded_actions(np.zeros(len(space.low)).clip(space.low, space.high), space)[0]


def flat_inputs(arrays: Any, layout: Sequence[Keys]) -> Array:
    parts = [reduce(getitem, keys, arrays) for keys in layout]
    return np.hstack([part.reshape(len(part), -1) for part in parts])


def _with_inputs(arrays: Any, layout: Sequence[Keys], values: Array) -> Any:
    for keys in layout:
        part = reduce(getitem, keys, arrays)
        own, values = np.split(values, [part[0].size], axis=1)
        arrays = with_part(arrays, keys, own.reshape(part.shape).astype(part.dtype))
    return arrays


class Rewirer:
    """Rewires each lane by the wirings of its player, in their order."""

    def __init__(self, players: Sequence[Sequence[Wiring]], space: ActionSpace) -> None:
        self._space = space
        self._inputs = [[own for own in all if own.layout is not None] for all in players]
        self._actions = [[own for own in all if own.layout is None] for all in players]
        self.edits_actions = any(self._actions)
        self._depth = max((own.depth for all in players for own in all), default=0)

    def inputs(self, seen: Observations, moment: Moment, players: Array) -> Observations:
        for wiring, rows in _cast(self._inputs, players):
            layout = wiring.layout or ()
            values = flat_inputs(seen.arrays, layout).astype(float)
            pending = self._pending(moment)[rows] if wiring.depth else None
            values[rows] = wiring.applied(values[rows], pending)
            seen = seen.replaced(_with_inputs(seen.arrays, layout, values))
        return seen

    def _pending(self, moment: Moment) -> Array:
        idle = np.tile(idle_action(self._space), (self._depth, 1))
        return np.array([memory.get(PENDING, idle) for memory in moment.memories])

    def remember(self, moment: Moment) -> None:
        if self._depth:
            latest = coded_actions(moment.own, self._space)[:, None]
            pending = np.concatenate([self._pending(moment)[:, 1:], latest], axis=1)
            for memory, own in zip(moment.memories, pending, strict=True):
                memory[PENDING] = own

    def actions(self, actions: Array, players: Array) -> Array:
        space = self._space
        actions = actions.copy()
        for player, rows in _players(players):
            if wirings := self._actions[player]:
                values = coded_actions(actions[rows], space) if space.is_discrete else actions[rows]
                values = reduce(
                    lambda v, own: own.applied(v), wirings, values.reshape(len(values), -1)
                )
                values = space.low[0] + values.argmax(axis=1) if space.is_discrete else values
                actions[rows] = space.shaped(np.clip(values, space.low, space.high))
        return actions


def _players(players: Array) -> Iterator[tuple[int, Any]]:
    """Each with its rows."""
    if len(players) == 1:
        return iter([(int(players[0]), slice(None))])
    return ((player, players == player) for player in set(players.tolist()))


def _cast(wirings: Sequence[Sequence[Wiring]], players: Array) -> Iterator[tuple[Wiring, Any]]:
    cast = _players(players) if any(wirings) else ()
    return ((own, rows) for player, rows in cast for own in wirings[player])
