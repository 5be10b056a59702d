"""Disturbing the observations and actions of many lanes, each in its own way.

Whatever order they are named in, a number is multiplied, biased, made noisy, delayed and dropped.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from hashlib import blake2b
from typing import Any

import numpy as np
from scipy import special

from causaltraj.core.batches import with_part
from causaltraj.core.moments import Observations
from causaltraj.core.types import Array
from causaltraj.edits.disturbances import BIAS, DELAY, DROPOUT, GAIN, NOISE, Disturbance
from causaltraj.edits.edits import are_legal
from causaltraj.edits.targets import Signal, Span
from causaltraj.logs.streams import keyed_uniforms
from causaltraj.policies.actions import ActionSpace

COIN = "coin of "


class Disturber:
    """Call `observed` and then `applied`, once a step each, for the lanes that play."""

    def __init__(self, count: int, space: ActionSpace, spreads: Mapping[Signal, Array]) -> None:
        self._space = space
        self._spreads = spreads
        self._channels: dict[Signal, Channel] = {}
        self._keys = np.zeros(count, np.uint64)  # All of a lane's draws follow from its key.

    def __bool__(self) -> bool:
        return bool(self._channels)

    def start(self, lanes: Array, disturbances: Sequence[Disturbance], seed: int) -> None:
        self.reseed(lanes, seed)
        for channel in self._channels.values():
            channel.clear(lanes)
        for own in disturbances:
            for span in own.target.spans:
                if (signal := span.signal) not in self._channels:
                    self._channels[signal] = Channel(signal, len(self._keys))
                unit = self._spreads[signal][span.columns] if own.is_in_sd else 1
                self._channels[signal].add(lanes, own, span, own.size * unit)

    def reseed(self, lanes: Array, seed: int) -> None:
        self._keys[lanes] = (seed % 2**43 << 20) + np.arange(len(lanes))

    def observed(self, seen: Observations, steps: Array) -> Observations:
        channels = [own for own in self._channels.values() if own.signal.keys is not None]
        if not channels:
            return seen
        arrays = seen.arrays
        for channel in channels:
            disturbed = partial(self._observed, channel, seen.lanes, steps)
            arrays = with_part(arrays, channel.signal.keys or (), disturbed)
        return seen.replaced(arrays)

    def _observed(self, channel: "Channel", lanes: Array, steps: Array, part: Array) -> Array:
        moment = lanes, steps, self._keys[lanes]
        flat = part.reshape(len(lanes), -1)
        values = channel.changed(flat, *moment) if channel.signal.is_amount else flat
        if values.dtype.kind == "f" and part.dtype.kind in "iu":
            values = values.round().clip(np.iinfo(part.dtype).min, np.iinfo(part.dtype).max)
        return channel.handed_on(values.astype(part.dtype), None, *moment).reshape(part.shape)

    def applied(self, actions: Array, lanes: Array, steps: Array, masks: Any) -> Array:
        """What reaches the simulator. Where a mask forbids that, the action is left as it was."""
        channel = next((own for own in self._channels.values() if own.signal.keys is None), None)
        if channel is None:
            return actions
        space = self._space
        moment = lanes, steps, self._keys[lanes]
        flat = actions.reshape(len(lanes), -1)
        if channel.signal.is_amount:  # An action that overshot its bounds may go on doing so.
            bounds = np.minimum(flat, space.low), np.maximum(flat, space.high)
            values = channel.changed(flat, *moment).clip(*bounds)
        else:
            values = channel.randomized(flat, space, masks, *moment)
        zero = np.zeros(flat.shape[1]).clip(space.low, space.high)
        values = space.shaped(channel.handed_on(values, zero, *moment))
        if masks is None:
            return values
        return np.where(are_legal(values, space, masks).reshape(actions.shape), values, actions)


class Channel:
    """One signal's disturbances, as a table of [lanes, numbers] for each kind that is in use."""

    def __init__(self, signal: Signal, count: int) -> None:
        self.signal = signal
        self._shape = count, signal.size
        self._tables: dict[str, Array] = {}
        self._history: Array = np.empty(0)  # a ring of [ticks, lanes, numbers]
        self._depth = 1
        self._tick = 0
        self._last = np.zeros(0)
        self._streams = _stream(signal.keys) + np.arange(signal.size, dtype=np.uint64)

    def clear(self, lanes: Array) -> None:
        for kind, table in self._tables.items():
            table[lanes] = kind == GAIN

    def add(self, lanes: Array, disturbance: Disturbance, span: Span, size: Any) -> None:
        kind = disturbance.kind
        cells = lanes, span.columns
        before = self._table(kind)[cells]
        if kind == GAIN:
            after = before * size
        elif kind in (BIAS, DELAY):
            after = before + size
        elif kind == NOISE and self.signal.is_amount:
            after = np.hypot(before, size)
        else:
            after = 1 - (1 - before) * (1 - size)
            # One coin serves the whole target, as when a packet is lost.
            signal, *ends = disturbance.target.spans[0]
            self._table(COIN + kind)[cells] = _stream(kind, signal.keys, ends)
        self._tables[kind][cells] = after
        if kind == DELAY:
            self._depth = max(self._depth, int(after.max()) + 1)

    def _table(self, kind: str) -> Array:
        if kind not in self._tables:
            self._tables[kind] = np.full(self._shape, float(kind == GAIN))
        return self._tables[kind]

    def changed(self, values: Array, lanes: Array, steps: Array, keys: Array) -> Array:
        tables = self._tables
        if GAIN in tables:
            values = values * tables[GAIN][lanes]
        if BIAS in tables:
            values = values + tables[BIAS][lanes]
        if NOISE in tables:
            normals = special.ndtri(keyed_uniforms(keys, steps, self._streams))
            values = values + tables[NOISE][lanes] * normals
        return values

    def randomized(
        self, values: Array, space: ActionSpace, masks: Any, lanes: Array, steps: Array, keys: Array
    ) -> Array:
        if NOISE not in self._tables:
            return values
        draws = keyed_uniforms(keys, steps, self._streams)
        drawn = space.uniform(draws).reshape(values.shape)
        if masks is not None and space.is_discrete:
            counts = masks.cumsum(axis=1)
            drawn = space.low[0] + (counts <= draws * counts[:, -1:]).sum(axis=1, keepdims=True)
            drawn = drawn.clip(max=space.high[0])
        return np.where(self._falls(NOISE, lanes, steps, keys), drawn, values)

    def handed_on(
        self, values: Array, start: Any, lanes: Array, steps: Array, keys: Array
    ) -> Array:
        """Late or not at all. `start` stands for what came before the episode, unless None."""
        if DELAY in self._tables:
            delays = self._tables[DELAY][lanes].astype(int)
            ticks = self._remember(values, lanes) - np.minimum(delays, steps[:, None])
            values = self._history[ticks % self._depth, lanes[:, None], np.arange(self._shape[1])]
            values = values if start is None else np.where(delays > steps[:, None], start, values)
        if DROPOUT in self._tables:
            if not len(self._last):
                self._last = np.zeros(self._shape, values.dtype)
            first = values if start is None else start
            last = np.where(steps[:, None] > 0, self._last[lanes], first)
            values = np.where(self._falls(DROPOUT, lanes, steps, keys), last, values)
            self._last[lanes] = values
        return values

    def _remember(self, values: Array, lanes: Array) -> int:
        if len(self._history) < self._depth:
            kept = self._tick - np.arange(len(self._history))
            longer = np.zeros((self._depth, *self._shape), values.dtype)
            if len(kept):
                longer[kept % self._depth] = self._history[kept % len(kept)]
            self._history = longer
        self._tick += 1
        self._history[self._tick % self._depth, lanes] = values
        return self._tick

    def _falls(self, kind: str, lanes: Array, steps: Array, keys: Array) -> Array:
        coins = keyed_uniforms(keys, steps, self._tables[COIN + kind][lanes].astype(np.uint64))
        return coins < self._tables[kind][lanes]


def _stream(*name: Any) -> int:
    return int.from_bytes(blake2b(repr(name).encode(), digest_size=6).digest())
